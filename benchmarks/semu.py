"""Where SEMU fails: one class or one domain to forget, by rate, rank and layers, as a CSV table.

Run `python -m benchmarks.semu DATA DOMAIN > table.csv`. The class is the control, which SEMU was made for.
"""

import csv
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ovdu
from ovdu.commands.job import Job, prepare_job
from ovdu.data.catalogue import Sample
from ovdu.evaluation.comparison import Comparison
from ovdu.methods import Examples, Model
from ovdu.methods.training.selection import validate
from ovdu.methods.training.semu import SemuSettings, semu

AS_PUBLISHED = [{"anchor": 0, "learning_rate": rate} for rate in (1e-4, 1e-3, 1e-2)]
DEEPER = [{"anchor": 0, "learning_rate": 1e-3, "layers": 3, "batch_size": 8, "steps": 24}]
WIDER = [{"anchor": 0, "learning_rate": 1e-3, "rank": 128}]
RETAINING = [
    {"train_on_retain": True, "learning_rate": 1e-2, "steps": 144, "rank": rank}
    for rank in (None, 32, 128, 256)
]
TRIALS = {"class": AS_PUBLISHED + DEEPER, "domain": AS_PUBLISHED + DEEPER + WIDER + RETAINING}
SHOWN = {"layers", "learning_rate", "steps", "rank", "anchor", "train_on_retain"}


def forgetting_class(job: Job, label: str) -> Job:
    """The same pictures, with that class as the one domain to forget."""

    def moved(samples: Sequence[Sample]) -> tuple[Sample, ...]:
        return tuple(replace(each, picture=replace(each.picture, domain=str(each.label))) for each in samples)

    def examples(old: Examples) -> Examples:
        return replace(old, samples=moved(old.samples), forget=(label,))

    split = replace(job.split, test=moved(job.split.test), forget=(label,))
    return replace(job, split=split, train=examples(job.train), validation=examples(job.validation))


def row(model: Model, job: Job, settings: SemuSettings) -> dict[str, Any]:
    edit = semu(model, job.train, job.validation, settings)
    tested = Comparison.of(model, edit.apply(model), job.split, job.settings.templates)
    scores, kept = tested.after.scores, (tested.before.embeddings * tested.after.embeddings).sum(1)
    figures = {
        "largest_rank": max(edit.diagnostics["ranks"].values()),
        "validation_hm": validate(model, edit, job.validation).hm,
        "forget_accuracy": scores.forget_accuracy,
        "retain_accuracy": scores.retain_accuracy,
        "hm": scores.hm,
        "forget_cosine": float(kept[tested.is_forget].median()),
        "retain_cosine": float(kept[~tested.is_forget].median()),
    }
    named = {"forget": job.split.forget[0], **settings.model_dump(include=SHOWN)}
    return named | {key: round(value, 3) for key, value in figures.items()}


def main() -> None:
    job = prepare_job({"data": sys.argv[1], "forget": sys.argv[2], "method": "semu", "test_per_cell": 10})
    jobs = {"class": forgetting_class(job, job.train.classes[0]), "domain": job}
    model, writer = ovdu.load_model(job.settings.model), csv.writer(sys.stdout, lineterminator="\n")
    trials = [(jobs[kind], SemuSettings(**each)) for kind, changes in TRIALS.items() for each in changes]
    for number, trial in enumerate(trials):
        found = row(model, *trial)
        writer.writerows([found.values()] if number else [found.keys(), found.values()])
        sys.stdout.flush()


if __name__ == "__main__":
    main()
