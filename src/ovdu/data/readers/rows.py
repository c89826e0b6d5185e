"""The rows of a list, manifest or table, whose pictures may be absent or named twice."""

import csv
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ovdu.data.catalogue import SIDE_WORDS, Catalogue, Picture, Side, Skipped, describe_skipped, side_in
from ovdu.data.listing import portable_name
from ovdu.errors import OvduError, unknown
from ovdu.names import cell_key, loose_key, name_key
from ovdu.progress import warn, warn_of

MAX_LISTING_BYTES = 256 * 2**20

# A picture that is listed for training must never be tested on, whatever else lists it.
_PRECEDENCE: tuple[Side | None, ...] = ("train", "validation", "test", None)


def listed_picture(
    folder: Path, relative: str, name: str, domain: str, label: str | None, side: Side | None
) -> Picture | Skipped:
    file = folder / relative
    if os.path.isfile(file) or os.path.isfile(file := _respelt(file)):  # noqa: PTH113  it never raises
        return Picture(portable_name(name), domain, label, side, file)
    return Skipped(str(folder / relative), "listed, but missing")


def _respelt(path: Path) -> Path:
    """macOS and Linux encode accents differently, so a name is looked up among those on the disk."""
    if str(path).isascii():
        return path
    folder = _respelt(path.parent)
    try:
        return folder / _names_in(folder, folder.stat().st_mtime_ns).get(portable_name(path.name), path.name)
    except (OSError, ValueError):
        return path


@lru_cache(maxsize=256)
def _names_in(folder: Path, _changed_at: int) -> dict[str, str]:
    return {portable_name(child.name): child.name for child in folder.iterdir()}


def catalogue_listed(entries: Iterable[Picture | Skipped], origin: str) -> Catalogue:
    """One picture for each file, with the entries that cannot be used among the skipped."""
    pictures: dict[tuple[str, str], Picture] = {}
    skipped: dict[str, Skipped] = {}
    on_two_sides, contradicted = set[str](), set[tuple[str, str]]()
    for entry in entries:
        if isinstance(entry, Skipped):
            skipped[entry.path] = entry
        elif (earlier := pictures.setdefault(key := (entry.name, entry.location), entry)) is not entry:
            if _cell(earlier) != _cell(entry):
                contradicted.add(key)
            elif earlier.side and entry.side and earlier.side != entry.side:
                on_two_sides.add(entry.name)
            pictures[key] = min(earlier, entry, key=lambda picture: _PRECEDENCE.index(picture.side))
    for name, location in sorted(contradicted):
        del pictures[name, location]
        skipped[location] = Skipped(location, "listed with two different domains or classes")

    if not pictures:
        found = describe_skipped(list(skipped.values())) or "it has no rows"
        raise OvduError(
            f"{origin} names no usable picture ({found}). Check its paths and columns, and unpack archives."
        )
    warn_of("Pictures listed on two sides, and kept out of the test", sorted(on_two_sides))
    return Catalogue.of(list(pictures.values()), skipped.values())


def _cell(picture: Picture) -> tuple[str, str]:
    return cell_key(picture.domain), cell_key(picture.label or "")


ROLE_NAMES: Mapping[str, tuple[str, ...]] = {
    "path": ("path", "file", "file_name", "file_path", "image", "image_path", "img", "picture"),
    "class": ("class", "class_name", "label", "fine_label", "category", "cls"),
    "domain": ("domain", "domain_name", "style"),
    "split": ("split", "side", "subset"),
}
SIDES = "sides"
"""No role, but what the values of the split column stand for, as in `0:train,1:val,2:test`."""
NO_COLUMN = "none"
SORT_COLUMNS = ("score", "sorted_by", "describe", "unlike")
_LIST = re.compile(r"""\[.*\]|\{.*\}|\(\s*["'\d].*,.*\)""", re.DOTALL)
"""As JSON, Python, NumPy or a database writes one."""
_NO_VALUE = re.compile(r"|NaN|nan|NA|N/A|n/a|<NA>|NULL|null|\\N|#N/A|#[A-Z/0]+[!?]")
"""As pandas, R, a database or a spreadsheet's failed formula leaves a cell."""


