"""The list files of PACS, Office-Home and DomainNet: one `<domain>/<class>/<file> <label>` a line."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from pathlib import Path

from ovdu.data.catalogue import Catalogue, Picture, Skipped, side_in
from ovdu.data.messages import a_few, warn_of
from ovdu.data.readers.rows import MAX_LISTING_BYTES, catalogue_listed, listed_picture
from ovdu.data.readers.walk import PICTURE_SUFFIXES, is_hidden, portable_name, subfolders
from ovdu.errors import OvduError
from ovdu.files import read_text
from ovdu.names import name_key
from ovdu.progress import track

_SUFFIX = "|".join(map(re.escape, PICTURE_SUFFIXES))
# The label is not used: its base and order differ from list to list, and the class folder does not.
_LINE = re.compile(rf"""["']?(?P<path>.+(?:{_SUFFIX}))["']?(?:[\s,;]+["']?\d+(?:\.0)?["']?)?[\s,;]*""", re.I)
_PICTURE_PATH = re.compile(rf"[/\\][^/\\\n]+[/\\][^/\\\n]+(?:{_SUFFIX})[\"']?[ \t,;]+[\"']?\d".encode(), re.I)
_LIST_FOLDER = re.compile(r"splits?(_.*)?|(image_?)?lists?|txt(_?lists)?", re.I)
_SNIFFED_BYTES = 2048
_MAX_LINE_LENGTH = 4096
_ANCESTORS_SEARCHED = 2
# Copies of Office-Home call its fourth domain by either name.
_SYNONYMS = {"real": "realworld", "realworld": "real"}

_CellName = tuple[str, str]


def find_lists(folder: Path) -> list[Path]:
    """The list files in `folder`, or in a folder such as `splits` inside it."""
    places = [folder, *(child for child in subfolders(folder) if _LIST_FOLDER.fullmatch(child.name))]
    found = {
        place: files for place in places if (files := [f for f in sorted(place.glob("*")) if _is_list(f)])
    }
    if len(found) > 1:
        raise OvduError(
            f"There are list files in several folders: {a_few([str(place) for place in found])}. Give the "
            "folder with the lists that you mean as DATA, or pass --layout domain/class to ignore them all."
        )
    return next(iter(found.values()), [])


def _is_list(file: Path) -> bool:
    if file.suffix.lower() != ".txt" or is_hidden(file.name) or not file.is_file():
        return False
    with file.open("rb") as stream:
        # Without its NULs a UTF-16 list is noticed, and then refused by name instead of being ignored.
        return _PICTURE_PATH.search(stream.read(_SNIFFED_BYTES).replace(b"\0", b"")) is not None


def read_lists(files: Sequence[Path]) -> Catalogue:
    return catalogue_listed(_entries(files), f"The list {files[0]}")


def _entries(files: Sequence[Path]) -> Iterator[Picture | Skipped]:
    # PACS's `test` list is the whole domain, training pictures included; `crossval` is what is held out.
    crossval = [file for file in files if "crossval" in file.stem.lower()]
    superseded = {file.name.lower().replace("crossval", "test") for file in crossval}
    listed = {file: _names_by_cell(file) for file in files if file.name.lower() not in superseded}
    folders = _find_cell_folders(files[0].parent, {cell for cells in listed.values() for cell in cells})
    for file, cells in track(listed.items(), "Finding listed pictures"):
        side = (
            "test" if file in crossval else side_in(file.stem.rpartition("_")[2])[0] or side_in(file.stem)[0]
        )
        for cell, names in cells.items():
            # The folders' own spelling makes this the catalogue that the folders alone would give.
            domain, label = map(portable_name, folders[cell].parts[-2:])
            for name in names:
                yield listed_picture(folders[cell], name, f"{domain}/{label}/{name}", domain, label, side)


def _names_by_cell(file: Path) -> dict[_CellName, list[str]]:
    """Only a path's last three components count, since some lists hold their author's folders."""
    names = defaultdict(list)
    ignored = []
    lines = read_text(file, max_bytes=MAX_LISTING_BYTES).splitlines()
    for number, line in enumerate(map(str.strip, lines), start=1):
        match = _LINE.fullmatch(line) if len(line) <= _MAX_LINE_LENGTH else None
        parts = [part for part in re.split(r"[/\\]", match["path"]) if part] if match else []
        if len(parts) >= 3:
            names[parts[-3], parts[-2]].append(parts[-1])
        elif line.strip(",;") and not line.startswith("#"):
            ignored.append(f"line {number} {line[:60]!r}")
    warn_of(f"Lines of {file} that are not `<domain>/<class>/<file> <label>`, and are ignored", ignored)
    if not names:
        raise OvduError(
            f"{file} has no line such as `sketch/dog/5281.png 0`. If it is a manifest, name it .csv or .tsv."
        )
    return names


def _find_cell_folders(list_folder: Path, cells: Collection[_CellName]) -> dict[_CellName, Path]:
    """Lists rarely say where they start, so take the nearest root that has any of their folders."""
    nearby = (list_folder, *list_folder.parents[:_ANCESTORS_SEARCHED])
    for roots in (roots for folder in nearby for roots in ([folder], subfolders(folder))):
        found = {root: folders for root in roots if (folders := dict(_existing_folders(root, cells)))}
        if len(found) > 1:
            raise OvduError(
                f"The lists in {list_folder} fit several folders: {a_few([str(root) for root in found])}. "
                "Put the lists in the one that you mean, and give that as DATA."
            )
        for root, folders in found.items():
            return {cell: folders.get(cell, root.joinpath(*cell)) for cell in cells}
    raise OvduError(
        f"The lists in {list_folder} name pictures in folders such as {'/'.join(min(cells))}, which are not "
        "in, beside or just above that folder. Put the lists beside the domain folders."
    )


def _existing_folders(root: Path, cells: Collection[_CellName]) -> Iterator[tuple[_CellName, Path]]:
    @cache
    def inside(folder: Path) -> dict[str, Path]:
        return {name_key(child.name): child for child in subfolders(folder)}

    for domain, label in cells:
        key = name_key(domain)
        domain_folder = inside(root).get(key) or inside(root).get(_SYNONYMS.get(key, key))
        if domain_folder and (folder := inside(domain_folder).get(name_key(label))):
            yield (domain, label), folder
