"""Real processes of the real command, stopped in the midst of their work."""

import json
import random
import signal
from pathlib import Path
from typing import NamedTuple

import pytest
import safetensors.torch

import ovdu
from ovdu.runs.checkpoint import weights_sha256
from ovdu.runs.folder import UNFINISHED
from ovdu.sweeps.folder import read_manifest
from tests.forking import Moment, run_command
from tests.tiny import RECIPE

KILLS = 10


class Undisturbed(NamedTuple):
    arguments: list
    results: dict
    changes: dict
    """How many there were, in `out` and in `cache`."""


def results(out):
    """All that each finished run under `out` holds, but for its times. Opening one verifies its files."""
    found = {}
    for record in out.rglob("run.json"):
        run = ovdu.open_run(record.parent)
        assert (run.folder / "report.html").read_text().rstrip().endswith("</html>")
        assert not run.checkpoint or weights_sha256(run.folder / "model") == run.checkpoint.sha256
        edit = safetensors.torch.load_file(run.folder / "edit.safetensors")
        found[run.folder.relative_to(out)] = (
            run.record.model_dump(exclude={"seconds"}),
            {name: tensor.numpy().tobytes() for name, tensor in edit.items()},
            # A kill just after the last rename leaves the lock, which holds nothing.
            sorted(
                str(path.relative_to(run.folder)) for path in run.folder.rglob("*") if path.name != ".lock"
            ),
        )
    return found


@pytest.fixture(scope="module")
def undisturbed(data, checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    settings = {"data": str(data), "model": str(checkpoint), "forget": "ink", "shots": 2, "test_per_cell": 1}
    settings |= RECIPE | {"method": "tms", "steps": 2, "validation_per_cell": 0}
    text = "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
    (folder / "run.toml").write_text(text)
    (folder / "plan.toml").write_text(f"[settings]\n{text}[grid]\nseed = [0, 1]\n")

    def measure(*arguments):
        scratch = folder / arguments[0]
        arguments = [*arguments, "--device", "cpu"]
        ending = run_command([*arguments, "--out", scratch / "out"], scratch)
        assert ending.status == 0, ending.output
        changes = {
            name: sum(path.startswith(str(scratch / name)) for path in ending.changes)
            for name in ("out", "cache")
        }
        return Undisturbed(arguments, results(scratch / "out"), changes)

    return {
        "run": measure("unlearn", "--config", folder / "run.toml"),
        "sweep": measure("sweep", folder / "plan.toml"),
    }


@pytest.mark.parametrize("seed", range(KILLS))
@pytest.mark.parametrize(("kind", "runs"), [("run", 1), ("sweep", 2)])
def test_a_kill_leaves_no_half_result_and_the_same_command_finishes_the_job(
    kind, runs, seed, undisturbed, cli, empty_cache, tmp_path
):
    arguments, expected, changes = undisturbed[kind]
    command, out = [*arguments, "--out", tmp_path / "out"], tmp_path / "out"
    # One in five falls in the long work, and the rest are spread over the writing of the results.
    draw, place = random.Random(f"{kind}/{seed}"), "out" if seed % 5 else "cache"
    change = int((seed + draw.random()) / KILLS * changes[place])
    moment = Moment(signal.SIGKILL, str(tmp_path / place), change, draw.randrange(12))
    assert run_command(command, tmp_path, moment).status == -signal.SIGKILL

    finished = results(out)
    assert finished == {name: expected[name] for name in finished}
    for name in expected.keys() - finished.keys():
        left = {path.name for path in (out / name).glob("*")} - {".lock"}
        assert not left or UNFINISHED in left
    if (out / "sweep.json").exists():
        assert len(read_manifest(out).jobs) == runs

    stamps = {name: (out / name / "run.json").stat().st_mtime_ns for name in finished}
    again = cli(*command)
    assert again.exit_code == (2 if kind == "run" and finished else 0), again.stderr
    assert len(expected) == runs
    assert results(out) == expected
    assert stamps == {name: (out / name / "run.json").stat().st_mtime_ns for name in finished}


@pytest.mark.parametrize(("stop", "place"), [(signal.SIGINT, "cache"), (signal.SIGTERM, "out")])
def test_a_polite_stop_leaves_only_the_cache_and_the_next_run_reuses_it(stop, place, undisturbed, tmp_path):
    arguments, expected, changes = undisturbed["run"]
    command = [*arguments, "--out", tmp_path / "out"]
    ending = run_command(command, tmp_path, Moment(stop, str(tmp_path / place), changes[place] // 2))
    assert ending.status == 130
    assert "Traceback" not in ending.output
    assert not (tmp_path / "out").exists()

    again = run_command(command, tmp_path)
    assert sum(path.startswith(str(tmp_path / "cache")) for path in again.changes) < 0.7 * changes["cache"]
    assert results(tmp_path / "out") == expected


def test_ctrl_c_keeps_a_sweeps_finished_job_and_blames_no_other(undisturbed, tmp_path):
    arguments, expected, changes = undisturbed["sweep"]
    out = tmp_path / "out"
    ending = run_command(
        [*arguments, "--out", out], tmp_path, Moment(signal.SIGINT, str(out), changes["out"] - 12)
    )
    assert ending.status == 130
    ((name, result),) = results(out).items()
    assert result == expected[name]
    assert not list(out.glob("failures/*"))


@pytest.mark.parametrize("file", ["edit.safetensors", "model/model.safetensors"])
def test_a_write_that_the_system_refuses_is_explained_and_leaves_nothing(file, undisturbed, tmp_path):
    """A limit on the size of files fails a write midway, as a full disk does. The cache suffers too."""
    arguments = undisturbed["run"].arguments
    size = Path(arguments[2]).with_name("unlearn").joinpath("out", file).stat().st_size
    ending = run_command([*arguments, "--out", tmp_path / "out"], tmp_path, max_file_bytes=size - 1)
    assert ending.status == 2, ending.output
    assert f"Error: Cannot write to {tmp_path / 'out'}" in ending.output
    assert "Traceback" not in ending.output
    assert not (tmp_path / "out").exists()
