"""The list files of PACS, Office-Home and DomainNet: one `<domain>/<class>/<file> <label>` a line."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from ovdu.data.catalogue import SIDE_WORDS, Catalogue, Picture, Side, Skipped
from ovdu.data.messages import a_few, warn_of
from ovdu.data.readers.references import MAX_LISTING_BYTES, catalogue_listed, find_file
from ovdu.data.readers.roots import find_cell_folders
from ovdu.data.readers.walk import PICTURE_SUFFIXES, is_hidden, portable_name, subfolders
from ovdu.errors import OvduError
from ovdu.files import read_text
from ovdu.progress import track

_SUFFIX = "|".join(map(re.escape, PICTURE_SUFFIXES))
# The label is not used: its base and order differ from list to list, and the class folder does not.
_LINE = re.compile(rf"""["']?(?P<path>.+(?:{_SUFFIX}))["']?(?:[\s,;]+["']?\d+(?:\.0)?["']?)?[\s,;]*""", re.I)
_PICTURE_PATH = re.compile(rf"[/\\][^/\\\n]+[/\\][^/\\\n]+(?:{_SUFFIX})[\"']?[ \t,;]+[\"']?\d".encode(), re.I)
_LIST_FOLDER = re.compile(r"splits?(_.*)?|(image_?)?lists?|txt(_?lists)?", re.I)
_SNIFFED_BYTES = 2048
_MAX_LINE_LENGTH = 4096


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
    superseded = {file.name.lower().replace("crossval", "test") for file in files if _is_crossval(file)}
    used = [file for file in files if file.name.lower() not in superseded]
    listed = {file: _names_by_cell(file) for file in used}
    folders = find_cell_folders(files[0].parent, {cell for cells in listed.values() for cell in cells})
    for file, cells in track(listed.items(), "Finding listed pictures"):
        side = "test" if _is_crossval(file) else _side(file)
        for cell, names in cells.items():
            yield from _cell_entries(folders[cell], names, side)


def _cell_entries(folder: Path, names: list[str], side: Side | None) -> Iterator[Picture | Skipped]:
    # The folders' own spelling makes this the catalogue that the folders alone would give.
    domain, label = portable_name(folder.parent.name), portable_name(folder.name)
    for name in names:
        if found := find_file(folder, name):
            yield Picture(portable_name(domain, label, name), domain, label, side, found)
        else:
            yield Skipped(str(folder / name), "listed, but missing")


def _is_crossval(file: Path) -> bool:
    return "crossval" in file.stem.lower()


def _side(file: Path) -> Side | None:
    return SIDE_WORDS.get(re.split(r"[_\-. ]", file.stem.lower().removesuffix("_kfold"))[-1])


def _names_by_cell(file: Path) -> dict[tuple[str, str], list[str]]:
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
