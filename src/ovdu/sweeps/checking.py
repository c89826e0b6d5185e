"""Checking a plan whole, and resolving each of its jobs down to the pictures and the weights."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from ovdu.commands.heap import is_takedown
from ovdu.commands.job import Job, prepare_job, require_fit
from ovdu.data.catalogue import Catalogue
from ovdu.data.source import Source, read_catalogue
from ovdu.errors import OvduError
from ovdu.methods.registry import find_method
from ovdu.models.model import Model
from ovdu.names import short_name
from ovdu.progress import track, warn
from ovdu.report.results import BASE_MODEL, Labels
from ovdu.runs.settings import RunSettings, preset_of, run_settings_of, source_of, source_values
from ovdu.sweeps.bases import Bases
from ovdu.sweeps.estimate import Work, disk_bytes, work_of
from ovdu.sweeps.identity import Identity, identify, label
from ovdu.sweeps.plan import Combination, Plan, Printed, expand

_ANY = "*"
"""Stands for a forget domain, so that `<x>/<pictures>` folders are read as domains."""

Defaults = dict[str, dict[str, Any]]
"""By method: values that stand in for its defaults."""


@dataclass(frozen=True)
class Planned:
    labels: Labels
    identity: Identity
    values: dict[str, Any]
    """What `prepare_job` takes, with absolute paths, for a process in any working directory."""
    trainings: int
    disk_bytes: int
    work: Work


class _Catalogues:
    """Each source is listed once for the whole plan, and so each picture is decoded once."""

    def __init__(self) -> None:
        self._read: dict[tuple[str, bool], Catalogue] = {}

    def __call__(
        self, source: Source, *, forget: Sequence[str] = (), class_folders: bool = False
    ) -> Catalogue:
        key = source.model_dump_json(), class_folders
        if key not in self._read:
            self._read[key] = read_catalogue(source, forget=forget, class_folders=class_folders)
        return self._read[key]


def check(plan: Plan, bases: Bases, defaults: Defaults) -> list[Planned]:
    """The plan's jobs, in its own order. Raises for the first that could not run."""
    read = _Catalogues()
    points = _without_foreign_settings(
        expand(plan, lambda values: read(source_of(values), forget=[_ANY]).domains)
    )
    settings = []
    for point in points:
        with _naming(point):
            settings.append(run_settings_of(point.values))
    _require_at_hand(points, settings, read, bases)

    planned: dict[int, Planned] = {}
    by_model = sorted(enumerate(points), key=lambda pair: settings[pair[0]].model)
    for place, point in track(by_model, "Checking jobs"):
        with _naming(point):
            named = _with_method(point, read, bases)
            job = prepare_job({**named.values, "device": "cpu"}, read=read)
            kept = defaults.get(short_name(job.method.name), {})
            kept = {key: kept[key] for key in kept.keys() - preset_of(job.method, job.settings.preset).keys()}
            resolved = replace(point, values=kept | named.values)
            if kept:  # the method is known only now, since the data can decide it
                job = prepare_job({**resolved.values, "device": "cpu"}, read=read)
            planned[place] = _resolve(resolved, job, bases.load(job.settings))
    jobs = _distinct(planned[place] for place in sorted(planned))
    _warn_of_stray_figures(plan, jobs)
    return jobs


def _with_method(point: Combination, read: _Catalogues, bases: Bases) -> Combination:
    """Plans are for comparisons with the paper, so a job that names no method gets tms, if that can run."""
    source, settings = source_of(point.values), run_settings_of(point.values)
    if settings.method or is_takedown(source, settings) or point.values.keys() & {"say", "site"}:
        return point
    base = bases.load(settings)
    can_train = read(source, forget=settings.forget).classes and not (base.talks or base.ledger.records)
    return replace(point, values=point.values | {"method": "tms" if can_train else "gate"})


def _without_foreign_settings(points: list[Combination]) -> list[Combination]:
    """A setting that all variants share reaches only the methods that have it."""
    fields_of = cache(lambda method: find_method(method).settings.model_fields.keys())
    methods = [run_settings_of({"method": point.values.get("method")}).method for point in points]
    declared = {key for method in methods if method for key in fields_of(method)}

    def cleared(point: Combination, method: str) -> Combination:
        foreign = declared - fields_of(method) - point.own_keys
        return replace(
            point,
            values={key: value for key, value in point.values.items() if key not in foreign},
            axes={key: name for key, name in point.axes.items() if key not in foreign},
        )

    return [
        cleared(point, method) if method else point for point, method in zip(points, methods, strict=True)
    ]


@contextmanager
def _naming(point: Combination) -> Iterator[None]:
    try:
        yield
    except OvduError as error:
        where = [point.variant, *(f"{key} = {point.values[key]}" for key in point.axes)]
        if not any(where):
            raise
        raise OvduError(f"In the job with {', '.join(filter(None, where))}: {error}") from error


def _require_at_hand(
    points: list[Combination], settings: list[RunSettings], read: _Catalogues, bases: Bases
) -> None:
    """Name every data set and model that is missing, so that one round of downloads is enough."""
    attempts: dict[str, Callable[[], object]] = {}
    for point, each in zip(points, settings, strict=True):
        source = source_of(point.values)
        attempts[source.model_dump_json()] = partial(read, source, forget=each.forget)
        attempts |= {name: partial(read, Source.of(name), class_folders=True) for name in each.general}
    attempts |= {each.model: partial(bases.load, each) for each in settings}
    problems = []
    for attempt in attempts.values():
        try:
            attempt()
        except OvduError as error:
            problems.append(str(error))
    if problems:
        raise OvduError("\n".join(problems))


def _resolve(point: Combination, job: Job, base: Model) -> Planned:
    require_fit(base, job.settings, job.method_settings, job.validation)
    values = point.values | source_values(job.source) | job.settings.model_dump()
    selected = job.search.trainings(len(job.split.forget)) if job.settings.select else 1
    identity = identify(job, base)
    return Planned(
        label(point, job), identity, values, selected, disk_bytes(job, base), work_of(job, base, selected)
    )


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
