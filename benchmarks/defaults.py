"""Candidates for the default settings of `tms`, judged without a test picture or an unseen class.

    python -m benchmarks.defaults data/pacs --model MODEL > results/defaults.csv

Each trains on two or three of seed 0's four seen classes, so that the others stand for unseen ones.
"""

import argparse
import csv
import sys
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

import ovdu
from ovdu.commands.job import draw_job
from ovdu.evaluation.metrics import Scores
from ovdu.examples import Examples
from ovdu.methods.training.selection import validate
from ovdu.methods.training.settings import PRESETS
from ovdu.methods.training.tms import TmsSettings, tms
from ovdu.models.edit import Edit
from ovdu.models.model import Model
from ovdu.settings import Request

DOMAINS = ("art_painting", "cartoon", "photo", "sketch")
CLIP, SIGLIP = PRESETS["auto"]["clip"], PRESETS["auto"]["siglip"]
CANDIDATES = {
    "SigLIP's": SIGLIP,
    "CLIP's last step": CLIP | {"averaged_share": 0, "edit_scale": 1},
    **{f"CLIP's at scale {scale}": CLIP | {"edit_scale": scale} for scale in (1, 0.9, 0.7)},
    "CLIP's": CLIP,
    "CLIP's at scale 0.9, twice the anchor": CLIP | {"edit_scale": 0.9, "anchor": 400},
    "CLIP's at scale 0.9, twice the anchor and steps": CLIP | {"edit_scale": 0.9, "anchor": 400, "steps": 96},
}


def trials(model: Model, data: str) -> Iterator[tuple[Examples, Examples]]:
    """Pictures to train on, and all others of the seen classes that are outside the test."""
    for domain in DOMAINS:
        values = {"data": data, "forget": domain, "method": "tms", "validation_per_cell": 12}
        job = draw_job(Request.parse(values), load=lambda: model)
        for classes in (job.train.classes[:2], job.train.classes[1:]):
            spare = tuple(sample for sample in job.train.samples if sample.label not in classes)
            yield (
                job.train.of_classes(classes),
                replace(job.validation, samples=job.validation.samples + spare),
            )


def figures(pairs: list[tuple[Scores, Scores]]) -> list[float]:
    """Means over the trainings, each given as its scores before and after."""
    rows = [
        (new.forget_accuracy, new.retain_accuracy - old.retain_accuracy, new.hm, new.commonest_answer)
        for old, new in pairs
    ]
    return [round(fmean(column), 1) for column in zip(*rows, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", required=True)
    asked = parser.parse_args()
    model, table = ovdu.load_model(asked.model), csv.writer(sys.stdout, lineterminator="\n")
    drawn = [(train, judged, validate(model, Edit(), judged)) for train, judged in trials(model, asked.data)]
    table.writerow(["model", "settings", "forget_accuracy", "retain_change", "hm", "commonest_answer"])
    for name, values in CANDIDATES.items():
        settings = TmsSettings(**values)
        pairs = [
            (before, validate(model, tms(model, train, judged, settings), judged))
            for train, judged, before in drawn
        ]
        table.writerow([asked.model, name, *figures(pairs)])


if __name__ == "__main__":
    main()
