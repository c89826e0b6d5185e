"""Reading a CSV, TSV or JSON Lines manifest, with one picture a row."""

import io
import json
import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path

from ovdu.data.catalogue import UNSORTED, Catalogue, Picture, Skipped
from ovdu.data.formats import why_no_picture
from ovdu.data.readers.columns import count_roles, empty_role, match_columns, parse_side, refuse_lists
from ovdu.data.readers.delimited import Header, delimited_rows, find_header
from ovdu.data.readers.rows import MAX_LISTING_BYTES, catalogue_listed, listed_picture
from ovdu.data.readers.walk import portable_name
from ovdu.errors import OvduError
from ovdu.files import read_text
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
