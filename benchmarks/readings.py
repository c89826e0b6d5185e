"""The readings of the paper's recipe that its text allows, each as a change to the literal one.

    python -m benchmarks.readings data/pacs > results/readings.csv

Only the last block trains, at a higher rate, so that a training takes seconds. Each is judged on validation
pictures of the seen classes, among their names.
"""

import argparse
import csv
import random
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms import v2

import ovdu
from ovdu.commands.job import Job, draw_job
from ovdu.data.pictures import as_sample, load
from ovdu.evaluation.embedding import batched
from ovdu.examples import Examples
from ovdu.methods.training.descent import gradient
from ovdu.methods.training.fisher import EPSILON, describe_mask, diagonal_fisher, sensitivity_ratio
from ovdu.methods.training.selection import validate
from ovdu.methods.training.trainer import Trainer
from ovdu.models.model import Model
from ovdu.settings import Request

MODEL = "open_clip:ViT-B-16/openai+gelu"
DOMAINS = ("art_painting", "cartoon", "photo", "sketch")
Fisher = dict[str, Tensor]


def by_picture(trainer: Trainer, indices: list[int]) -> Fisher:
    return diagonal_fisher(trainer, indices, 1, unit_norm=trainer.settings.fisher_unit_norm)


def by_minibatch(trainer: Trainer, indices: list[int]) -> Fisher:
    """The square of a batch's mean gradient, as one backward pass gives it."""
    weights, squares = trainer.trainable_copies(), []
    for batch in batched(random.Random(0).sample(indices, len(indices)), trainer.settings.batch_size):
        outputs = trainer.forward(trainer.model.with_weights(weights), batch)
        found = gradient(F.cross_entropy(outputs.logits, outputs.labels), weights)
        squares.append({name: each.square() for name, each in found.items()})
    return {name: sum(each[name] for each in squares) / len(squares) for name in weights}


def two_loaders(epoch: Callable[..., int]) -> Callable[[Trainer], list[list[int]]]:
    """A batch from each side in a step. `epoch` chooses among the loaders' lengths."""

    def batches(trainer: Trainer) -> list[list[int]]:
        chance, settings, found = random.Random(0), trainer.settings, []
        for _ in range(settings.epochs):
            shuffled = (chance.sample(side, len(side)) for side in sides(trainer.train))
            loaders = [list(batched(side, settings.batch_size)) for side in shuffled]
            steps = range(epoch(map(len, loaders)))
            found += [[index for each in loaders for index in each[step % len(each)]] for step in steps]
        return found

    return batches


def with_all_names(job: Job) -> Examples:
    names = tuple(job.split.class_names[label] for label in job.split.classes)
    return replace(job.train, classes=job.split.classes, class_names=names)


def cropped(job: Job) -> Examples:
    """One fixed crop of each picture stands for a new one in each epoch."""
    torch.manual_seed(0)
    crop = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])
    made = ((each.picture, as_sample(crop(load(each)))) for each in job.train.samples)
    samples = (
        replace(new, picture=replace(new.picture, domain=old.domain, label=old.label)) for old, new in made
    )
    return replace(job.train, samples=tuple(samples))


@dataclass(frozen=True)
class Reading:
    settings: dict[str, Any] = field(default_factory=dict)
    examples: Callable[[Job], Examples] = lambda job: job.train
    fisher: Callable[[Trainer, list[int]], Fisher] = by_picture
    epsilon: float = EPSILON
    batches: Callable[[Trainer], list[list[int]]] = lambda trainer: trainer.batches


READINGS = {
    "literal": Reading(),
    **{f"tau {tau}": Reading({"tau": tau}) for tau in (0, -0.5, -0.9)},
    "tau as a density": Reading({"density": 0.3}),
    "Fisher by minibatch": Reading(fisher=by_minibatch),
    "epsilon 1e-8": Reading(epsilon=1e-8),
    "two loaders, the longer an epoch": Reading(batches=two_loaders(max)),
    "two loaders, the shorter an epoch": Reading(batches=two_loaders(min)),
    "lambda_ce 0.5": Reading({"forget_weight": 0.5}),
    "all class names": Reading(examples=with_all_names),
    "beta 10": Reading({"beta": 10}),
    "lambda_pref 0.5": Reading({"lambda_pref": 0.5}),
    "lambda_pref 5, m_confuse 0.75": Reading({"lambda_pref": 5, "m_confuse": 0.75}),
    "crops": Reading(examples=cropped),
    "the density, and all class names": Reading({"density": 0.3}, with_all_names),
    "the density, and crops": Reading({"density": 0.3}, cropped),
    "departure: unit-norm Fisher": Reading({"fisher_unit_norm": True}),
}


def sides(train: Examples) -> Sequence[list[int]]:
    return [side.nonzero()[:, 0].tolist() for side in (train.is_forget, ~train.is_forget)]


def tried(model: Model, job: Job, reading: Reading) -> dict[str, float]:
    settings = job.method_settings.replace(**reading.settings).for_model(model)
    trainer = Trainer(model, reading.examples(job), settings)
    trainer.inputs.prepare(range(len(trainer.train)))
    forget, retain = (reading.fisher(trainer, side) for side in sides(trainer.train))
    mask = settings.mask(sensitivity_ratio(forget, retain, reading.epsilon), settings.tau)
    trainer.batches = reading.batches(trainer)
    scores = validate(model, trainer.minimise(settings.loss, mask), job.validation)
    figures = scores.model_dump(include={"forget_accuracy", "retain_accuracy", "hm"})
    return figures | {"mask_density": describe_mask(model, mask)["mask_density"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--learning-rate", type=float, default=3e-5)
    parser.add_argument("--readings", nargs="+", choices=READINGS, default=READINGS)
    asked = parser.parse_args()
    model, table = ovdu.load_model(MODEL), csv.writer(sys.stdout, lineterminator="\n")
    values = {"data": asked.data, "method": "tms", "preset": "paper", "tau": 0.3, "test_per_cell": 10}
    values |= {"validation_per_cell": 5, "layers": 1, "augment": False, "learning_rate": asked.learning_rate}
    jobs = {name: draw_job(Request.parse(values | {"forget": name}), load=lambda: model) for name in DOMAINS}
    table.writerow(["reading", "forget", "forget_accuracy", "retain_accuracy", "hm", "mask_density"])
    for name in asked.readings:
        for domain, job in jobs.items():
            figures = tried(model, job, READINGS[name]).values()
            table.writerow([name, domain, *(round(each, 1) for each in figures)])


if __name__ == "__main__":
    main()
