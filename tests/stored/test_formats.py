"""Folders that earlier releases wrote still open. `make.py` wrote them, with relative paths."""

import json
import shutil
from pathlib import Path

import pytest

import ovdu
from ovdu.runs.audit_file import read_audit
from ovdu.sweeps.folder import read_manifest
from ovdu.sweeps.merging import merge
from tests.tiny import RECIPE, write_data


@pytest.fixture(autouse=True, params=sorted(Path(__file__).parent.glob("v*")), ids=lambda folder: folder.name)
def _inside_a_copy(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))


def is_within(stored, opened):
    """A later release may add keys, and may lose none."""
    if isinstance(stored, dict):
        return all(key in opened and is_within(value, opened[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(opened) and all(map(is_within, stored, opened))
    return stored == opened


def test_every_stored_value_is_read():
    opened = {file: ovdu.open_run(file.parent) for file in Path().rglob("run.json")}
    opened |= {"run/audit.json": read_audit(Path("run")), "sweep/sweep.json": read_manifest(Path("sweep"))}
    assert len(opened) == 5 + Path("gate").exists()
    for file, content in opened.items():
        assert is_within(json.loads(Path(file).read_text()), content.model_dump(mode="json")), file


def test_the_checkpoint_and_each_edit_give_their_recorded_figures():
    run = ovdu.open_run("run")
    assert run.after.forget_accuracy < run.before.forget_accuracy
    assert ovdu.evaluate(run).by_cell == run.checkpoint.scores.by_cell
    assert ovdu.export(run, dtype="float32").scores.by_cell == run.after.by_cell
    for job in map(ovdu.open_run, Path("sweep/jobs").iterdir()):
        assert ovdu.evaluate(job).by_cell == job.after.by_cell


def test_pages_are_drawn_from_them():
    (run_page,), (sweep_page,) = ovdu.write_report("run"), ovdu.write_report("sweep")
    assert read_audit(Path("run")).verdict in run_page.read_text()
    assert "neggrad" in sweep_page.read_text()
    recorded = {job.settings.method: job.after.hm for job in map(ovdu.open_run, Path("sweep/jobs").iterdir())}
    merged = {labels.variant: figures["hm"] for labels, figures in merge([Path("sweep")]).outcomes}
    assert recorded.items() < merged.items()


def test_the_run_is_replayed_on_the_same_pictures():
    run, again = ovdu.open_run("run"), ovdu.unlearn(config="run/run.json", out="again")
    assert (again.split, again.before.by_cell) == (run.split, run.before.by_cell)
    assert is_within(run.method_settings, again.method_settings)
    assert again.method_settings["token_sample"] == run.method_settings.get("token_sample")


def test_the_sweep_knows_its_jobs_as_finished():
    jobs = [ovdu.open_run(folder) for folder in Path("sweep/jobs").iterdir()]
    keys = {"model", "forget", "shots", "test_per_cell", "validation_per_cell"}
    settings = {"data": "data", **jobs[0].settings.model_dump(mode="json", include=keys)}
    variants = {job.settings.method: {"method": job.settings.method, **job.method_settings} for job in jobs}
    summary = ovdu.sweep({"settings": settings, "variants": variants}, out="sweep")
    assert (summary.jobs, summary.already_finished) == (2, 2)


def test_a_sweep_grows_with_the_defaults_that_it_began_with():
    (stored,) = (
        job for job in map(ovdu.open_run, Path("sweep/jobs").iterdir()) if job.settings.method == "tms"
    )
    keys = {"model", "forget", "shots", "test_per_cell", "validation_per_cell"}
    settings = {"data": "data", **stored.settings.model_dump(mode="json", include=keys), **RECIPE}
    is_earlier = "token_noise" not in stored.method_settings
    if is_earlier:
        del settings["anchor"], settings["token_noise"]
    plan = {"settings": settings, "grid": {"method": ["tms", "neggrad"], "seed": [0, 1]}}
    assert [ovdu.sweep(plan, out="sweep").already_finished for _ in range(2)] == [2, 4]
    jobs = [job for job in read_manifest(Path("sweep")).jobs if job.identity["method"] == "tms"]
    found = {tuple(map(job.identity.get, ("anchor", "token_noise", "token_sample"))) for job in jobs}
    assert found == {(30, 0, None if is_earlier else 32)}


def test_a_stored_job_does_not_stand_for_one_with_a_later_setting():
    jobs = [ovdu.open_run(folder) for folder in Path("sweep/jobs").iterdir()]
    keys = {"model", "forget", "shots", "test_per_cell", "validation_per_cell"}
    settings = {"data": "data", **jobs[0].settings.model_dump(mode="json", include=keys), **RECIPE}
    plan = {"settings": settings | {"token_noise": 0.25}, "grid": {"method": ["tms", "neggrad"]}}
    with pytest.raises(ovdu.OvduError, match=r"token_noise was 0\.0 and is now 0\.25"):
        ovdu.sweep(plan, out="sweep")


def test_a_takedown_goes_on_from_each_run(tmp_path):
    if Path("gate").exists():
        amended = ovdu.amend("gate", must_forget="data/ink/bars/000.png", out="amended")
        assert ovdu.amend(amended, remove="ink", out="bare").edited_fingerprint == amended.base.fingerprint
    more = write_data(tmp_path / "more", per_cell=8, domains=("neon", "sand"), classes=("bars", "dots"))
    run = ovdu.unlearn(
        {each.name: each for each in more.iterdir()}, forget="neon", model="run", site="pool", out="next"
    )
    assert ovdu.amend(run, remove="neon", out="back").edited_fingerprint == ovdu.load_model("run").fingerprint
