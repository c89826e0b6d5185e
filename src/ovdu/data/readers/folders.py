"""Reading a tree of folders, whose names give each picture's domain, class and side."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ovdu.data.catalogue import SIDE_WORDS, Catalogue, Picture, Side, Skipped
from ovdu.data.readers.layout import Layout, Levels, infer_layout
from ovdu.data.readers.walk import Tree, portable_name, scan_tree
from ovdu.errors import OvduError
from ovdu.names import name_key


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


def read_tree(tree: Tree, layout: Layout | None, forget: Sequence[str], *, class_folders: bool) -> Catalogue:
    wrappers, folders = _unwrap(_take_out_sides(tree.folders), layout, forget)
    folders = _unwrap_domains(folders)
    nested = [folder for folder in folders if folder.levels]
    if not nested:
        raise OvduError(
            f"{tree.root} holds pictures, but no folders that name their domains or classes. Give the "
            "folder above it, a manifest, or --domain NAME=FOLDER for each domain."
        )
    layout = layout or infer_layout([folder.levels for folder in nested], forget, class_folders=class_folders)
    roles = layout.split("/")
    only_domain = wrappers[-1] if wrappers else tree.root.name

    pictures, skipped = [], list(tree.skipped)
    for folder in folders:
        if len(folder.levels) < len(roles):
            skipped += [Skipped(str(file), f"not inside a {layout} folder") for file in folder.files]
            continue
        named = dict(zip(roles, map(portable_name, folder.levels), strict=False))
        domain, label = named.get("domain", only_domain), named.get("class")
        pictures += [
            Picture(portable_name(*folder.path, file.name), domain, label, folder.side, file)
            for file in folder.files
        ]
    return Catalogue.of(pictures, skipped)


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
            raise OvduError(f"The folder of '{domain}' ({path}) holds no pictures. Check the path.")
        skipped += tree.skipped
        pictures += [
            Picture(portable_name(domain, *parts, file.name), domain, None, None, file)
            for parts, files in tree.folders.items()
            for file in files
        ]
    return Catalogue.of(pictures, skipped)


def _take_out_sides(paths: Mapping[Levels, list[Path]]) -> list[_Folder]:
    """A folder names a side only if all its siblings do: `train` is also a class of DomainNet and CIFAR."""
    children: dict[Levels, set[str]] = defaultdict(set)
    for path in paths:
        for depth, name in enumerate(path):
            children[path[:depth]].add(name_key(name))
    ordinary = {
        (len(parent), name)
        for parent, names in children.items()
        if not names <= SIDE_WORDS.keys()
        for name in names
    }

    split_folders = {
        parent for parent, names in children.items() if any((len(parent), n) not in ordinary for n in names)
    }

    def take_out(path: Levels) -> _Folder:
        for depth, name in enumerate(path):
            if path[:depth] in split_folders:
                levels = path[:depth] + path[depth + 1 :]
                return _Folder(paths[path], path, levels, SIDE_WORDS[name_key(name)])
        return _Folder(paths[path], path, path, None)

    return [take_out(path) for path in paths]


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
