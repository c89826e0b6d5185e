"""Deciding what the levels of a folder tree mean, from names alone. Where names do not tell, it asks."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from ovdu.data.catalogue import SIDE_WORDS, UNSORTED, Catalogue, Picture, Side, Skipped, no_pictures, side_in
from ovdu.data.listing import Tree, portable_name, scan_tree
from ovdu.errors import OvduError, a_few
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


_UNIONS = ("full", "all", "whole", "trainval")
_NO_SIDE = "in a folder beside the splits that names no side"


@dataclass(frozen=True)
class _Folder:
    files: list[Path]
    path: Levels
    """What its pictures' names start with."""
    levels: Levels
    """What is left of `path` to name a domain and a class."""
    side: Side | None

    def unwrapped(self) -> "_Folder":
        # Names lose the wrapper too, so they are the same whether DATA is the wrapper or its content.
        path = self.path[1:] if self.path[:1] == self.levels[:1] else self.path
        return replace(self, path=path, levels=self.levels[1:])


def read_tree(
    tree: Tree, layout: Layout | None, forget: Sequence[str], *, class_folders: bool, unsorted: bool = False
) -> Catalogue:
    """A layout that names a split or passes over a level is taken to the letter."""
    wrappers: Levels = ()
    pictures, skipped = [], list(tree.skipped)
    if layout == HEAP or {"split", SKIP} & set((layout or "").split("/")):
        folders = [_Folder(files, path, path, None) for path, files in tree.folders.items()]
    else:
        wrappers, folders = _unwrap(_take_out_sides(tree.folders, layout, skipped), layout, forget)
        folders = _unwrap_domains(folders)
    nested = [(folder.levels, [file.name for file in folder.files]) for folder in folders if folder.levels]
    if not nested and layout != HEAP:
        raise OvduError(
            f"{tree.root} holds pictures, but no folders that name their domains or classes. Give the "
            "folder above it, a manifest, --domain NAME=FOLDER for each domain, or --describe WORDS."
        )
    try:
        layout = layout or infer_layout(nested, forget, class_folders=class_folders)
    except DoubtfulClassesError as doubt:
        raise _question(doubt, folders, tree.root) from None
    roles, only_domain = layout.split("/"), wrappers[-1] if wrappers else tree.root.name
    for folder in folders:
        named = dict(zip(roles, map(portable_name, folder.levels), strict=False))
        side = side_in(named["split"])[0] if "split" in named else folder.side
        if layout == HEAP or (unsorted and not folder.levels):
            named = {"domain": UNSORTED}
        elif len(folder.levels) < len(roles):
            skipped += [Skipped(str(file), f"not inside a {layout} folder") for file in folder.files]
            continue
        elif "split" in named and not side:
            skipped += [Skipped(str(file), _NO_SIDE) for file in folder.files]
            continue
        domain, label = named.get("domain", only_domain), named.get("class")
        pictures += [
            Picture(portable_name(*folder.path, file.name), domain, label, side, file)
            for file in folder.files
        ]
    return Catalogue.of(pictures, skipped)


def _question(doubt: DoubtfulClassesError, folders: Sequence[_Folder], root: Path) -> OvduError:
    """A layout that passes over the doubtful level is offered only if one fits every folder."""
    roles = doubt.layout.replace("class", f"{SKIP}/class").split("/")

    def spelt_out(folder: _Folder) -> str | None:
        if len(folder.levels) != len(roles):
            return None
        role_of = dict(zip(folder.levels, roles, strict=True))
        path = folder.files[0].parent.relative_to(root).parts
        return "/".join(role_of.get(name) or ("split" if side_in(name)[0] else SKIP) for name in path)

    first, *others = {spelt_out(folder) for folder in folders if folder.levels}
    deeper = f" --layout '{first}' if the folders inside them are," if first and not others else ""
    return OvduError(
        f"{doubt}, so they may not be classes. Pass --layout {doubt.layout} if they are,{deeper} or --layout "
        "domain if there are none. Otherwise give a manifest, with each picture's path and class."
    )


