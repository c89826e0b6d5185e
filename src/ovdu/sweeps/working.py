"""Running a sweep's jobs in this process."""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ovdu.commands.execution import execute, save
from ovdu.commands.job import prepare_job
from ovdu.errors import OvduError
from ovdu.files import write_atomically
from ovdu.progress import track, warn, working
from ovdu.runs.folder import claimed, writing_to
from ovdu.sweeps.bases import Bases
from ovdu.sweeps.folder import JOBS, LOCKS, failure_file, is_finished, require_enrolled
from ovdu.sweeps.identity import WEIGHTS, Identity, describe_differences, identify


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
