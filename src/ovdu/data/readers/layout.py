"""Deciding what the levels of a folder tree mean, from the folders' names alone."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Annotated

from pydantic import AfterValidator

from ovdu.data.messages import a_few
from ovdu.errors import OvduError
from ovdu.names import name_key
from ovdu.progress import warn

HEAP = "heap"
"""The layout whose folders say nothing."""
SKIP = "*"
_ROLES = ("domain", "class", "split")
_SHARD = re.compile(r"\d{4,}|(shard|part|batch|chunk)[-_ ]?\d+")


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

# Benchmarks have up to six domains; a longer row of folders is more likely one of classes.
_MOST_LIKELY_DOMAINS = 9


def is_wnid(name: str) -> bool:
    """Whether `name` is a WordNet id, which is how ImageNet names its classes."""
    return re.fullmatch(r"n\d{8}", name) is not None


def infer_layout(folders: Collection[Levels], forget: Sequence[str], *, class_folders: bool) -> Layout:
    """`folders` are those that hold pictures, with wrapper and train/test levels taken out."""
    inside: dict[str, set[str]] = defaultdict(set)
    for top, *below in folders:
        inside[name_key(top)].update(map(name_key, below[:1]))
    if all(map(is_wnid, inside)):
        return "class"
    _refuse_misplaced_domains(folders, forget, inside)
    below = sorted({name for names in inside.values() for name in names})
    if below and not class_folders and all(map(_SHARD.fullmatch, below)):
        warn(
            f"The folders {a_few(below)} count rather than name, so the data is read without classes. "
            "--layout domain confirms it; --layout domain/class makes them classes."
        )
        return "domain"
    if class_folders and all(map(_SHARD.fullmatch, below or inside)):
        raise OvduError(
            f"The folders {a_few(below or sorted(inside))} count rather than name, so there is no class to "
            f"score. If they are classes, pass --layout {'domain/class' if below else 'class'} and name them "
            f"with --class-names FILE.{' If the top folders are, pass --layout class.' if below else ''}"
        )
    if _subfolders_are_classes(inside):
        _warn_of_a_deeper_level(folders)
        return "domain/class"

    if not forget and not class_folders:
        layout: Layout = "class" if len(inside) > _MOST_LIKELY_DOMAINS else "domain"
        warn(
            f"The folders could be domains or classes, and are read as <{layout}>/<pictures>. "
            "--layout domain or --layout class settles it."
        )
        return layout
    layout = "class" if class_folders else "domain"
    if any(inside.values()):
        warn(
            f"The top folders share no subfolder name, so the data is read as <{layout}>/<pictures>, to "
            f"any depth. --layout {layout} confirms it; --layout domain/class makes the subfolders classes."
        )
    return layout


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
            f"The only subfolder is '{min(counts)}', and one class is too few to tell apart. Add classes, or "
            "pass --layout domain to read the data without any (--layout domain/class keeps the one)."
        )
    odd = sorted(top for top, names in inside.items() if 2 * len(names & shared) < max(len(names), 1))
    # A domain with a few of the classes is a gap, even though its neighbour then shares few of its own.
    if any(not inside[top] & shared for top in odd) or len(odd) == len(inside):
        raise OvduError(
            f"The folders {a_few(odd)} share few or none of their subfolders with the others, so these may "
            "or may not be classes. Pass --layout domain/class if they are, or --layout domain if not."
        )
    return True


def _warn_of_a_deeper_level(folders: Collection[Levels]) -> None:
    domains = defaultdict(set)
    for levels in folders:
        domains[tuple(map(name_key, levels[2:3]))].add(levels[0])
    if () not in domains and sum(len(among) > 1 for among in domains.values()) > 1:
        warn(
            f"The pictures lie a level below their classes, in folders such as {'/'.join(min(folders)[:3])}. "
            f"If those are the classes, pass --layout 'domain/{SKIP}/class'; if not, --layout domain/class."
        )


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
