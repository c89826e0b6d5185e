"""Folders that earlier releases wrote still open. `make.py` wrote them, with relative paths."""

import json
import shutil
from pathlib import Path

import pytest

import ovdu
from ovdu.runs.evidence import read_audit
from ovdu.runs.migrate import migrate, migrate_method_settings
from ovdu.sweeps.folder import read_manifest
from ovdu.sweeps.reporting import merge
from tests.tiny import RECIPE, write_data

FOLDERS = ("v1", "v2", "runs-3", "v5")
"""One from each of the three releases, and one in today's formats."""


@pytest.fixture(
    autouse=True, params=[Path(__file__).parent / name for name in FOLDERS], ids=lambda folder: folder.name
)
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
        stored = json.loads(Path(file).read_text())
        if Path(file).name == "run.json":  # an opened record is in today's format
            assert stored.pop("format_version") <= content.format_version
        stored.pop("defaults", None)  # those that a sweep once grew with; each job has its own values
        for gone in ("safe_for", "room_for_gates"):  # claims by design
            stored.pop(gone, None)
        for settings in (stored.get("settings", {}), *(job["identity"] for job in stored.get("jobs", ()))):
            settings.pop("tiles", None)
        assert is_within(stored, content.model_dump(mode="json")), file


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
    stored = json.loads(Path("run/run.json").read_text())["method_settings"]
    assert is_within(stored, again.method_settings)
    assert again.method_settings["token_sample"] == stored.get("token_sample")


def test_the_sweep_knows_its_jobs_as_finished():
    jobs = [ovdu.open_run(folder) for folder in Path("sweep/jobs").iterdir()]
    keys = {"model", "forget", "shots", "test_per_cell", "validation_per_cell", "hold_out_classes"}
    settings = {"data": "data", **jobs[0].settings.model_dump(mode="json", include=keys)}
    variants = {job.settings.method: {"method": job.settings.method, **job.method_settings} for job in jobs}
    summary = ovdu.sweep({"settings": settings, "variants": variants}, out="sweep")
    assert (summary.jobs, summary.already_finished) == (2, 2)


def test_a_sweep_does_not_grow_under_other_defaults():
    job = ovdu.open_run(next(Path("sweep/jobs").glob("tms*")))
    keys = {"model", "forget", "shots", "test_per_cell", "validation_per_cell"}
    settings = {"data": "data", **job.settings.model_dump(mode="json", include=keys), **RECIPE}
    del settings["token_noise"]
    before = Path("sweep/sweep.json").read_text()
    with pytest.raises(
        ovdu.OvduError, match=r"(token_noise was 0|hold_out_classes was false).*changed a default"
    ):
        ovdu.sweep(
            {"settings": settings, "grid": {"method": ["tms", "neggrad"], "seed": [0, 1]}}, out="sweep"
        )
    assert Path("sweep/sweep.json").read_text() == before


def test_a_takedown_goes_on_from_each_run(tmp_path):
    if Path("gate").exists():
        lifted = ovdu.amend("gate", remove="ink", out="bare")
        assert lifted.edited_fingerprint == lifted.base.fingerprint
    more = write_data(tmp_path / "more", per_cell=8, domains=("neon", "sand"), classes=("bars", "dots"))
    run = ovdu.unlearn({each.name: each for each in more.iterdir()}, forget="neon", model="run", out="next")
    assert (
        ovdu.amend(run, remove="neon", out="back").edited_fingerprint
        == ovdu.open_run("run").edited_fingerprint
    )


def test_a_stored_training_has_no_crops_whatever_its_preset_gives_today():
    stored = json.loads(Path("run/run.json").read_text())
    stored["settings"]["preset"] = "paper"
    assert migrate(stored)["method_settings"]["augment"] is False


def test_a_users_method_that_shares_a_few_names_with_trainings_inherits_nothing():
    own = {"micro_batch": 2, "weight_decay": 0.1, "layers": 1, "anchor": 3}
    assert migrate_method_settings("mine.py:shrink", own) == own
