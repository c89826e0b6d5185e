"""What the readers of list files, manifests and data sets share: parsing CSV, and making pictures of rows."""

import csv
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from ovdu.data.catalogue import SIDE_WORDS, Catalogue, Picture, Side, Skipped, describe_skipped, side_in
from ovdu.data.listing import portable_name
from ovdu.errors import OvduError, unknown
from ovdu.names import cell_key, loose_key, name_key
from ovdu.progress import warn, warn_of

MAX_LISTING_BYTES = 256 * 2**20
DELIMITERS = ",;\t|"
ROLE_NAMES: Mapping[str, tuple[str, ...]] = {
    "path": ("path", "file", "file_name", "file_path", "image", "image_path", "img", "picture"),
    "class": ("class", "class_name", "label", "fine_label", "category", "cls"),
    "domain": ("domain", "domain_name", "style"),
    "split": ("split", "side", "subset"),
}
"""The column names that are recognised for each role. `--column ROLE=NAME` chooses any other."""

_HEADER_WITHIN_LINES = 20
_LIST = re.compile(r"""\[.*\]|\{.*\}|\(\s*["'\d].*,.*\)""", re.DOTALL)
"""A list or an object, as JSON, Python, NumPy or a database writes it into a cell."""
_MISSING = re.compile(r"|NaN|nan|NA|N/A|n/a|<NA>|NULL|null|\\N|#N/A|#[A-Z/0]+[!?]")
"""A missing value, as pandas, R, a database or a spreadsheet's failed formula writes it."""
_PRECEDENCE: tuple[Side | None, ...] = ("train", "validation", "test", None)
"""Which side wins for a picture that is listed twice. A training picture must never be tested on."""

# The default limit refuses a long caption or annotation, and it can only be set for the whole process.
csv.field_size_limit(max(csv.field_size_limit(), MAX_LISTING_BYTES))


@dataclass(frozen=True)
class CsvFile:
    """A CSV file with any of `DELIMITERS`, whose header may come after a title."""

    path: Path
    lines: list[str]
    header: list[str]
    header_end: int
    """The number of lines up to and including the header."""
    delimiter: str

    @classmethod
    def parse(cls, path: Path, text: str, score_header: Callable[[list[str]], int]) -> "CsvFile":
        """The header is the earliest row, under any delimiter, whose names get the highest score."""
        lines, candidates = io.StringIO(text, newline="").readlines(), []
        for start in range(min(len(lines), _HEADER_WITHIN_LINES)):
            for delimiter in DELIMITERS:
                cells, end = next(_records(lines[: 2 * _HEADER_WITHIN_LINES], start, delimiter))
                if _has_closed_quotes(lines[start:end], delimiter):
                    candidates.append(cls(path, lines, [cell.strip() for cell in cells], end, delimiter))
        return max(candidates, key=lambda each: score_header(each.header), default=cls(path, [], [], 0, ","))

    def records(self, is_key: Callable[[str], bool]) -> Iterator[tuple[int, list[str]]]:
        """The line number and cells of each row, except blank rows and the headers that joined files repeat.

        A quoted cell may span lines, so two stray quotes are valid CSV that swallows the rows between them.
        To notice that, `is_key` recognises the value that a row is about, such as the path of a picture.
        """
        start, header = self.header_end, list(map(name_key, self.header))
        for cells, end in _records(self.lines, start, self.delimiter):
            quoted = (line for cell in cells if len(cell.splitlines()) > 1 for line in cell.splitlines())
            inner_rows = (line.split(self.delimiter) for line in quoted if self.delimiter in line)
            if end - start > 1 and (
                not _has_closed_quotes(self.lines[start:end], self.delimiter)
                or any(is_key(value.strip('" ')) for row in inner_rows for value in row)
            ):
                raise OvduError(
                    f"{self.path}, line {start + 1}, has a stray quote, which takes in the rows below. "
                    "Close the open quote, or remove it."
                )
            cells += [""] * (len(header) - len(cells))
            if any(map(str.strip, cells)) and list(map(name_key, cells[: len(header)])) != header:
                yield start + 1, cells
            start = end

    def rows(
        self, columns: Mapping[str, str], is_key: Callable[[str], bool]
    ) -> Iterator[tuple[int, dict[str, str]]]:
        """Each row's line number, and its stripped values by role. `columns` names each role's column."""
        positions = {role: self.header.index(name) for role, name in columns.items()}
        for line, cells in self.records(is_key):
            if any(map(str.strip, cells[len(self.header) :])):
                raise OvduError(
                    f"{self.path}, line {line}, does not fit the header's {len(self.header)} columns. Close "
                    f"any open quote, and put quotes round values that hold {self.delimiter!r}."
                )
            yield line, {role: cells[position].strip() for role, position in positions.items()}


