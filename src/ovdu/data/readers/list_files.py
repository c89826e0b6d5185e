"""Reading the list files of PACS, Office-Home and DomainNet, with lines like `sketch/dog/5281.png 1`.

A picture's folder is its class. Levels of a path are counted from its end, so the class is level −1, since
many lists start with their author's own folders.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path

from ovdu.data.catalogue import Catalogue, Picture, Skipped, side_in
from ovdu.data.listing import Levels, portable_name, subfolders
from ovdu.data.readers.folders import is_initial, is_storage
from ovdu.data.readers.rows import MAX_LISTING_BYTES, catalogue_of_rows, listed_picture
from ovdu.errors import OvduError, a_few
from ovdu.files import decode_text, read_text
from ovdu.names import name_key
from ovdu.progress import track, warn_of

# A path may hold spaces, so it runs to its last file ending or, if it has none, up to the label.
_LINE = re.compile(
    r"""["']?(?P<path>.+\.[a-z][\w-]+|.+?(?=\W+\d+\W*$)|.+)(?:$|["'\s,;|]+(?P<label>[0-9]*).*)""", re.I
)
_LIST_FOLDER = re.compile(r"splits?(_.*)?|(image_?)?lists?|txt(_?lists)?", re.I)
_SNIFFED_BYTES = 2048
_MAX_LINE_LENGTH = 4096
_SYNONYMS = {"real": "realworld", "realworld": "real"}
"""Copies of Office-Home call its fourth domain by either name."""
_USE_A_MANIFEST = "Give a manifest: a .csv file with the columns path, domain and class."


def find_lists(folder: Path) -> list[Path]:
    """The list files in `folder`, or in a folder such as `splits` inside it."""
    places = [folder, *(child for child in subfolders(folder) if _LIST_FOLDER.fullmatch(child.name))]
    found = {str(place): files for place in places if (files := sorted(filter(_is_list, place.glob("*"))))}
    if len(found) > 1:
        raise OvduError(
            f"There are list files in several folders: {a_few(list(found))}. Give the folder with the lists "
            "that you mean as DATA, or pass --layout domain/class to ignore them all."
        )
    return next(iter(found.values()), [])


def _is_list(file: Path) -> bool:
    """Paths without labels could be any inventory, so they count only if the file's name gives a side."""
    if file.suffix.lower() != ".txt" or file.name[0] == "." or not file.is_file():
        return False
    with file.open("rb") as stream:
        lines = map(_parse_line, decode_text(stream.read(_SNIFFED_BYTES), errors="replace").splitlines())
    return any(
        len(parts) >= 3 and "." in parts[-1] and (label or side_in(file.stem)) for parts, label in lines
    )


def _parse_line(line: str) -> tuple[list[str], str]:
    """The parts of a line's path, and the integer label after it, which may be empty."""
    match = _LINE.fullmatch(line.strip()) if len(line) <= _MAX_LINE_LENGTH else None
    if not match or line.startswith("#") or "://" in line:
        return [], ""
    return [part for part in re.split(r"[/\\]", match["path"]) if part.strip(".")], match["label"] or ""


def read_lists(files: Sequence[Path]) -> Catalogue:
    """Pictures get the names and spellings that reading the folders alone would give them."""
    # PACS's `test` list is the whole domain, training pictures included. Its held-out list is `crossval`.
    crossval = [file for file in files if "crossval" in file.stem.lower()]
    superseded = {file.name.lower().replace("crossval", "test") for file in crossval}
    listed = {file: _names_by_folder(file) for file in files if file.name.lower() not in superseded}
    root, on_disk = _find_folders(files[0].parent, set[Levels]().union(*listed.values()))
    found = set(on_disk.values())
    domain_levels = _domain_levels(found)
    if len(domain_levels) > 1 or len(set(map(len, found))) > 1 or any(is_storage(each[-1]) for each in found):
        raise OvduError(
            f"{files[0]} lists folders such as {a_few(sorted(map('/'.join, found)))}, which do not tell the "
            f"domain from the class. {_USE_A_MANIFEST}"
        )
    first_level = min([-1, *_varying_levels(found), *domain_levels])  # those before it are wrappers

    entries: list[Picture | Skipped] = []
    for file, folders in track(listed.items(), "Finding listed pictures"):
        list_side = (
            "test" if file in crossval else side_in(file.stem.rpartition("_")[2]) or side_in(file.stem)
        )
        for folder, names in folders.items():
            if not (levels := on_disk.get(folder)):
                entries += [Skipped("/".join((*folder, name)), "listed, but missing") for name in names]
                continue
            domain = portable_name(levels[domain_levels[0]] if domain_levels else root.name)
            side = list_side or next(filter(None, map(side_in, levels[first_level:-1])), None)
            path, prefix, label = (
                root.joinpath(*levels),
                "/".join(levels[first_level:]),
                portable_name(levels[-1]),
            )
            entries += [
                listed_picture(path / name, f"{prefix}/{name}", domain, label, side) for name in names
            ]
    return catalogue_of_rows(entries, f"The list {files[0]}")


