"""`manifest.csv` of a sorted heap: written by `sort`, corrected by people, and read by `unlearn`."""

import csv
import io
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ovdu.config import DEFAULT_UNLIKE
from ovdu.data.catalogue import Sample
from ovdu.data.readers.manifest import COLUMNS, SortedManifest
from ovdu.domain.sorting import SIDES, PseudoLabel, SortedPictures, label_for_score
from ovdu.domain.vocabulary import Words
from ovdu.errors import OvduError
from ovdu.files import as_cell
from ovdu.names import name_key


def manifest_row(heap: SortedPictures, sample: Sample) -> tuple[str | float, ...]:
    """Paths are absolute: a browser saves to its own folder, and no spreadsheet takes one for a formula."""
    place, words = heap.labels[sample], (heap.words.describe, heap.words.unlike) if heap.words else ((), ())
    path = Path(sample.picture.location).as_posix()
    texts = *map(",".join, words), place.style
    return path, place.label, place.score, place.sorted_by, *map(as_cell, texts)


def manifest_text(heap: SortedPictures) -> str:
    file = io.StringIO()
    csv.writer(file).writerows([COLUMNS, *(manifest_row(heap, each) for each in heap.most_doubtful_first())])
    return file.getvalue()


def read_words(manifest: SortedManifest) -> Words | None:
    """Those of all its rows, since manifests may have been joined."""

    def phrases(column: str) -> tuple[str, ...]:
        cells = dict.fromkeys(row.get(column, "").strip().removeprefix("'") for row in manifest.rows.values())
        found: dict[str, str] = {}
        for phrase in filter(str.strip, ",".join(cells).split(",")):
            found.setdefault(name_key(phrase), " ".join(phrase.split()))
        return tuple(found.values())

    if not (describe := phrases("describe")):
        return None
    return Words.parse({"describe": describe, "unlike": phrases("unlike") or DEFAULT_UNLIKE})


def read_pseudo_labels(manifest: SortedManifest, lines: Mapping[Sample, int]) -> dict[Sample, PseudoLabel]:
    """A correction holds for every copy of its picture, since no model can tell them apart."""
    places = {
        sample: _place(sample.domain, manifest.rows[line], f"{manifest.path}, line {line}")
        for sample, line in lines.items()
    }
    corrected: dict[str, Sample] = {}
    for sample, place in places.items():
        if place.sorted_by == "user" and SIDES[place.label]:
            first = corrected.setdefault(sample.sha256, sample)
            if first.domain != place.label:
                raise OvduError(
                    f"{manifest.path}, lines {lines[first]} and {lines[sample]}, move copies of one picture "
                    f"to {first.domain} and to {place.label}. Give both the same pile."
                )
    for sample, place in places.items():
        if moved := corrected.get(sample.sha256):
            places[sample] = replace(place, label=moved.domain, sorted_by="user")
    return places


def _place(pile: str, row: Mapping[str, str], where: str) -> PseudoLabel:
    """A pile that the score would not give was chosen by a person, in the page or in a spreadsheet."""
    sorted_by, written = name_key(row.get("sorted_by", "")), row.get("score", "").strip()
    try:
        score = float(written.replace(",", ".").replace("−", "-").removeprefix("'") or SIDES[pile])
    except ValueError:
        score = math.nan
    if not math.isfinite(score):
        raise OvduError(f"{where}: the score '{written}' is not a number. Correct it, or leave it empty.")
    style = " ".join(row.get("style", "").strip().removeprefix("'").split())
    if sorted_by == "user":
        return PseudoLabel(pile, score, "user", style)
    if sorted_by == "label" or not written:
        return PseudoLabel(pile, score, "label", style)
    return PseudoLabel(pile, score, "words" if pile == label_for_score(score) else "user", style)
