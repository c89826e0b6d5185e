"""Reading a tree of folders, whose names give each picture's domain, class and side.

A layout, such as `domain/class`, says what each level of the tree holds. Without one, wrapper folders and the
train/test level are removed first, and the names that are left decide. Where they cannot, ovdu asks.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from ovdu.data.catalogue import (
    SIDE_PATTERN,
    SIDE_WORDS,
    UNSORTED,
    Catalogue,
    Picture,
    Side,
    Skipped,
    no_pictures,
    side_in,
)
from ovdu.data.listing import Levels, Tree, portable_name, scan_tree
from ovdu.errors import OvduError, a_few
from ovdu.names import loose_key, name_key
from ovdu.progress import warn

UNSORTED_LAYOUT = "heap"
"""The layout that ignores all folder names. Stored runs hold this value."""
_ROLES = ("domain", "class", "split")
_NUMBERED = re.compile(
    r"\d{4}[\d._-]*|(shard|part|batch|chunk|fold|folder|images|vol)[-_.]?\d+|\d{3}[a-z]{5}"
)
"""Shards, dates and a camera's `100canon`."""
_STORAGE = re.compile(r"(jpeg|jpg|png|raw)?(images?|imgs?)|data|files|masks|annotations|labels|thumbnails")
_UNIONS = ("full", "all", "whole", "trainval")
"""Folders that repeat the pictures of several sides. Reading one would put test pictures into training."""
_NO_SIDE = "in a folder beside the splits that names no side"


def _parse_layout(layout: str) -> str:
    roles = [role.strip().lower() for role in layout.strip("/").split("/")]
    named = [role for role in roles if role != "*"]
    is_valid = {*named} & {"domain", "class"} and len({*named} & {*_ROLES}) == len(named)
    if not is_valid and roles != [UNSORTED_LAYOUT]:
        raise ValueError(
            f"name each level of folders as one of {', '.join(_ROLES)}, or * to pass over it, "
            "as in domain/class or domain/*/split/class"
        )
    return "/".join(roles)


Layout = Annotated[str, AfterValidator(_parse_layout)]


def is_wnid(name: str) -> bool:
    """Whether `name` is a WordNet id, which is how ImageNet names its classes."""
    return re.fullmatch(r"n\d{8}", name) is not None


def is_storage(name: str) -> bool:
    """Whether a folder is named for the kind of file in it, as `images` is, and not for what they show."""
    return _STORAGE.fullmatch(loose_key(name)) is not None


def is_initial(folder: str, content: str) -> bool:
    """Whether a folder is named for the first letters of its content, as in `a/arcade`."""
    return len(folder) <= 2 and name_key(content).startswith(name_key(folder))


@dataclass(frozen=True)
class _Folder:
    files: list[Path]
    prefix: Levels
    """What the names of its pictures start with."""
    levels: Levels
    """The part of its path that is left to name a domain and a class."""
    side: Side | None = None

    def without_top_level(self) -> "_Folder":
        """Names lose a wrapper too, so that they are the same whether DATA is the wrapper or its content."""
        prefix = self.prefix[1:] if self.prefix[:1] == self.levels[:1] else self.prefix
        return replace(self, prefix=prefix, levels=self.levels[1:])


def read_tree(
    tree: Tree, layout: Layout | None, forget: Sequence[str], *, class_folders: bool, unsorted: bool = False
) -> Catalogue:
    pictures, skipped, only_domain = [], list(tree.skipped), tree.root.name
    # A layout with `split` or `*` describes the whole path, so no level is removed for it.
    if {UNSORTED_LAYOUT, "split", "*"} & set((layout or "").split("/")):
        folders = [_Folder(files, path, path) for path, files in tree.folders.items()]
    else:
        wrapper, folders = _remove_wrappers(_remove_sides(tree.folders, layout, skipped), layout, forget)
        only_domain = wrapper or only_domain
    nested = [folder for folder in folders if folder.levels]
    if not nested and layout != UNSORTED_LAYOUT:
        raise OvduError(
            f"{tree.root} holds pictures, but no folders that name their domains or classes. Give the "
            "folder above it, a manifest, --domain NAME=FOLDER for each domain, or --describe WORDS."
        )
    layout = layout or _infer_layout(nested, tree.root, forget, class_folders=class_folders)
    roles = layout.split("/")
    for folder in folders:
        named = dict(zip(roles, map(portable_name, folder.levels), strict=False))
        side = side_in(named["split"]) if "split" in named else folder.side
        if layout == UNSORTED_LAYOUT or (unsorted and not folder.levels):
            named = {"domain": UNSORTED}
        elif (is_shallow := len(folder.levels) < len(roles)) or ("split" in named and not side):
            reason = f"not inside a {layout} folder" if is_shallow else _NO_SIDE
            skipped += [Skipped(str(file), reason) for file in folder.files]
            continue
        domain, label = named.get("domain", only_domain), named.get("class")
        pictures += [
            Picture(portable_name(*folder.prefix, file.name), domain, label, side, file)
            for file in folder.files
        ]
    return Catalogue.of(pictures, skipped)


