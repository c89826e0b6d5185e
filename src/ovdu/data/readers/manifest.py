"""Reading a manifest with one picture a row: a CSV or JSON Lines file, or the CSV that `sort` writes."""

import io
import json
import os
import posixpath
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ovdu.data.catalogue import UNSORTED, Catalogue, Picture, Skipped, describe_skipped
from ovdu.data.listing import portable_name, why_no_picture
from ovdu.data.readers.rows import (
    MAX_LISTING_BYTES,
    ROLE_NAMES,
    CsvFile,
    catalogue_of_rows,
    columns_for,
    find_file,
    listed_picture,
    match_columns,
    missing_role,
    parse_side,
    refuse_multiple_labels,
)
from ovdu.errors import OvduError, unknown
from ovdu.files import read_text
from ovdu.names import loose_key, name_key
from ovdu.progress import track

MANIFEST_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
COLUMNS = ("path", "domain", "score", "sorted_by", "describe", "unlike", "style")
"""The columns that `sort` writes. Its `domain` holds one of `PSEUDO_LABELS`."""
PSEUDO_LABELS = ("forget", UNSORTED, "retain")

_Rows = Iterator[tuple[int, dict[str, str]]]
"""Each row's line number, and its values by role."""


def read_manifest(path: Path, columns: Mapping[str, str], *, unsorted: bool = False) -> Catalogue:
    text = read_text(path, max_bytes=MAX_LISTING_BYTES)
    if not text.strip():
        raise OvduError(f"{path} is empty. Save or export it again.")
    read_rows = _csv_rows if path.suffix.lower() in (".csv", ".tsv") else _json_rows
    entries, folder, only_domain = list[Picture | Skipped](), path.parent, path.stem
    for line, row in track(read_rows(text, path, columns), "Reading the manifest"):
        where = f"{path}, line {line}"
        if unsorted and row["path"] and not row.get("domain"):
            row = {"path": row["path"], "domain": UNSORTED}
        if not (role := missing_role(row)):
            name, domain = _normalised(row["path"]), row.get("domain", only_domain)
            side = parse_side(row.get("split", ""), columns, where)
            entries.append(listed_picture(folder / name, name, domain, row.get("class"), side))
        elif any(row.values()):
            entries.append(Skipped(row["path"] or where, f"no {role} on line {line}"))
    return refuse_multiple_labels(catalogue_of_rows(entries, str(path)), str(path))


def _normalised(path: str) -> str:
    return posixpath.normpath(path.strip().replace("\\", "/"))


def _names_a_picture(manifest: Path, cell: str) -> bool:
    file = manifest.parent / cell.replace("\\", "/")
    return os.path.isfile(file) and not why_no_picture(file)  # noqa: PTH113  it never raises


def _csv_rows(text: str, path: Path, columns: Mapping[str, str]) -> _Rows:
    file = CsvFile.parse(
        path, text, lambda names: sum(bool(columns_for(r, names, columns)) for r in ROLE_NAMES)
    )
    matched = match_columns(file.header, columns, str(path))
    # A spreadsheet may sort the header in among the rows. Those above it must not be dropped as a title.
    for number, line in enumerate(file.lines[: file.header_end - 1], start=1):
        if any(_names_a_picture(path, cell.strip('" \n')) for cell in line.split(file.delimiter)):
            raise OvduError(f"{path}, line {number}, lists a picture above the header. Put the header first.")
    return file.rows(matched, partial(_names_a_picture, path))


def _json_rows(text: str, path: Path, columns: Mapping[str, str]) -> _Rows:
    # The file is parsed twice, first for the keys, since any row may leave one out.
    header = list(dict.fromkeys(key for _, record in _json_objects(text, path) for key in record))
    matched = match_columns(header, columns, str(path))
    for line, record in _json_objects(text, path):
        values = {role: record.get(key) for role, key in matched.items()}
        if any(isinstance(value, list | dict) for value in values.values()):
            raise OvduError(f"{path}, line {line}, has a list or object where one name belongs. Flatten it.")
        yield line, {role: "" if value is None else str(value).strip() for role, value in values.items()}


