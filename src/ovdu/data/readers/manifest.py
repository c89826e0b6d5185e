"""Reading a CSV, TSV or JSON Lines manifest, with one picture a row."""

import io
import json
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ovdu.data.catalogue import UNSORTED, Catalogue, Picture, Skipped, describe_skipped
from ovdu.data.listing import portable_name, why_no_picture
from ovdu.data.readers.rows import (
    MAX_LISTING_BYTES,
    Header,
    catalogue_listed,
    count_roles,
    delimited_rows,
    empty_role,
    find_header,
    listed_picture,
    match_columns,
    parse_side,
    records,
    refuse_lists,
)
from ovdu.errors import OvduError, unknown
from ovdu.files import read_text
from ovdu.names import loose_key, name_key
from ovdu.progress import track

_JSON_SUFFIXES = (".jsonl", ".ndjson")
MANIFEST_SUFFIXES = (".csv", ".tsv", *_JSON_SUFFIXES)

_Rows = Iterable[tuple[int, dict[str, str]]]
"""Each row's line number, and its values by role."""


def read_manifest(path: Path, columns: Mapping[str, str], *, unsorted: bool = False) -> Catalogue:
    text = read_text(path, max_bytes=MAX_LISTING_BYTES)
    if not text.strip():
        raise OvduError(f"{path} is empty. Save or export it again.")
    if path.suffix.lower() in _JSON_SUFFIXES:
        rows = _json_rows(text, path, columns)
    else:
        header = find_header(text, partial(count_roles, chosen=columns))
        matched = match_columns(header.names, columns, str(path))
        _refuse_rows_above(header, text, path)
        rows = delimited_rows(text, path, header, matched, partial(is_picture_beside, path))
    entries = _entries(path, track(rows, "Reading the manifest"), columns, unsorted)
    return refuse_lists(catalogue_listed(entries, str(path)), str(path))


def listed_name(path: str) -> str:
    return portable_name(posixpath.normpath(path.replace("\\", "/")))


def _entries(
    manifest: Path, rows: _Rows, columns: Mapping[str, str], unsorted: bool
) -> Iterator[Picture | Skipped]:
    folder, only_domain = manifest.parent, manifest.stem
    for line, row in rows:
        where = f"{manifest}, line {line}"
        if unsorted and row["path"] and not row.get("domain"):
            row = {"path": row["path"], "domain": UNSORTED}
        if not (role := empty_role(row)):
            name = posixpath.normpath(row["path"].replace("\\", "/"))
            side = parse_side(row.get("split", ""), columns, where)
            yield listed_picture(folder, name, name, row.get("domain", only_domain), row.get("class"), side)
        elif any(row.values()):
            yield Skipped(row["path"] or where, f"no {role} on line {line}")


def is_picture_beside(manifest: Path, name: str) -> bool:
    file = manifest.parent / name.replace("\\", "/")
    return os.path.isfile(file) and not why_no_picture(file)  # noqa: PTH113  it never raises


def _refuse_rows_above(header: Header, text: str, path: Path) -> None:
    """A spreadsheet may sort its header in among the rows, and those above it would pass for a title."""
    for number, line in enumerate(islice(io.StringIO(text), header.line - 1), start=1):
        if any(is_picture_beside(path, cell.strip('" \n')) for cell in line.split(header.delimiter)):
            raise OvduError(f"{path}, line {number}, lists a picture above the header. Put the header first.")


def _json_rows(text: str, path: Path, columns: Mapping[str, str]) -> _Rows:
    # A first pass for the keys, since any row may leave one out.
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


PSEUDO_LABELS = ("forget", UNSORTED, "retain")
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
    if "sorted_by" not in columns and not any(
        name_key(row["domain"]) in PSEUDO_LABELS for row in rows.values()
    ):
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
        elif pile not in PSEUDO_LABELS:
            raise OvduError(f"{where}: {unknown('pile', row['domain'], PSEUDO_LABELS)}")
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