def _names_by_folder(file: Path) -> dict[Levels, list[str]]:
    """Lists number their labels in different ways, so labels only check that the folders are the classes."""
    names, labels, ignored = defaultdict(list), set(), []
    lines = read_text(file, max_bytes=MAX_LISTING_BYTES).splitlines()
    for number, line in enumerate(map(str.strip, lines), start=1):
        parts, label = _parse_line(line)
        if len(parts) >= 2:
            names[tuple(parts[:-1])].append(parts[-1])
            labels.add(label)
        elif line.strip(',;|"') and not line.startswith("#"):
            ignored.append(f"line {number} {line[:60]!r}")
    warn_of(f"Lines of {file} that are not `<domain>/<class>/<file> <label>`, and are ignored", ignored)
    if not names:
        raise OvduError(f"{file} has no line such as `sketch/dog/5281.png 0`. {_USE_A_MANIFEST}")
    if len(labels - {""}) > len(classes := sorted({folder[-1] for folder in names})):
        raise OvduError(
            f"{file} has more labels than folders, so those ({a_few(classes)}) are not its classes. "
            f"{_USE_A_MANIFEST}"
        )
    return names


def _find_folders(list_folder: Path, listed: Collection[Levels]) -> tuple[Path, dict[Levels, Levels]]:
    """Lists rarely say where their paths start, so take the nearest root that has any of their folders."""
    shortest = -min(_domain_levels(listed)[:1], default=0)
    for nearby in (list_folder, *list_folder.parents[:2]):
        for roots in ([nearby], subfolders(nearby)):
            fitting = {root: found for root in roots if (found := _folders_under(root, listed, shortest))}
            if len(fitting) > 1:
                raise OvduError(
                    f"The lists in {list_folder} fit several folders: {a_few(list(map(str, fitting)))}. If "
                    f"these are copies of the data, put the lists in the one that you mean. {_USE_A_MANIFEST}"
                )
            if fitting:
                return fitting.popitem()
    raise OvduError(
        f"The lists in {list_folder} name pictures in folders such as {'/'.join(min(listed))}, which are not "
        "in, beside or just above that folder. Put the lists beside the domain folders. To read folders "
        "without their lists, pass --layout."
    )


def _folders_under(root: Path, listed: Collection[Levels], shortest: int) -> dict[Levels, Levels]:
    """For each listed folder that exists under `root`, its path from there, in the disk's own spelling.

    The author's folders are dropped from the start of a path until it is found, but the last `shortest`
    levels, which include the domain, always stay. With 0, the whole path stays.
    """

    @cache
    def children(levels: Levels) -> Mapping[str, str]:
        return {name_key(child.name): child.name for child in subfolders(root.joinpath(*levels))}

    def follow(names: Levels, levels: Levels = ()) -> Levels:
        for key in map(name_key, names):
            if not (name := children(levels).get(key) or children(levels).get(_SYNONYMS.get(key, key))):
                return ()
            levels += (name,)
        return levels

    def find(folder: Levels) -> Levels:
        starts = range(max(0, len(folder) - shortest) + 1 if shortest else 1)
        return next(filter(None, (follow(folder[start:]) for start in starts)), ())

    return {folder: found for folder in listed if (found := find(folder))}


def _varying_levels(folders: Collection[Levels]) -> list[int]:
    """The levels above the class that have more than one name."""
    levels = range(-2, -max(map(len, folders)) - 1, -1)
    return [level for level in levels if len({each[level] for each in folders if len(each) >= -level}) > 1]


def _domain_levels(folders: Collection[Levels]) -> list[int]:
    """The levels that could name the domain: those that vary or, if none does, the one nearest the class.

    A level of sides, of initials or of folders such as `images` cannot.
    """
    possible = []
    for level in range(-2, -max(map(len, folders)) - 1, -1):
        pairs = {(each[level], each[level + 1]) for each in folders if len(each) >= -level}
        if not all(is_storage(name) or side_in(name) or is_initial(name, below) for name, below in pairs):
            possible.append(level)
    return [level for level in _varying_levels(folders) if level in possible] or possible[:1]
