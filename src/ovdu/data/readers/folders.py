"""Reading a tree of folders, whose names give each picture's domain, class and side."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ovdu.data.catalogue import SIDE_WORDS, UNSORTED, Catalogue, Picture, Side, Skipped, side_in
from ovdu.data.messages import a_few, no_pictures
from ovdu.data.readers.layout import HEAP, SKIP, DoubtfulClassesError, Layout, Levels, infer_layout
from ovdu.data.readers.walk import Tree, portable_name, scan_tree
from ovdu.errors import OvduError
from ovdu.names import loose_key, name_key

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
