"""`sweep`: from a plan to a folder of runs."""

import threading
import traceback
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ovdu.commands.execution import execute, save
from ovdu.commands.job import prepare_job
from ovdu.errors import OvduError
from ovdu.evaluation.metrics import Figures
from ovdu.files import write_atomically
from ovdu.models.devices import choose_device
from ovdu.progress import track, warn, working
from ovdu.runs.folder import claimed, writing_to
from ovdu.sharing import connected, is_lost, parse_shard
from ovdu.sweeps.checking import Bases, Planned, check
from ovdu.sweeps.estimate import Pace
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


@dataclass(frozen=True)
class Task:
    sweep: Path
    name: str
    values: dict[str, Any]
    identity: Identity


def run_here(tasks: Sequence[Task], bases: Bases) -> dict[str, str]:
    """The failures, by job. A job that another process holds is left until last, and then waited for."""
    failures: dict[str, str] = {}

    def attempt(task: Task, *, wait: bool) -> None:
        with working(f"Job {task.name}"):
            if failure := run_task(task, bases, wait=wait):
                failures[task.name] = failure
                warn(f"The job {task.name} failed: {failure}")

    held = []
    for task in track(tasks, "Jobs"):
        try:
            attempt(task, wait=False)
        except Timeout:
            held.append(task)
    for task in track(held, "Jobs that another process holds"):
        attempt(task, wait=True)
    return failures


def run_task(task: Task, bases: Bases, *, wait: bool) -> str | None:
    """Finish one job, or record why it failed and return the reason."""
    with FileLock(task.sweep / LOCKS / task.name, timeout=-1 if wait else 0):
        if is_finished(task.sweep, task.name):
            return None
        try:
            _run(task, bases)
        except (Exception, SystemExit) as error:  # a user's method may raise anything
            bases.drop()
            return record_failure(task, error)
        failure_file(task.sweep, task.name).unlink(missing_ok=True)
    return None


def record_failure(task: Task, error: BaseException) -> str:
    is_explained = isinstance(error, OvduError)
    reason = " ".join((str(error) if is_explained else f"{type(error).__name__}: {error}").split())
    path = failure_file(task.sweep, task.name)
    with writing_to(task.sweep):
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, f"{reason}\n\n{''.join(traceback.format_exception(error))}")
    return reason


def _run(task: Task, bases: Bases) -> None:
    folder = task.sweep / JOBS / task.name
    with claimed(folder):
        require_enrolled(task.sweep, task.name)
        job = prepare_job({**task.values, "device": bases.device})
        base = bases.load(job.settings)
        if base.fingerprint != task.identity[WEIGHTS]:  # a worker outlives a sweep, and a model may not
            bases.drop()
            base = bases.load(job.settings)
        if difference := describe_differences(task.identity, identify(job, base)):
            raise OvduError(
                f"The job is not the one that was checked: {difference}. Leave data, models and methods "
                "as they are during a sweep, and give every worker the same ones and the same ovdu."
            )
        result = execute(job, *bases.base_and_start(job.settings))
        # Hashed afresh, since a user's method may have written into the weights.
        if job.method.source_sha256 and replace(base, known_digests={}).fingerprint != task.identity[WEIGHTS]:
            raise OvduError(
                "The method changed the base model's weights in place. "
                "Clone a tensor before changing it, and return the clone in the Edit."
            )
        save(result, folder, with_checkpoint=False)


_one_job_at_a_time = threading.Lock()
"""A worker's threads would share one base model and one device."""
_bases_on = lru_cache(maxsize=1)(Bases)


def run_on_cluster(tasks: Sequence[Task], client: Any, device: str | None) -> dict[str, str]:
    """The failures, by job. Dask gives the job of a worker that died to another."""
    from distributed import as_completed

    if tasks and not client.nthreads():
        warn("The scheduler has no worker yet. The jobs wait for one: start it with `dask worker ADDRESS`.")
    futures = {
        client.submit(_work, task, device, pure=False, priority=-place): task
        for place, task in enumerate(tasks)
    }
    failures = {}
    for future in track(as_completed(futures, loop=client.loop), "Jobs", len(futures)):
        task = futures[future]
        try:
            failure = future.result()
        except Exception as error:  # the job kept killing its workers
            if is_lost(client, error):
                raise
            failure = None if is_finished(task.sweep, task.name) else record_failure(task, error)
        if failure:
            failures[task.name] = failure
            warn(f"The job {task.name} failed: {failure}")
    return failures


def _work(task: Task, device: str | None) -> str | None:
    if not (task.sweep / MANIFEST).is_file():
        raise OvduError(
            f"A worker cannot see {task.sweep}. Put --out on a file system that all of them share."
        )
    with _one_job_at_a_time:
        return run_task(task, _bases_on(device), wait=True)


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
