"""Real processes, killed in mid-job. The method `shrink` stops in the job whose seed has a closed gate."""

import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import ovdu
from ovdu.sweeps.folder import read_manifest
from ovdu.sweeps.reporting import merge


@pytest.fixture
def plan(plan_of, own, tmp_path):
    settings = {"method": f"{own}:shrink", "gate": str(tmp_path), "layers": None, "steps": None}
    return plan_of({"seed": [0, 1, 2, 3]}, settings)


@pytest.fixture
def undisturbed(plan, tmp_path, no_pages):
    ovdu.sweep(plan, out=tmp_path / "undisturbed")
    (tmp_path / "closed-1").touch()
    return results(tmp_path / "undisturbed")


def results(sweep):
    """Every figure but the time, and each job's edited weights."""
    figures = {labels: {**figures, "edit_seconds": 0} for labels, figures in merge([sweep]).outcomes}
    return figures, [
        ovdu.load_model(sweep / "jobs" / job.name).fingerprint for job in read_manifest(sweep).jobs
    ]


def finished(sweep):
    return {path: path.stat().st_mtime_ns for path in sweep.glob("jobs/*/run.json")}


def wait_for(condition):
    deadline = time.monotonic() + 240
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def holder(tmp_path):
    return int(wait_for(lambda: list(tmp_path.glob("held-by-*")))[0].name.rpartition("-")[2])


@contextmanager
def python(*arguments):
    with subprocess.Popen([sys.executable, *arguments]) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_second_process_shares_the_folder_and_takes_over_when_the_first_is_killed(
    plan, undisturbed, tmp_path
):
    sweep = tmp_path / "sweep"
    with (
        ThreadPoolExecutor() as pool,
        python("-c", f"import ovdu; ovdu.sweep({plan!r}, out={str(sweep)!r})") as first,
    ):
        assert holder(tmp_path) == first.pid
        assert len(list(sweep.glob("jobs/*/UNFINISHED"))) == 1
        second = pool.submit(ovdu.sweep, plan, out=sweep)
        wait_for(lambda: len(finished(sweep)) == 3)
        before = finished(sweep)
        assert not second.done()
    summary = second.result()
    assert (summary.already_finished, summary.finished, summary.failed) == (1, 4, {})
    assert before.items() < finished(sweep).items()
    assert results(sweep) == undisturbed


def test_killing_a_dask_worker_in_mid_job_loses_nothing(plan, undisturbed, tmp_path):
    distributed = pytest.importorskip("distributed")
    sweep = tmp_path / "sweep"
    on_loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with (
        ThreadPoolExecutor() as pool,
        distributed.LocalCluster(
            n_workers=0, threads_per_worker=1, processes=False, **on_loopback
        ) as cluster,
    ):
        worker = ["-m", "dask", "worker", cluster.scheduler_address, "--host", "127.0.0.1", "--nthreads", "1"]
        worker += ["--no-nanny", "--no-dashboard", "--memory-limit", "0", "--local-directory", str(tmp_path)]
        with python(*worker) as victim:
            wait_for(lambda: cluster.scheduler.workers)
            running = pool.submit(ovdu.sweep, plan, out=sweep, scheduler=cluster.scheduler_address)
            assert holder(tmp_path) == victim.pid
            before = finished(sweep)
        cluster.scale(1)  # in this process, which has imported everything already
        summary = running.result(timeout=240)
    assert (summary.finished, summary.failed) == (4, {})
    assert before.items() < finished(sweep).items()
    assert results(sweep) == undisturbed


def test_an_address_without_a_scheduler_is_explained(plan, tmp_path):
    dask = pytest.importorskip("dask")
    with socket.socket() as reserved, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        reserved.bind(("127.0.0.1", 0))  # and never listens
        with pytest.raises(ovdu.OvduError, match="No Dask scheduler answers"):
            ovdu.sweep(plan, out=tmp_path / "sweep", scheduler=f"tcp://127.0.0.1:{reserved.getsockname()[1]}")