class NoPicturesError(OvduError):
    """A table holds no pictures, and no paths to any."""


def _columns_for(role: str, header: Sequence[str], chosen: Mapping[str, str]) -> list[str]:
    """The columns that could play `role`: the one chosen for it, else its namesake, else its synonyms."""
    taken = {loose_key(name) for other, name in chosen.items() if other != role}
    for names in [(chosen[role],)] if role in chosen else [(role,), ROLE_NAMES[role]]:
        keys = set(map(loose_key, names)) - taken
        if found := [column for column in header if loose_key(column) in keys]:
            return found
    return []


def count_roles(header: Sequence[str], chosen: Mapping[str, str]) -> int:
    return sum(bool(_columns_for(role, header, chosen)) for role in ROLE_NAMES)


def match_columns(header: Sequence[str], chosen: Mapping[str, str], origin: str) -> dict[str, str]:
    """Role to column, for the roles that `header` has. Only `path` is required."""
    matched = {}
    for role in ROLE_NAMES:
        if chosen.get(role) == NO_COLUMN and NO_COLUMN not in header:
            continue
        found = _columns_for(role, header, chosen)
        if len(found) > 1:
            raise OvduError(
                f"In {origin}, each of the columns {', '.join(found)} could hold the {role}. "
                f"Rename the others, or choose with --column {role}=NAME."
            )
        if found:
            matched[role] = found[0]
        elif role in chosen:
            raise unknown("column", chosen[role], header)
    others = ", ".join(column for column in header if column.strip() and column not in matched.values())
    if "path" not in matched:
        raise NoPicturesError(
            f"{origin} has no column of pictures; its other columns are {others or 'none'}. "
            "Call one `path`, or choose it with --column path=NAME. If the pictures are in archives, "
            "unpack those and give their folder."
        )
    if "class" not in {*matched, *chosen} and others and "score" not in map(str.lower, header):
        warn(f"{origin} is read without classes. If one of {others} holds them, pass --column class=NAME.")
    return matched


def empty_role(row: Mapping[str, str]) -> str | None:
    """The first role that a row needs and leaves empty."""
    roles = (role for role in ("path", "domain", "class") if role in row)
    return next((role for role in roles if _NO_VALUE.fullmatch(row[role])), None)


def refuse_lists(catalogue: Catalogue, origin: str) -> Catalogue:
    """`dog|cat` is a list where a dog and a cat occur elsewhere too, and `tench, Tinca tinca` is a name."""
    for role, names in {"class": catalogue.classes, "domain": catalogue.domains}.items():
        keys = set(map(name_key, names))
        for name in names:
            parts = set(map(name_key, re.split(r"[,;|\n]", name)))
            if _LIST.fullmatch(name) or (len(parts) > 1 and parts <= keys):
                raise OvduError(
                    f"In {origin}, the {role} {name[:80]!r} is a list or an object, where one name belongs. "
                    f"Give each picture one {role}, choose another column with --column {role}=NAME, or read "
                    f"none with --column {role}={NO_COLUMN}."
                )
    return catalogue


def parse_side(value: str, chosen: Mapping[str, str], where: str) -> Side | None:
    meanings = dict(pair.replace(" ", "").partition(":")[::2] for pair in chosen.get(SIDES, "").split(","))
    side = side_in(meanings.get(value.removesuffix(".0"), value))[0]
    if value and not side:
        raise OvduError(
            f"{where}: {unknown('split', value, SIDE_WORDS)} Or say what the values stand for, "
            f"as in --column {SIDES}=0:train,1:val,2:test, or ignore them with --column split={NO_COLUMN}."
        )
    return side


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
