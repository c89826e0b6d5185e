"""Deciding what the levels of a folder tree mean, from names alone. Where names do not tell, it asks."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Annotated

from pydantic import AfterValidator

from ovdu.data.messages import a_few
from ovdu.errors import OvduError
from ovdu.names import loose_key, name_key
from ovdu.progress import warn

HEAP = "heap"
"""The layout whose folders say nothing."""
SKIP = "*"
_ROLES = ("domain", "class", "split")
_COUNTING = re.compile(
    r"\d{4}[\d._-]*|(shard|part|batch|chunk|fold|folder|images|vol)[-_.]?\d+|\d{3}[a-z]{5}"
)
_STORAGE = re.compile(r"(jpeg|jpg|png|raw)?(images?|imgs?)|data|files|masks|annotations|labels|thumbnails")


def _checked(layout: str) -> str:
    roles = [role.strip().lower() for role in layout.strip("/").split("/")]
    named = [role for role in roles if role != SKIP]
    if roles != [HEAP] and not ({*named} & {"domain", "class"} and len({*named} & {*_ROLES}) == len(named)):
        raise ValueError(
            f"name each level of folders as one of {', '.join(_ROLES)}, or {SKIP} to pass over it, "
            f"as in domain/class or domain/{SKIP}/split/class"
        )
    return "/".join(roles)


Layout = Annotated[str, AfterValidator(_checked)]
Levels = tuple[str, ...]
Contents = Sequence[tuple[Levels, Sequence[str]]]
"""Each folder that holds pictures, with their names."""

# Benchmarks have up to six domains; a longer row of folders is more likely one of classes.
_MOST_LIKELY_DOMAINS = 9


class DoubtfulClassesError(OvduError):
    """The folders that `layout` would make classes may be something else."""

    def __init__(self, doubt: str, layout: Layout) -> None:
        super().__init__(doubt)
        self.layout = layout


def is_wnid(name: str) -> bool:
    """Whether `name` is a WordNet id, which is how ImageNet names its classes."""
    return re.fullmatch(r"n\d{8}", name) is not None


def is_storage(name: str) -> bool:
    """Whether a folder is named for the kind of file in it, as `images` is, and not for what they show."""
    return _STORAGE.fullmatch(loose_key(name)) is not None


def is_initial(folder: str, content: str) -> bool:
    return len(folder) <= 2 and name_key(content).startswith(name_key(folder))


def infer_layout(contents: Contents, forget: Sequence[str], *, class_folders: bool) -> Layout:
    """Wrapper and train/test levels have been taken out of `contents`."""
    folders = [levels for levels, _ in contents]
    inside: dict[str, set[str]] = defaultdict(set)
    for top, *below in folders:
        inside[name_key(top)].update(map(name_key, below[:1]))
    if all(map(is_wnid, inside)):
        return "class"
    _refuse_misplaced_domains(folders, forget, inside)
    if not forget and _are_initials(contents, 0):
        raise DoubtfulClassesError(
            f"The folders {a_few(sorted(inside))} are named after first letters", "class"
        )
    below = sorted({name for names in inside.values() for name in names})
    if below and not class_folders and all(map(_COUNTING.fullmatch, below)):
        warn(
            f"The folders {a_few(below)} count rather than name, so the data is read without classes. "
            "--layout domain confirms it; --layout domain/class makes them classes."
        )
        return "domain"
    if _subfolders_are_classes(inside):
        return _require_classes(contents, "domain/class")
    if class_folders:
        return _require_classes(contents, "class")
    if not forget:
        layout: Layout = "class" if len(inside) > _MOST_LIKELY_DOMAINS else "domain"
        warn(
            f"The folders could be domains or classes, and are read as <{layout}>/<pictures>. "
            "--layout domain or --layout class settles it."
        )
        return _require_classes(contents, layout) if layout == "class" else layout
    if below:
        warn(
            "The top folders share no subfolder name, so the data is read as <domain>/<pictures>, to "
            "any depth. --layout domain confirms it; --layout domain/class makes the subfolders classes."
        )
    return "domain"


def _require_classes(contents: Contents, layout: Layout) -> Layout:
    """A class that nobody declared must hold pictures itself, and be named for what they show."""
    depth = layout.count("/")
    folders = [levels for levels, _ in contents if len(levels) > depth]
    names = sorted({levels[depth] for levels in folders})
    if storing := list(filter(is_storage, names)):
        raise DoubtfulClassesError(f"The folders {a_few(storing)} are named for a kind of file", layout)
    if all(_COUNTING.fullmatch(name_key(name)) for name in names):
        raise DoubtfulClassesError(f"The folders {a_few(names)} count rather than name", layout)
    if _are_initials(contents, depth):
        raise DoubtfulClassesError(f"The folders {a_few(names)} are named after first letters", layout)
    if groups := {levels[: depth + 1] for levels in folders} - set(folders):
        raise DoubtfulClassesError(
            f"The folders {a_few(sorted(map('/'.join, groups)))} hold only other folders", layout
        )
    return layout


def _are_initials(contents: Contents, depth: int) -> bool:
    return all(
        is_initial(levels[depth], name)
        for levels, files in contents
        if len(levels) > depth
        for name in levels[depth + 1 : depth + 2] or files
    )


def _subfolders_are_classes(inside: dict[str, set[str]]) -> bool:
    """Classes recur from domain to domain; albums and dates mostly do not."""
    if len(inside) == 1:
        return any(inside.values())
    counts = Counter(name for names in inside.values() for name in names)
    shared = {name for name, count in counts.items() if count > 1}
    if not shared:
        return False
    if len(counts) == 1:
        raise OvduError(
            f"The only subfolder is '{min(counts)}', and one class is too few to tell apart. Pass --layout "
            "domain or --layout class to say what the top folders are (--layout domain/class keeps the one)."
        )
    odd = sorted(top for top, names in inside.items() if 2 * len(names & shared) < max(len(names), 1))
    # A domain with a few of the classes is a gap, even though its neighbour then shares few of its own.
    if any(not inside[top] & shared for top in odd) or len(odd) == len(inside):
        raise OvduError(
            f"The folders {a_few(odd)} share few or none of their subfolders with the others, so these may "
            "or may not be classes. Pass --layout domain/class if they are, or --layout domain if not."
        )
    return True


def _refuse_misplaced_domains(
    folders: Collection[Levels], forget: Sequence[str], tops: Collection[str]
) -> None:
    for name in forget:
        if name_key(name) in tops:
            continue
        for levels in folders:
            if name_key(name) in map(name_key, levels[1:2]):
                raise OvduError(
                    f"'{name}' is a folder at the class level ({'/'.join(levels[:2])}), not a domain. If the "
                    "tree is <class>/<domain>/, pass --layout class/domain. Otherwise give --forget one of "
                    f"the top folders: {a_few(sorted({levels[0] for levels in folders}))}."
                )