def read_domain_folders(folders: Mapping[str, str]) -> Catalogue:
    """Read one folder for each domain, to any depth and without classes."""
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


def _remove_sides(
    paths: Mapping[Levels, list[Path]], layout: Layout | None, skipped: list[Skipped]
) -> list[_Folder]:
    """Turn a level of train/val/test folders, at any depth, into each folder's `side`.

    `train` is also a class of DomainNet and CIFAR. So a folder names a side only if all its siblings do, and
    not if the same names are classes elsewhere at that depth.
    """
    children: dict[Levels, set[str]] = defaultdict(set)
    for path in paths:
        for depth, name in enumerate(path):
            children[path[:depth]].add(name)
    keys = {parent: {(len(parent), name_key(name)) for name in names} for parent, names in children.items()}
    not_sides = {key for each in keys if not _are_sides(each, children[each], layout) for key in keys[each]}
    parents_of_sides = {parent for parent in keys if keys[parent] - not_sides}
    folders = []
    for path, files in paths.items():
        depth = next((depth for depth in range(len(path)) if path[:depth] in parents_of_sides), -1)
        if depth < 0:
            folders.append(_Folder(files, path, path))
        elif side := side_in(path[depth]):
            folders.append(_Folder(files, path, path[:depth] + path[depth + 1 :], side))
        else:
            skipped += [Skipped(str(file), _NO_SIDE) for file in files]
    return folders


def _are_sides(parent: Levels, names: set[str], layout: Layout | None) -> bool:
    """Whether sibling folders differ only in the side that they mention, as `seg_train` and `seg_test` do."""
    candidates = {name for name in names if loose_key(name) not in _UNIONS}
    sides = sorted(filter(side_in, candidates))
    if len(sides) == len(candidates):
        stems = {SIDE_PATTERN.sub("", name.lower()) for name in sides}
        return len(stems) == 1 and (len(names) > 1 or name_key(sides[0]) in SIDE_WORDS)
    if not layout and sum(name_key(name) in SIDE_WORDS for name in sides) > 1:  # one alone may be a class
        example = "domain/split/class" if parent else "split/domain/class"
        raise OvduError(
            f"The folders {a_few(sides)} look like a split, but {a_few(sorted(candidates - {*sides}))} "
            f"beside them do not. Say what each level holds: --layout {example} leaves the latter out, and "
            "--layout domain/class reads all as ordinary folders."
        )
    return False


def _remove_wrappers(
    folders: list[_Folder], layout: Layout | None, forget: Sequence[str]
) -> tuple[str | None, list[_Folder]]:
    """Remove the levels that have only one name, as in `PACS/kfold/<domain>/` and `<domain>/images/<class>/`.

    Also returns the innermost wrapper at the top, which names the domain of a tree that has only classes.
    """
    wrapper, forgotten = None, set(map(name_key, forget))

    def second_level() -> set[str]:
        return {name_key(name) for folder in folders for name in folder.levels[1:2]}

    while any(len(folder.levels) > (layout or "").count("/") + 1 for folder in folders):
        top, *others = {name for folder in folders for name in folder.levels[:1]}
        if others or (name_key(top) in forgotten and not forgotten & second_level()):
            break
        wrapper = top
        folders = [folder.without_top_level() for folder in folders]
    if len(second_level()) == 1 and any(len(folder.levels) > 2 for folder in folders):
        folders = [replace(folder, levels=folder.levels[:1] + folder.levels[2:]) for folder in folders]
    return wrapper, folders


