"""Checking a whole plan before any job starts, and estimating its work.

Each job is resolved down to its pictures and weights. Its method states a cost in forward passes, which a
dry run multiplies by the measured time of one.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Self

import torch

from ovdu.commands.job import Job, draw_job, require_fit
from ovdu.commands.sort import is_takedown
from ovdu.data.catalogue import Catalogue, Sample
from ovdu.data.pictures import load
from ovdu.data.source import Source, read_catalogue
from ovdu.errors import OvduError
from ovdu.evaluation.embedding import batch_size, read_out
from ovdu.methods.registry import find_method
from ovdu.models.loading import locate
from ovdu.models.model import Model
from ovdu.models.tokens import Tokens
from ovdu.models.tower import PIXELS
from ovdu.progress import track, warn, working
from ovdu.report.means import BASE_MODEL, Labels
from ovdu.runs.run import base_and_start
from ovdu.settings import Request, RunSettings, run_settings_of, source_of
from ovdu.sweeps.identity import Identity, identify, label
from ovdu.sweeps.plan import Combination, Plan, Printed, expand

Reader = Callable[..., Catalogue]

_ANY = "*"
"""Stands for a forget domain, so that `<x>/<pictures>` folders are read as domains."""
_RECORD_BYTES_PER_PICTURE = 200
_PAGE_BYTES = 150_000
_interned = lru_cache(frozenset[str])
"""Most jobs of a plan have the same pictures, and then share one set of their hashes."""


class Bases:
    """The base model that consecutive jobs share. Only one is in memory at a time."""

    def __init__(self, device: str | None) -> None:
        self.device = device
        self._held: dict[tuple[str, str | None], tuple[Model, Model]] = {}

    def load(self, settings: RunSettings) -> tuple[Model, Model]:
        """The original base, and the model that the job starts from, which may hold earlier edits."""
        key = locate(settings.model), settings.revision
        if key not in self._held:
            self.drop()
            self._held[key] = base_and_start(*key, self.device)
        return self._held[key]

    def drop(self) -> None:
        self._held.clear()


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


@dataclass(frozen=True)
class Planned:
    labels: Labels
    identity: Identity
    request: Request
    """Its paths are absolute, so that a worker in any working directory can run it."""
    work: Work


def check(plan: Plan, bases: Bases) -> list[Planned]:
    """The plan's jobs, in the plan's order. Raises an error for the first that could not run."""
    read = _reader()
    points = expand(plan, lambda values: read(source_of(values), forget=[_ANY]).domains)
    _require_at_hand(points, read, bases)
    points = _without_foreign_settings([_with_method(point, read, bases) for point in points])
    requests = []
    for point in points:
        with _naming(point):
            requests.append(Request.parse(point.values | {"device": "cpu"}))

    planned: dict[int, Planned] = {}
    by_model = sorted(enumerate(requests), key=lambda pair: pair[1].settings.model)
    for place, request in track(by_model, "Checking jobs"):
        with _naming(points[place]):
            job = draw_job(request, read)
            _, start = bases.load(job.settings)
            require_fit(start, job)
            resolved = Request(job.source, job.settings, job.method, job.method_settings)
            labels = label(points[place], job)
            planned[place] = Planned(labels, identify(job, start), resolved, Work.of(job, start))
    jobs = _distinct(planned[place] for place in sorted(planned))
    _warn_of_stray_figures(plan, jobs)
    return jobs


def _reader() -> Reader:
    """Lists each source once for the whole plan, so that each picture is decoded once."""
    known: dict[tuple[str, bool], Catalogue] = {}

    def read(source: Source, *, forget: Sequence[str] = (), class_folders: bool = False) -> Catalogue:
        if (key := (source.model_dump_json(), class_folders)) not in known:
            known[key] = read_catalogue(source, forget=forget, class_folders=class_folders)
        return known[key]

    return read


def _with_method(point: Combination, read: Reader, bases: Bases) -> Combination:
    """Plans are for comparisons with the paper, so a job that names no method gets tms, if that can run."""
    if point.values.get("method"):
        return point
    source, settings = source_of(point.values), run_settings_of(point.values)
    _, start = bases.load(settings)
    can_train = start.readout.has_one_embedding and not start.gates
    has_labels = not is_takedown(source, settings) and read(source, forget=settings.forget).classes
    return replace(point, values=point.values | {"method": "tms" if can_train and has_labels else "gate"})


def _without_foreign_settings(points: list[Combination]) -> list[Combination]:
    """A setting that all variants share reaches only the methods that have it."""
    fields_of = cache(lambda method: find_method(method).settings.model_fields.keys())
    declared = {key for point in points for key in fields_of(point.values["method"])}

    def cleared(point: Combination) -> Combination:
        foreign = declared - fields_of(point.values["method"]) - point.own_keys
        return replace(
            point,
            values={key: value for key, value in point.values.items() if key not in foreign},
            axes={key: name for key, name in point.axes.items() if key not in foreign},
        )

    return list(map(cleared, points))


@contextmanager
def _naming(point: Combination) -> Iterator[None]:
    """Add to an error which of the plan's jobs caused it."""
    try:
        yield
    except OvduError as error:
        where = [point.variant, *(f"{key} = {point.values[key]}" for key in point.axes)]
        if not any(where):
            raise
        raise OvduError(f"In the job with {', '.join(filter(None, where))}: {error}") from error


def _require_at_hand(points: list[Combination], read: Reader, bases: Bases) -> None:
    """Name every data set and model that is missing, so that one round of downloads is enough."""
    sets: dict[str, Callable[[], object]] = {}
    models: dict[str, Callable[[], object]] = {}
    for point in points:
        with _naming(point):
            source, settings = source_of(point.values), run_settings_of(point.values)
        sets[source.model_dump_json()] = partial(read, source, forget=settings.forget)
        sets |= {name: partial(read, Source.of(name), class_folders=True) for name in settings.general}
        models[settings.model] = partial(bases.load, settings)
    problems = []
    for attempt in (*sets.values(), *models.values()):
        try:
            attempt()
        except OvduError as error:
            problems.append(str(error))
    if problems:
        raise OvduError("\n".join(problems))


def _distinct(jobs: Iterable[Planned]) -> list[Planned]:
    by_labels: dict[Labels, Planned] = {}
    for job in jobs:
        if by_labels.setdefault(job.labels, job).identity != job.identity:
            raise OvduError(
                f"Two different jobs would share a place in the tables: {job.labels.variant} on "
                f"{job.labels.data} with {job.labels.model}. Give them variants of their own, or name the "
                'values in the grid, as in: data = { First = "a/pictures", Second = "b/pictures" }'
            )
    return list(by_labels.values())


def _warn_of_stray_figures(plan: Plan, jobs: Sequence[Planned]) -> None:
    rows = {
        job.labels._replace(variant=name, seed=0) for job in jobs for name in (job.labels.variant, BASE_MODEL)
    }

    def has_a_row(printed: Printed) -> bool:
        forget_sets = {row.forget for row in rows if printed.matches(row)}
        return len(forget_sets) >= (1 if printed.forget else 2)

    if stray := [printed for printed in plan.printed if not has_a_row(printed)]:
        example = stray[0].model_dump_json(exclude_defaults=True)
        warn(
            f"{len(stray)} of the printed figures match no row, and will not be shown. The first: {example}. "
            "One without 'forget' is a mean over several forget sets."
        )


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
