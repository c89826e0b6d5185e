"""Reading a CSV, TSV or JSON Lines manifest, with one picture a row."""

import csv
import io
import json
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path

from ovdu.data.catalogue import Catalogue, Picture, Skipped
from ovdu.data.readers.columns import ROLE_NAMES, columns_for, empty_role, match_columns, parse_side
from ovdu.data.readers.references import MAX_LISTING_BYTES, catalogue_listed, find_file
from ovdu.data.readers.walk import portable_name
from ovdu.errors import OvduError
from ovdu.files import read_text
from ovdu.progress import track

_JSON_SUFFIXES = (".jsonl", ".ndjson")
MANIFEST_SUFFIXES = (".csv", ".tsv", *_JSON_SUFFIXES)
DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 20

_Rows = Iterable[tuple[int, dict[str, str]]]
"""Each row's line number, and its values by role."""


def read_manifest(path: Path, columns: Mapping[str, str]) -> Catalogue:
    read_rows = _json_rows if path.suffix.lower() in _JSON_SUFFIXES else _delimited_rows
    rows = track(
        read_rows(read_text(path, max_bytes=MAX_LISTING_BYTES), path, columns), "Reading the manifest"
    )
    return catalogue_listed(_entries(path, rows), str(path))


def _entries(manifest: Path, rows: _Rows) -> Iterator[Picture | Skipped]:
    folder, only_domain = manifest.parent, manifest.stem
    for line, row in rows:
        if not any(row.values()):
            continue
        where = f"{manifest}, line {line}"
        if role := empty_role(row):
            yield Skipped(row["path"] or where, f"no {role} on line {line}")
            continue
        relative = posixpath.normpath(row["path"].replace("\\", "/"))
        side = parse_side(row.get("split", ""), where)
        if file := find_file(folder, relative):
            yield Picture(
                portable_name(relative), row.get("domain", only_domain), row.get("class"), side, file
            )
        else:
            yield Skipped(str(folder / relative), "listed, but missing")


def _delimited_rows(text: str, path: Path, columns: Mapping[str, str]) -> _Rows:
    stream = io.StringIO(text)
    header_line, delimiter, header = _find_header(list(islice(stream, _HEADER_WITHIN_LINES)), columns)
    positions = {role: header.index(name) for role, name in match_columns(header, columns, str(path)).items()}
    stream.seek(0)
    reader = csv.reader(islice(stream, header_line, None), delimiter=delimiter, skipinitialspace=True)
    try:
        for raw in reader:
            line = header_line + reader.line_num
            values = [value.strip() for value in raw] + [""] * (len(header) - len(raw))
            row = {role: values[position] for role, position in positions.items()}
            if any(values[len(header) :]) or any("\n" in value for value in row.values()):
                raise OvduError(
                    f"{path}, line {line}, does not fit the header's {len(header)} columns. "
                    f"Close any open quote, and put quotes round values that hold {delimiter!r}."
                )
            if values != header:  # Joined exports repeat their header.
                yield line, row
    except csv.Error as error:
        raise OvduError(
            f"{path}, line {header_line + reader.line_num}: {error}. Check its quotes."
        ) from error


def split_cells(line: str, delimiter: str) -> list[str]:
    cells = csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(cells, [])]


def _find_header(lines: list[str], columns: Mapping[str, str]) -> tuple[int, str, list[str]]:
    """The line and delimiter that name the most roles, since a title may come first."""

    def fit(candidate: tuple[int, str, list[str]]) -> tuple[int, int]:
        number, _, header = candidate
        return sum(bool(columns_for(role, header, columns)) for role in ROLE_NAMES), -number

    candidates = [
        (number, delimiter, split_cells(line, delimiter))
        for number, line in enumerate(lines, start=1)
        for delimiter in DELIMITERS
    ]
    return max(candidates, key=fit, default=(1, ",", []))


def _json_rows(text: str, path: Path, columns: Mapping[str, str]) -> _Rows:
    def records() -> Iterator[tuple[int, dict[str, object]]]:
        for number, line in enumerate(io.StringIO(text), start=1):
            if line.strip():
                yield number, _json_object(line, f"{path}, line {number},")

    # A first pass for the keys, since any row may leave one out.
    header = list(dict.fromkeys(key for _, record in records() for key in record))
    matched = match_columns(header, columns, str(path))
    for number, record in records():
        values = {role: record.get(key) for role, key in matched.items()}
        if any(isinstance(value, list | dict) for value in values.values()):
            raise OvduError(
                f"{path}, line {number}, has a list or object where one name belongs. Flatten it."
            )
        yield number, {role: "" if value is None else str(value).strip() for role, value in values.items()}


def _json_object(line: str, where: str) -> dict[str, object]:
    remedy = 'Write one object a line, such as {"path": "a.jpg", "class": "dog", "domain": "photo"}.'
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise OvduError(f"{where} is not JSON ({error.msg}). {remedy}") from error
    if not isinstance(record, dict):
        raise OvduError(f"{where} is not a JSON object. {remedy}")
    return record