def read_domain_folders(folders: Mapping[str, str]) -> Catalogue:
    """One folder for each domain, read to any depth, with no classes."""
    pictures, skipped = [], []
    for domain, path in folders.items():
        if not Path(path).is_dir():
            raise OvduError(f"The domain '{domain}' has no folder at {path}. Check the path.")
        for other, other_path in folders.items():
            if other != domain and Path(path).resolve().is_relative_to(Path(other_path).resolve()):
                raise OvduError(
                    f"The folder of '{domain}' ({path}) is also part of '{other}'. "
                    "Give each domain a folder of its own."
                )
        tree = scan_tree(Path(path))
        if not tree.folders:
            raise no_pictures(tree.root, tree.skipped)
        skipped += tree.skipped
        pictures += [
            Picture(portable_name(domain, *parts, file.name), domain, None, None, file)
            for parts, files in tree.folders.items()
            for file in files
        ]
    return Catalogue.of(pictures, skipped)


def _take_out_sides(
    paths: Mapping[Levels, list[Path]], layout: Layout | None, skipped: list[Skipped]
) -> list[_Folder]:
    """A folder names a side only if all its siblings do: `train` is also a class of DomainNet and CIFAR."""
    children: dict[Levels, set[str]] = defaultdict(set)
    for path in paths:
        for depth, name in enumerate(path):
            children[path[:depth]].add(name)
    are_sides = {parent: _are_sides(parent, names, layout) for parent, names in children.items()}
    ordinary = {(len(at), name_key(name)) for at in children if not are_sides[at] for name in children[at]}
    split_folders = {
        at
        for at, names in children.items()
        if any((len(at), name_key(name)) not in ordinary for name in names)
    }
    folders = []
    for path, files in paths.items():
        depth = next((depth for depth in range(len(path)) if path[:depth] in split_folders), -1)
        if depth < 0:
            folders.append(_Folder(files, path, path, None))
        elif side := side_in(path[depth])[0]:
            folders.append(_Folder(files, path, path[:depth] + path[depth + 1 :], side))
        else:
            skipped += [Skipped(str(file), _NO_SIDE) for file in files]
    return folders


def _are_sides(parent: Levels, names: set[str], layout: Layout | None) -> bool:
    """Beside the sides there may be their union, which would put test pictures into training."""
    read = {name: side_in(name) for name in names if loose_key(name) not in _UNIONS}
    sides = sorted(name for name, (side, _) in read.items() if side)
    if len(sides) == len(read):
        return len({rest for _, rest in read.values()}) == 1 and (
            len(names) > 1 or name_key(sides[0]) in SIDE_WORDS
        )
    if not layout and sum(name_key(name) in SIDE_WORDS for name in sides) > 1:  # one alone may be a class
        example = "domain/split/class" if parent else "split/domain/class"
        raise OvduError(
            f"The folders {a_few(sides)} look like a split, but {a_few(sorted(read.keys() - sides))} beside "
            f"them do not. Say what each level holds: --layout {example} leaves the latter out, and "
            "--layout domain/class reads all as ordinary folders."
        )
    return False


def _unwrap(
    folders: list[_Folder], layout: Layout | None, forget: Sequence[str]
) -> tuple[Levels, list[_Folder]]:
    """Step into folders that hold everything, as an unpacked archive's top folder does."""
    levels_needed = len(layout.split("/")) if layout else 1
    forgotten = set(map(name_key, forget))
    wrappers: Levels = ()
    while any(len(folder.levels) > levels_needed for folder in folders):
        top, *others = {name for folder in folders for name in folder.levels[:1]}
        below = {name_key(name) for folder in folders for name in folder.levels[1:2]}
        if others or (name_key(top) in forgotten and not forgotten & below):
            break
        wrappers += (top,)
        folders = [folder.unwrapped() for folder in folders]
    return wrappers, folders


def _unwrap_domains(folders: list[_Folder]) -> list[_Folder]:
    """Step over a level that is the same in every domain, as in Office-31's `<domain>/images/<class>/`."""
    second_levels = {name_key(name) for folder in folders for name in folder.levels[1:2]}
    if len(second_levels) != 1 or all(len(folder.levels) <= 2 for folder in folders):
        return folders
    return [replace(folder, levels=folder.levels[:1] + folder.levels[2:]) for folder in folders]
