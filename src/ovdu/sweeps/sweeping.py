"""`sweep`: running a plan's jobs into one folder, in this process or on a Dask cluster.

Wherever a job runs, it holds a file lock, so any number of processes can share the folder.
"""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ovdu.commands import arguments
from ovdu.commands.arguments import absolute, takes
from ovdu.commands.execution import execute, save
from ovdu.commands.job import prepare_job
from ovdu.errors import OvduError
from ovdu.evaluation.metrics import Figures
from ovdu.files import write_atomically
from ovdu.models.devices import choose_device
from ovdu.progress import track, warn, working
from ovdu.runs.folder import claimed, writing_to
from ovdu.sharing import connected, is_lost, parse_shard, submit
from ovdu.sweeps.checking import Bases, Planned, check, estimate_seconds
from ovdu.sweeps.folder import (
    JOBS,
    LOCKS,
    MANIFEST,
    enrol,
    failure_file,
    is_finished,
    reconcile,
    require_enrolled,
)
from ovdu.sweeps.identity import WEIGHTS, Identity, describe_differences, identify
from ovdu.sweeps.plan import Plan

_worker_bases = lru_cache(maxsize=1)(Bases)


class SweepSummary(Figures):
    folder: Path
    jobs: int
    """The number of jobs in the plan, or in its shard."""
    already_finished: int
    trainings: int
    """How many trainings the unfinished jobs take. A job with `select` takes several."""
    disk_bytes: int
    """An estimate for the unfinished jobs."""
    seconds: float | None = None
    """A dry run's rough estimate for them, in one process on `timed_on` with an empty cache."""
    timed_on: str | None = None
    finished: int
    """Including those that were already finished."""
    failed: dict[str, str]
    """The reason for each failure, by the name of the job's folder."""


@dataclass(frozen=True)
class Task:
    """A job as plain values, which can be sent to a worker."""

    sweep: Path
    name: str
    values: dict[str, Any]
    identity: Identity


@takes(arguments.Sweep)
def sweep(asked: arguments.Sweep) -> SweepSummary:
    """Run those jobs of `plan`, a TOML file or its content, that the folder `out` does not hold yet.

    A job that fails is named in the summary, and stops no other. A `dry_run` writes nothing to `out`.
    """
    scheduler, dry_run, device = asked.scheduler, asked.dry_run, asked.device
    index, shards = parse_shard(asked.shard, scheduler)
    parsed, folder = Plan.of(asked.plan), absolute(asked.out)
    runs_here = not (scheduler or dry_run)
    if runs_here:
        choose_device(device)
    timed_on = _device_or_cpu(device) if dry_run else None
    bases, failed = Bases(device if runs_here else timed_on or "cpu"), {}

    with connected(scheduler) if scheduler else nullcontext() as client:
        planned = check(parsed, bases)
        entries = reconcile(folder, planned)[0] if dry_run else enrol(folder, parsed, planned)
        by_name = {entry.name: job for entry, job in zip(entries, planned, strict=True)}
        # In this order each model is loaded once, and one seed fills the tables before the next starts.
        names = sorted(by_name, key=lambda name: (by_name[name].identity[WEIGHTS], by_name[name].labels.seed))
        mine = names[index::shards]
        pending = {name: by_name[name] for name in mine if not is_finished(folder, name)}
        tasks = [Task(folder, name, job.request.flat(), job.identity) for name, job in pending.items()]
        if not dry_run:
            if not runs_here:
                bases.drop()
            for name, reason in run_here(tasks, bases) if runs_here else _run_on(client, tasks, device):
                if reason:
                    failed[name] = reason
                    warn(f"The job {name} failed: {reason}")
    return SweepSummary(
        folder=folder,
        jobs=len(mine),
        already_finished=len(mine) - len(pending),
        trainings=sum(job.work.trainings for job in pending.values()),
        disk_bytes=sum(job.work.disk_bytes for job in pending.values()),
        seconds=_seconds(list(pending.values()), bases) if dry_run else None,
        timed_on=timed_on,
        finished=len(mine) - len(pending if dry_run else failed),
        failed=failed,
    )


