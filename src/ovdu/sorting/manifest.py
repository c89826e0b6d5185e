"""`manifest.csv` of a sorted heap: written by `sort`, corrected by people, and read by `unlearn`."""

import csv
import io
import math
from collections.abc import Iterable
from pathlib import Path

from ovdu.config import DEFAULT_UNLIKE
from ovdu.data.catalogue import Sample
from ovdu.data.readers.columns import SORT_COLUMNS
from ovdu.data.readers.manifest import delimited_rows, find_header, listed_name
from ovdu.data.readers.rows import MAX_LISTING_BYTES
from ovdu.errors import OvduError, unknown
from ovdu.files import as_cell, read_text
from ovdu.names import loose_key, name_key
from ovdu.sorting.piles import PILES, UNSURE, Heap, Place, pile_of
from ovdu.sorting.words import Words

COLUMNS = ("path", "domain", *SORT_COLUMNS)
_NEEDED = {"path", "domain", "score"}
_Rows = dict[int, dict[str, str]]


def manifest_row(heap: Heap, sample: Sample) -> tuple[str | float, ...]:
    """Paths are absolute: a browser saves to its own folder, and no spreadsheet takes one for a formula."""
    place, words = heap.places[sample], (heap.words.describe, heap.words.unlike) if heap.words else ((), ())
    path = Path(sample.picture.location).as_posix()
    return path, place.pile, place.score, place.sorted_by, *(as_cell(",".join(each)) for each in words)


def manifest_text(heap: Heap) -> str:
    file = io.StringIO()
    csv.writer(file).writerows([COLUMNS, *(manifest_row(heap, each) for each in heap.most_doubtful_first())])
    return file.getvalue()


def sorted_rows(location: str | None) -> _Rows | None:
    """By line. None unless it is a table with the columns of `sort` that names one of its piles."""
    path = Path(location or "")
    if path.suffix.lower() not in (".csv", ".tsv") or not path.is_file():
        return None
    text, keys = read_text(path, max_bytes=MAX_LISTING_BYTES), {loose_key(name): name for name in COLUMNS}
    header = find_header(text, lambda names: len(keys.keys() & set(map(loose_key, names))))
    columns = {keys[loose_key(name)]: name for name in header.names if loose_key(name) in keys}
    if not columns.keys() >= _NEEDED:
        return None
    rows = {line: row for line, row in delimited_rows(text, path, header, columns) if row["path"]}
    return rows if any(name_key(row["domain"]) in PILES for row in rows.values()) else None


def read_heap(rows: _Rows, samples: Iterable[Sample], origin: str) -> Heap:
    places = {listed_name(row["path"]): _place(row, f"{origin}, line {line}") for line, row in rows.items()}
    describe, unlike = (
        next((row[key].removeprefix("'") for row in rows.values() if row.get(key)), "")
        for key in ("describe", "unlike")
    )
    words = Words.parse({"describe": describe, "unlike": unlike or DEFAULT_UNLIKE}) if describe else None
    return Heap({sample: places[sample.name] for sample in samples}, words)


def _place(row: dict[str, str], where: str) -> Place:
    """A pile that the score would not give was chosen by a person, in the page or in a spreadsheet."""
    if (pile := name_key(row["domain"]) or UNSURE) not in PILES:
        raise OvduError(f"{where}: {unknown('pile', row['domain'], PILES)}")
    try:
        score = float(row["score"].replace(",", ".").replace("−", "-") or 0)
    except ValueError:
        score = math.nan
    if not math.isfinite(score):
        raise OvduError(
            f"{where}: the score '{row['score']}' is not a number. Correct it, or leave it empty."
        )
    sorted_by = name_key(row.get("sorted_by", ""))
    if sorted_by == "label":
        return Place(pile, score, "label")
    return Place(pile, score, "user" if sorted_by == "user" or pile != pile_of(score) else "words")
