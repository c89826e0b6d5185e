"""Reading the manifest that `sort` writes, after a person has corrected it in a page or a spreadsheet.

Its columns are known, so none is guessed: a reviewer's own `label` or `file` column means nothing here.
"""

import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ovdu.data.catalogue import UNSORTED, Catalogue, Picture, Skipped
from ovdu.data.messages import describe_skipped
from ovdu.data.readers.delimited import find_header, records
from ovdu.data.readers.manifest import is_picture_beside, listed_name
from ovdu.data.readers.rows import MAX_LISTING_BYTES, listed_picture
from ovdu.errors import OvduError, unknown
from ovdu.files import read_text
from ovdu.names import loose_key, name_key

PILES = ("forget", UNSORTED, "retain")
COLUMNS = ("path", "domain", "score", "sorted_by", "describe", "unlike", "style")
_KEYS = {loose_key(name): name for name in COLUMNS}


class SortedManifest(NamedTuple):
    path: Path
    rows: dict[int, dict[str, str]]
    """By line, each with those of `COLUMNS` that the file has."""
    other_columns: list[str]


def read_sorted(location: str | Path | None) -> SortedManifest | None:
    """None unless it is a table with the columns of `sort`."""
    path = Path(location or "")
    if path.suffix.lower() not in (".csv", ".tsv", ".txt") or not path.is_file():
        return None
    text = read_text(path, max_bytes=MAX_LISTING_BYTES, newline="")  # a line break may be part of a name
    header = find_header(
        re.sub(r"\r\n?", "\n", text), lambda names: len(_KEYS.keys() & set(map(loose_key, names)))
    )
    columns = [_KEYS.get(loose_key(name), "") for name in header.names]
    if not ({"path", "domain"} <= set(columns) and {"score", "sorted_by"} & set(columns)):
        return None
    rows = {}
    for line, cells in records(text, path, header, partial(is_picture_beside, path)):
        row = dict.fromkeys(columns, "") | dict(zip(columns, cells, strict=False))
        if any(map(str.strip, cells)) and name_key(row["path"]) != "path":  # joined files repeat the header
            rows[line] = row
    if "sorted_by" not in columns and not any(name_key(row["domain"]) in PILES for row in rows.values()):
        return None
    if twice := [name for name in COLUMNS if columns.count(name) > 1]:
        raise OvduError(f"{path} has two columns called {twice[0]}. Rename the one that does not count.")
    return SortedManifest(
        path, rows, [name for name in header.names if name and loose_key(name) not in _KEYS]
    )


def list_sorted(manifest: SortedManifest) -> tuple[Catalogue, dict[str, int]]:
    """The pictures, each with its pile as its domain, and the line that each name comes from."""
    found: dict[Path, tuple[int, str]] = {}
    skipped = []
    for line, row in manifest.rows.items():
        where, pile = f"{manifest.path}, line {line}", name_key(row["domain"]) or UNSORTED
        if not row["path"].strip():
            skipped.append(Skipped(where, "no path"))
        elif isinstance(file := _locate(manifest.path.parent, row["path"]), Skipped):
            skipped.append(file)
        elif pile not in PILES:
            raise OvduError(f"{where}: {unknown('pile', row['domain'], PILES)}")
        elif (earlier := found.setdefault(file, (line, pile)))[1] != pile:
            raise OvduError(
                f"{where}: {file} is {pile} here, and {earlier[1]} on line {earlier[0]}. Keep one."
            )
        elif name_key(row.get("sorted_by", "")) == "user":
            found[file] = line, pile
    if not found:
        reason = describe_skipped(skipped) or "it has no rows"
        raise OvduError(f"{manifest.path} names no usable picture ({reason}). Check its paths.")
    pictures = [
        Picture(listed_name(manifest.rows[line]["path"].strip()), pile, None, None, file)
        for file, (line, pile) in found.items()
    ]
    catalogue = Catalogue.of(pictures, skipped)
    return catalogue, {
        each.name: line for each, (line, _) in zip(catalogue.pictures, found.values(), strict=True)
    }


def _locate(folder: Path, path: str) -> Path | Skipped:
    """The file of exactly that name, or else the one that any other manifest would mean by it."""
    listed = listed_picture(folder, path, "", "", None, None)
    if isinstance(listed, Skipped):
        listed = listed_picture(folder, path.strip().replace("\\", "/"), "", "", None, None)
    return listed if isinstance(listed, Skipped) else Path(listed.location)
