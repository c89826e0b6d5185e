"""`sweep`: from a plan to a folder of runs."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path
from typing import Any

from ovdu.errors import OvduError
from ovdu.evaluation.metrics import Figures
from ovdu.models.devices import choose_device
from ovdu.progress import working
from ovdu.sharing import connected, parse_shard
from ovdu.sweeps.bases import Bases
from ovdu.sweeps.checking import Planned, check
from ovdu.sweeps.cluster import run_on_cluster
from ovdu.sweeps.estimate import Pace
from ovdu.sweeps.folder import enrol, is_finished, reconcile
from ovdu.sweeps.identity import WEIGHTS
from ovdu.sweeps.plan import Plan
from ovdu.sweeps.working import Task, run_here


class SweepSummary(Figures):
    folder: Path
    jobs: int
    """Of the plan, or of its shard."""
    already_finished: int
    trainings: int
    """That the other jobs take. A job with `select` takes several."""
    disk_bytes: int
    """An estimate, for those other jobs."""
    seconds: float | None = None
    """A dry run's estimate for them, in one process on `timed_on` with an empty cache."""
    timed_on: str | None = None
    finished: int
    """Those that were finished already included."""
    failed: dict[str, str]
    """The reason, by the name of the job's folder."""


def sweep(
    plan: str | Path | Mapping[str, Any],
    *,
    out: str | Path,
    scheduler: str | None = None,
    shard: str | None = None,
    dry_run: bool = False,
    device: str | None = None,
) -> SweepSummary:
    """Run those jobs of `plan`, a TOML file or its content, that the folder `out` does not hold yet.

    A job that fails is named in the summary, and stops no other. `scheduler` is the address of a Dask
    cluster, and `shard` is `I/N`. A `dry_run` checks, counts and estimates, and writes nothing to `out`.
    """
    index, shards = parse_shard(shard, scheduler)
    parsed, folder = Plan.of(plan), Path(out).expanduser().absolute()
    runs_here = not (scheduler or dry_run)
    if runs_here:
        choose_device(device)
    timed_on = _at_hand(device) if dry_run else None
    bases = Bases(device if runs_here else timed_on or "cpu")

    with connected(scheduler) if scheduler else nullcontext() as client:
        planned = check(parsed, bases)
        entries = reconcile(folder, planned)[0] if dry_run else enrol(folder, parsed, planned)
        by_name = {entry.name: job for entry, job in zip(entries, planned, strict=True)}
        jobs = sorted(by_name.items(), key=lambda item: _turn(item[1]))[index::shards]
        pending = {name: job for name, job in jobs if not is_finished(folder, name)}
        tasks = [Task(folder, name, job.request.flat(), job.identity) for name, job in pending.items()]
        seconds = _estimate(pending.values(), bases) if dry_run else None
        if runs_here:
            failed = run_here(tasks, bases)
        else:
            bases.drop()
            failed = {} if dry_run else run_on_cluster(tasks, client, device)
    return SweepSummary(
        folder=folder,
        jobs=len(jobs),
        already_finished=len(jobs) - len(pending),
        trainings=sum(job.work.trainings for job in pending.values()),
        disk_bytes=sum(job.work.disk_bytes for job in pending.values()),
        seconds=seconds,
        timed_on=timed_on,
        finished=len(jobs) - len(pending if dry_run else failed),
        failed=failed,
    )


def _at_hand(device: str | None) -> str:
    """A dry run may be on a login node, which lacks the device that the jobs will have."""
    try:
        return str(choose_device(device))
    except OvduError:
        return "cpu"


def _estimate(jobs: Iterable[Planned], bases: Bases) -> float:
    seconds = 0.0
    for _, group in groupby(jobs, lambda job: job.identity[WEIGHTS]):
        same = list(group)
        settings = same[0].request.settings
        with working("Timing the model"):
            pace = Pace.of(bases.load(settings), same[0].work.example)
        seconds += pace.seconds(job.work for job in same)
    return seconds


def _turn(job: Planned) -> tuple[str, int]:
    """Each model is loaded once, and the first seed fills the whole table before the second starts."""
    return job.identity[WEIGHTS], job.labels.seed