def _json_objects(text: str, path: Path) -> Iterator[tuple[int, dict[str, object]]]:
    remedy = 'Write one object a line, such as {"path": "a.jpg", "class": "dog", "domain": "photo"}.'
    if text.lstrip().startswith("["):
        raise OvduError(f"{path} starts with an array, which is not a JSON object. {remedy}")
    for number, line in enumerate(io.StringIO(text), start=1):
        try:
            record = json.loads(line.strip() or "{}")
        except json.JSONDecodeError as error:
            raise OvduError(f"{path}, line {number}, is not JSON ({error.msg}). {remedy}") from error
        if not isinstance(record, dict):
            raise OvduError(f"{path}, line {number}, is not a JSON object. {remedy}")
        yield number, record


class SortedManifest(NamedTuple):
    """A manifest from `sort`, which a person may have corrected in the review page or a spreadsheet.

    No column is guessed here, so a reviewer may add columns of any name, even `label` or `file`.
    """

    path: Path
    rows: dict[int, dict[str, str]]
    """By line number. Each has those of `COLUMNS` that the file has."""
    other_columns: list[str]


def read_sorted(location: str | Path | None) -> SortedManifest | None:
    """The manifest at `location`, or None if that is anything but a table with the columns of `sort`."""
    path, known = Path(location or ""), {loose_key(name): name for name in COLUMNS}
    if path.suffix.lower() not in (".csv", ".tsv", ".txt") or not path.is_file():
        return None
    text = read_text(path, max_bytes=MAX_LISTING_BYTES, newline="")  # a line break may be part of a file name
    file = CsvFile.parse(path, text, lambda names: len(known.keys() & set(map(loose_key, names))))
    columns = [known.get(loose_key(name), "") for name in file.header]
    if not ({"path", "domain"} <= set(columns) and {"score", "sorted_by"} & set(columns)):
        return None
    rows = {
        line: dict(zip(columns, cells, strict=False))
        for line, cells in file.records(partial(_names_a_picture, path))
        if name_key(cells[columns.index("path")]) != "path"  # the header of a joined file with other columns
    }
    if "sorted_by" not in columns and not {name_key(row["domain"]) for row in rows.values()} & {
        *PSEUDO_LABELS
    }:
        return None
    if twice := [name for name in COLUMNS if columns.count(name) > 1]:
        raise OvduError(f"{path} has two columns called {twice[0]}. Rename the one that does not count.")
    return SortedManifest(path, rows, [name for name in file.header if name and loose_key(name) not in known])


def list_sorted(manifest: SortedManifest) -> tuple[Catalogue, dict[str, int]]:
    """The pictures, each with its pseudo-label as its domain, and the line number of each picture's name."""
    found: dict[Path, tuple[int, str]] = {}
    skipped, folder = [], manifest.path.parent
    for line, row in manifest.rows.items():
        where, label = f"{manifest.path}, line {line}", name_key(row["domain"]) or UNSORTED
        # `sort` writes exact names, which may hold a backslash or end in a space. Those are tried first.
        if isinstance(file := find_file(folder / row["path"]), Skipped):
            file = find_file(folder / row["path"].strip().replace("\\", "/"))
        if isinstance(file, Skipped):
            skipped.append(file if row["path"].strip() else Skipped(where, "no path"))
        elif label not in PSEUDO_LABELS:
            raise OvduError(f"{where}: {unknown('label', row['domain'], PSEUDO_LABELS)}")
        elif (earlier := found.setdefault(file, (line, label)))[1] != label:
            raise OvduError(
                f"{where}: {file} is {label} here, and {earlier[1]} on line {earlier[0]}. Keep one."
            )
        elif name_key(row.get("sorted_by", "")) == "user":
            found[file] = line, label
    if not found:
        reason = describe_skipped(skipped) or "it has no rows"
        raise OvduError(f"{manifest.path} names no usable picture ({reason}). Check its paths.")
    pictures = [
        Picture(portable_name(_normalised(manifest.rows[line]["path"])), label, None, None, file)
        for file, (line, label) in found.items()
    ]
    catalogue, lines = Catalogue.of(pictures, skipped), [line for line, _ in found.values()]
    return catalogue, {picture.name: line for picture, line in zip(catalogue.pictures, lines, strict=True)}