def _device_or_cpu(device: str | None) -> str:
    """A dry run may be on a login node, which lacks the device that the jobs will have."""
    try:
        return str(choose_device(device))
    except OvduError:
        return "cpu"


def _seconds(jobs: Sequence[Planned], bases: Bases) -> float:
    by_model = (list(same) for _, same in groupby(jobs, lambda job: job.identity[WEIGHTS]))
    return sum(
        estimate_seconds(bases.load(same[0].request.settings)[1], [job.work for job in same])
        for same in by_model
    )


def run_here(tasks: Sequence[Task], bases: Bases) -> Iterator[tuple[str, str | None]]:
    """Each job's name and failure. A job that another process holds is left until last, and waited for."""
    held = []
    for task in track(tasks, "Jobs"):
        try:
            yield task.name, _attempt(task, bases, wait=False)
        except Timeout:
            held.append(task)
    for task in track(held, "Jobs that another process holds"):
        yield task.name, _attempt(task, bases, wait=True)


def _run_on(client: Any, tasks: Sequence[Task], device: str | None) -> Iterator[tuple[str, str | None]]:
    """The same on a cluster. When a worker dies, Dask gives its job to another."""
    from distributed import as_completed

    futures = {submit(client, _on_worker, task, device, priority=-at): task for at, task in enumerate(tasks)}
    for future in track(as_completed(futures, loop=client.loop), "Jobs", len(futures)):
        task = futures[future]
        try:
            yield task.name, future.result()
        except Exception as error:  # the job kept killing its workers
            if is_lost(client, error):
                raise
            yield task.name, None if is_finished(task.sweep, task.name) else _record_failure(task, error)


def _on_worker(task: Task, device: str | None) -> str | None:
    if not (task.sweep / MANIFEST).is_file():
        raise OvduError(f"A worker cannot see {task.sweep}. Put --out on a file system that they all share.")
    return _attempt(task, _worker_bases(device), wait=True)


def _attempt(task: Task, bases: Bases, *, wait: bool) -> str | None:
    """Finish one job, or record why it failed and return the reason."""
    with working(f"Job {task.name}"), FileLock(task.sweep / LOCKS / task.name, timeout=-1 if wait else 0):
        if is_finished(task.sweep, task.name):
            return None
        try:
            _run(task, bases)
        except (Exception, SystemExit) as error:  # a user's method may raise anything
            bases.drop()
            return _record_failure(task, error)
        failure_file(task.sweep, task.name).unlink(missing_ok=True)
    return None


def _record_failure(task: Task, error: BaseException) -> str:
    is_explained = isinstance(error, OvduError)
    reason = " ".join((str(error) if is_explained else f"{type(error).__name__}: {error}").split())
    path = failure_file(task.sweep, task.name)
    with writing_to(task.sweep):
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, f"{reason}\n\n{''.join(traceback.format_exception(error))}")
    return reason


def _run(task: Task, bases: Bases) -> None:
    folder, weights = task.sweep / JOBS / task.name, task.identity[WEIGHTS]
    with claimed(folder):
        require_enrolled(task.sweep, task.name)
        job = prepare_job({**task.values, "device": bases.device})
        if bases.load(job.settings)[1].fingerprint != weights:
            bases.drop()  # a worker may still hold an earlier sweep's model of the same name
        base, start = bases.load(job.settings)
        if difference := describe_differences(task.identity, identify(job, start)):
            raise OvduError(
                f"The job is not the one that was checked: {difference}. Leave data, models and methods "
                "as they are during a sweep, and give every worker the same ones and the same ovdu."
            )
        result = execute(job, base, start)
        # Hash the weights again, since a user's method may have changed them in place.
        if job.method.source_sha256 and replace(start, known_digests={}).fingerprint != weights:
            raise OvduError(
                "The method changed the base model's weights in place. "
                "Clone a tensor before changing it, and return the clone in the Edit."
            )
        save(result, folder, with_checkpoint=False)
