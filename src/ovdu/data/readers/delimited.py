"""Reading CSV and its like with the standard parser, under whatever title a spreadsheet has put on top."""

import csv
import io
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ovdu.data.readers.rows import MAX_LISTING_BYTES
from ovdu.errors import OvduError
from ovdu.names import name_key

DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 20

# The limit holds for the whole process, and its default refuses a long caption or annotation.
csv.field_size_limit(max(csv.field_size_limit(), MAX_LISTING_BYTES))


class Header(NamedTuple):
    line: int
    """Its last, since a name may hold a line break."""
    delimiter: str
    names: list[str]


def find_header(text: str, fit: Callable[[list[str]], int]) -> Header:
    """The first row and delimiter whose names `fit` best, since a title may come before them."""
    lines, candidates = list(islice(io.StringIO(text), 2 * _HEADER_WITHIN_LINES)), []
    for start in range(min(len(lines), _HEADER_WITHIN_LINES)):
        for delimiter in DELIMITERS:
            reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
            names = [cell.strip() for cell in next(reader, [])]
            if reader.line_num == 1 or _is_valid(lines[start : start + reader.line_num], delimiter):
                candidates.append(Header(start + reader.line_num, delimiter, names))
    return max(candidates, key=lambda header: fit(header.names), default=Header(1, ",", []))


def records(
    text: str, path: Path, header: Header, is_key: Callable[[str], bool]
) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line and its cells. `is_key` knows what a row is about, such as a picture's path.

    A cell may span lines. But two stray quotes are valid CSV too, and would swallow the rows between them.
    """
    lines, done = io.StringIO(text, newline="").readlines()[header.line :], 0
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    for cells in reader:
        own, line = lines[done : reader.line_num], header.line + done + 1
        if len(own) > 1 and (not _is_valid(own, header.delimiter) or _holds_a_row(cells, header, is_key)):
            raise OvduError(
                f"{path}, line {line}, has a stray quote, which takes in the rows below. Close the open "
                "quote, or remove it."
            )
        done = reader.line_num
        yield line, cells


def _is_valid(lines: list[str], delimiter: str) -> bool:
    try:
        list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True


def _holds_a_row(cells: list[str], header: Header, is_key: Callable[[str], bool]) -> bool:
    lines = (line for cell in cells if len(cell.splitlines()) > 1 for line in cell.splitlines())
    rows = (line.split(header.delimiter) for line in lines)
    return any(is_key(value.strip('" ')) for row in rows if len(row) > 1 for value in row)


def delimited_rows(
    text: str, path: Path, header: Header, columns: Mapping[str, str], is_key: Callable[[str], bool]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line, and its values by role."""
    names, keys = header.names, list(map(name_key, header.names))
    positions = {role: names.index(name) for role, name in columns.items()}
    for line, cells in records(text, path, header, is_key):
        values = [value.strip() for value in cells] + [""] * (len(names) - len(cells))
        if any(values[len(names) :]):
            raise OvduError(
                f"{path}, line {line}, does not fit the header's {len(names)} columns. Close any open quote, "
                f"and put quotes round values that hold {header.delimiter!r}."
            )
        if list(map(name_key, values[: len(names)])) != keys:  # Joined exports repeat their header.
            yield line, {role: values[position] for role, position in positions.items()}