def _infer_layout(folders: list[_Folder], root: Path, forget: Sequence[str], *, class_folders: bool) -> str:
    """`domain/class` if the same subfolders recur. Otherwise the top folders are what the command needs."""
    subfolders: dict[str, set[str]] = defaultdict(set)
    for top, *below in (folder.levels for folder in folders):
        subfolders[name_key(top)].update(map(name_key, below[:1]))
    if all(map(is_wnid, subfolders)):
        return "class"
    second_level = set[str]().union(*subfolders.values())
    for name in forget:
        if name_key(name) in second_level - subfolders.keys():
            raise OvduError(
                f"'{name}' is a folder at the class level, not a domain. If the tree is <class>/<domain>/, "
                "pass --layout class/domain. Otherwise give --forget one of the top folders: "
                f"{a_few(sorted({folder.levels[0] for folder in folders}))}."
            )
    if (class_folders or not all(map(_NUMBERED.fullmatch, second_level))) and _subfolders_recur(subfolders):
        layout = "domain/class"
    elif class_folders:
        layout = "class"
    else:
        if second_level or not forget:
            warn(
                "The folders' names show no classes, so the data is read as <domain>/<pictures>, to any "
                "depth. --layout domain confirms it. --layout class or --layout domain/class names classes."
            )
        return "domain"
    if doubt := _why_not_classes(folders, depth=layout.count("/")):
        example = max(
            (folder.files[0].parent.relative_to(root) for folder in folders), key=lambda p: len(p.parts)
        )
        raise OvduError(
            f"{doubt}, so they may not be classes. Pass --layout {layout} if they are, or --layout domain if "
            f"there are none. Or name each level of {example.as_posix()} as domain, class, split or * to "
            "pass over it, as in --layout 'domain/*/class'. Otherwise give a manifest, with each picture's "
            "path and class."
        )
    return layout


def _subfolders_recur(subfolders: Mapping[str, set[str]]) -> bool:
    """Classes recur from one domain to the next. Albums and dates mostly do not."""
    if len(subfolders) == 1:
        return any(subfolders.values())
    counts = Counter(name for names in subfolders.values() for name in names)
    shared = {name for name, count in counts.items() if count > 1}
    if not shared:
        return False
    if len(counts) == 1:
        raise OvduError(
            f"The only subfolder is '{min(counts)}', and one class is too few to tell apart. Pass --layout "
            "domain or --layout class to say what the top folders are (--layout domain/class keeps the one)."
        )
    odd = sorted(top for top, names in subfolders.items() if 2 * len(names & shared) < max(len(names), 1))
    # If one domain has only a few of the classes, the other shares few of its own. That alone is no doubt.
    if any(not subfolders[top] & shared for top in odd) or len(odd) == len(subfolders):
        raise OvduError(
            f"The folders {a_few(odd)} share few or none of their subfolders with the others, so these may "
            "or may not be classes. Pass --layout domain/class if they are, or --layout domain if not."
        )
    return True


def _why_not_classes(folders: list[_Folder], depth: int) -> str | None:
    """An inferred class must hold pictures itself, and be named for what they show."""
    folders = [folder for folder in folders if len(folder.levels) > depth]
    names, paths = sorted({each.levels[depth] for each in folders}), {each.levels for each in folders}
    if storage := list(filter(is_storage, names)):
        return f"The folders {a_few(storage)} are named for a kind of file"
    if all(_NUMBERED.fullmatch(name_key(name)) for name in names):
        return f"The folders {a_few(names)} are numbers or dates"
    if all(
        is_initial(folder.levels[depth], content)
        for folder in folders
        for content in folder.levels[depth + 1 : depth + 2] or (file.name for file in folder.files)
    ):
        return f"The folders {a_few(names)} are named after first letters"
    if groups := {path[: depth + 1] for path in paths} - paths:
        return f"The folders {a_few(sorted(map('/'.join, groups)))} hold only other folders"
    return None
