"""Running a sweep's jobs on a Dask cluster, whose workers write into the same folder."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from ovdu.errors import OvduError
from ovdu.progress import track, warn
from ovdu.sharing import is_lost
from ovdu.sweeps.bases import Bases
from ovdu.sweeps.folder import MANIFEST, is_finished
from ovdu.sweeps.working import Task, record_failure, run_task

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