def _records(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[list[str], int]]:
    """The cells of each record from `lines[start]` on, and the index of the line after it."""
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    return ((cells, start + reader.line_num) for cells in reader)


def _has_closed_quotes(record: list[str], delimiter: str) -> bool:
    """Only a record of several lines is checked. In a single line, a stray quote harms no other row."""
    try:
        next(csv.reader(record, delimiter=delimiter, skipinitialspace=True, strict=len(record) > 1))
    except csv.Error:
        return False
    return True


class NoPicturesError(OvduError):
    """A table holds no pictures, and no paths to any."""


def columns_for(role: str, header: Sequence[str], chosen: Mapping[str, str]) -> list[str]:
    """The columns that could play `role`: the user's choice, else the role's own name, else its synonyms."""
    taken = {loose_key(name) for other, name in chosen.items() if other != role}
    for names in [(chosen[role],)] if role in chosen else [(role,), ROLE_NAMES[role]]:
        keys = set(map(loose_key, names)) - taken
        if found := [column for column in header if loose_key(column) in keys]:
            return found
    return []


def match_columns(header: Sequence[str], chosen: Mapping[str, str], origin: str) -> dict[str, str]:
    """The column for each role that `header` has. Only `path` is required."""
    matched = {}
    for role in ROLE_NAMES:
        if chosen.get(role) == "none" and "none" not in header:
            continue
        found = columns_for(role, header, chosen)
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


def missing_role(row: Mapping[str, str]) -> str | None:
    """The first role that a row needs and has no value for."""
    roles = (role for role in ("path", "domain", "class") if role in row)
    return next((role for role in roles if _MISSING.fullmatch(row[role])), None)


def parse_side(value: str, chosen: Mapping[str, str], where: str) -> Side | None:
    """Read a cell of the split column. `chosen["sides"]` may explain its codes, as in `0:train,1:test`."""
    meanings = dict(pair.replace(" ", "").partition(":")[::2] for pair in chosen.get("sides", "").split(","))
    side = side_in(meanings.get(value.removesuffix(".0"), value))
    if value and not side:
        raise OvduError(
            f"{where}: {unknown('split', value, SIDE_WORDS)} Or say what the values stand for, "
            "as in --column sides=0:train,1:val,2:test, or ignore them with --column split=none."
        )
    return side


def refuse_multiple_labels(catalogue: Catalogue, origin: str) -> Catalogue:
    """`dog|cat` is a list only if both names also occur alone, since `tench, Tinca tinca` is a name."""
    for role, names in {"class": catalogue.classes, "domain": catalogue.domains}.items():
        keys = set(map(name_key, names))
        for name in names:
            parts = set(map(name_key, re.split(r"[,;|\n]", name)))
            if _LIST.fullmatch(name) or (len(parts) > 1 and parts <= keys):
                raise OvduError(
                    f"In {origin}, the {role} {name[:80]!r} is a list or an object, where one name belongs. "
                    f"Give each picture one {role}, choose another column with --column {role}=NAME, or read "
                    f"none with --column {role}=none."
                )
    return catalogue


def find_file(path: Path) -> Path | Skipped:
    """The file that a row names, however the accents in its path are encoded on this disk."""
    if os.path.isfile(file := path) or os.path.isfile(file := _as_on_disk(path)):  # noqa: PTH113  never raises
        return file
    return Skipped(str(path), "listed, but missing")


def listed_picture(
    path: Path, name: str, domain: str, label: str | None, side: Side | None
) -> Picture | Skipped:
    file = find_file(path)
    return file if isinstance(file, Skipped) else Picture(portable_name(name), domain, label, side, file)


def _as_on_disk(path: Path) -> Path:
    if str(path).isascii():
        return path
    folder = _as_on_disk(path.parent)
    try:
        return folder / _names_in(folder, folder.stat().st_mtime_ns).get(portable_name(path.name), path.name)
    except (OSError, ValueError):
        return path


@lru_cache(maxsize=256)
def _names_in(folder: Path, _changed_at: int) -> dict[str, str]:
    return {portable_name(child.name): child.name for child in folder.iterdir()}


def catalogue_of_rows(entries: Iterable[Picture | Skipped], origin: str) -> Catalogue:
    """Keep one picture for each file. A file whose rows contradict each other is skipped."""
    pictures: dict[tuple[str, str], Picture] = {}
    skipped: dict[str, Skipped] = {}
    on_two_sides, contradicted = set[str](), set[tuple[str, str]]()
    for entry in entries:
        if isinstance(entry, Skipped):
            skipped[entry.path] = entry
        elif (earlier := pictures.setdefault(key := (entry.name, entry.location), entry)) is not entry:
            if len({(cell_key(each.domain), cell_key(each.label or "")) for each in (earlier, entry)}) > 1:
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
