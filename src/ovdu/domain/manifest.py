"""The pseudo-labels in `manifest.csv`, which `sort` writes, a reviewer corrects and `unlearn` reads."""

import csv
import io
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ovdu.config import DEFAULT_UNLIKE
from ovdu.data.catalogue import Sample
from ovdu.data.readers.manifest import COLUMNS, SortedManifest
from ovdu.domain.sorting import SIGNS, PseudoLabel, SortedPictures, label_for_score
from ovdu.domain.vocabulary import Words
from ovdu.errors import OvduError
from ovdu.files import as_cell
from ovdu.names import name_key


def manifest_row(pictures: SortedPictures, sample: Sample) -> tuple[str | float, ...]:
    """Paths are absolute, since the browser saves the corrected manifest to a folder of its own."""
    pseudo, words = pictures.labels[sample], pictures.words
    phrases = (words.describe, words.unlike) if words else ((), ())
    path = Path(sample.picture.location).as_posix()
    texts = *map(",".join, phrases), pseudo.style
    return path, pseudo.label, pseudo.score, pseudo.sorted_by, *map(as_cell, texts)


def manifest_text(pictures: SortedPictures) -> str:
    file = io.StringIO()
    rows = (manifest_row(pictures, each) for each in pictures.most_doubtful_first())
    csv.writer(file).writerows([COLUMNS, *rows])
    return file.getvalue()


def read_words(manifest: SortedManifest) -> Words | None:
    """The description's phrases from all rows, since several manifests may have been joined."""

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
    """A correction applies to every exact copy of its picture, since no model can tell those apart."""
    labels = {
        sample: _pseudo_label(sample.domain, manifest.rows[line], f"{manifest.path}, line {line}")
        for sample, line in lines.items()
    }
    corrected: dict[str, Sample] = {}
    for sample, pseudo in labels.items():
        if pseudo.sorted_by == "user" and SIGNS[pseudo.label]:
            first = corrected.setdefault(sample.sha256, sample)
            if first.domain != pseudo.label:
                raise OvduError(
                    f"{manifest.path}, lines {lines[first]} and {lines[sample]}, move copies of one picture "
                    f"to {first.domain} and to {pseudo.label}. Give both the same label."
                )
    for sample, pseudo in labels.items():
        if moved := corrected.get(sample.sha256):
            labels[sample] = replace(pseudo, label=moved.domain, sorted_by="user")
    return labels


def _pseudo_label(label: str, row: Mapping[str, str], where: str) -> PseudoLabel:
    """A pseudo-label that its score would not give was changed by a reviewer, perhaps in a spreadsheet."""
    sorted_by, written = name_key(row.get("sorted_by", "")), row.get("score", "").strip()
    try:
        score = float(written.replace(",", ".").replace("−", "-").removeprefix("'") or SIGNS[label])
    except ValueError:
        score = math.nan
    if not math.isfinite(score):
        raise OvduError(f"{where}: the score '{written}' is not a number. Correct it, or leave it empty.")
    style = " ".join(row.get("style", "").strip().removeprefix("'").split())
    if sorted_by == "user":
        return PseudoLabel(label, score, "user", style)
    if sorted_by == "label" or not written:
        return PseudoLabel(label, score, "label", style)
    return PseudoLabel(label, score, "words" if label == label_for_score(score) else "user", style)
