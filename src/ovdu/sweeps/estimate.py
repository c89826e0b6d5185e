"""A dry run's estimate. Each method states its cost in forward passes, and one forward pass is timed."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import torch

from ovdu.commands.job import Job
from ovdu.data.catalogue import Sample
from ovdu.data.pictures import load
from ovdu.evaluation.embedding import batch_size, read_out
from ovdu.models.model import Model
from ovdu.models.tokens import Tokens
from ovdu.models.tower import PIXELS
from ovdu.progress import working

_RECORD_BYTES_PER_PICTURE = 200
_PAGE_BYTES = 150_000
_interned = lru_cache(frozenset[str])
"""Most jobs of a plan have the same pictures, and then share one set of their hashes."""


@dataclass(frozen=True)
class Work:
    trainings: int
    disk_bytes: int
    pictures: frozenset[str]
    """Their hashes. Each goes through the base model once, and is then cached for all jobs."""
    passes: float
    """The rest of the job, in forward passes of one picture."""
    example: Sample

    @classmethod
    def of(cls, job: Job, model: Model) -> Self:
        cost = job.method_settings.cost(model, job.train)
        trainings = job.search.trainings(len(job.split.forget)) if job.settings.select else 1
        tested = [*job.split.test, *(sample for each in job.general for sample in each.samples)]
        validated = job.validation.samples if job.settings.select else ()
        passes = trainings * cost.training + (trainings * len(validated) + len(tested)) * cost.scoring
        pictures = _interned(tuple(sample.sha256 for sample in (*job.train.samples, *validated, *tested)))
        disk_bytes = cost.edit_bytes + len(job.split.pictures) * _RECORD_BYTES_PER_PICTURE + _PAGE_BYTES
        return cls(trainings, disk_bytes, pictures, passes, tested[0])


def estimate_seconds(model: Model, jobs: Sequence[Work]) -> float:
    """The time for jobs on one model, from an empty cache."""
    pictures = frozenset[str]().union(*{job.pictures for job in jobs})
    return (len(pictures) + sum(job.passes for job in jobs)) * forward_seconds(model, jobs[0].example)


@torch.no_grad()
def forward_seconds(model: Model, example: Sample) -> float:
    """The time to decode and embed one picture."""
    count = min(8, batch_size(model))
    with working("Timing the model"):
        for _ in range(2):  # the first pass also allocates memory
            started = time.perf_counter()
            pixels = Tokens.join([model.library.preprocess(load(example)) for _ in range(count)])
            read_out(model, pixels.to(model.device), PIXELS)
    return (time.perf_counter() - started) / count
