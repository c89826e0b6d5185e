import json
import shutil
from pathlib import Path

import pytest

import ovdu
from ovdu import OvduError
from ovdu.methods.registry import find_method
from ovdu.sweeps import checking, sweeping
from ovdu.sweeps.folder import read_manifest

pytestmark = pytest.mark.usefixtures("no_pages")


def runs(sweep):
    return {entry.labels: ovdu.open_run(sweep / "jobs" / entry.name) for entry in read_manifest(sweep).jobs}


def stamps(sweep):
    return {path.parent.name: path.stat().st_mtime_ns for path in sweep.glob("jobs/*/run.json")}


def test_jobs_share_one_base_and_their_split_and_equal_a_lone_run(plan_of, tmp_path, monkeypatch, data):
    loads, load = [], checking.base_and_start
    monkeypatch.setattr(checking, "base_and_start", lambda *given: loads.append(given) or load(*given))
    plan = plan_of({"method": ["tms", "neggrad"]})
    summary = ovdu.sweep(plan, out=tmp_path / "sweep")
    first, second = runs(tmp_path / "sweep").values()
    assert (summary.jobs, summary.finished, summary.failed, len(loads)) == (2, 2, {}, 1)
    assert first.split == second.split
    assert not (second.folder / "model").exists()

    alone = ovdu.unlearn(out=tmp_path / "alone", method="neggrad", **plan["settings"])
    assert ovdu.load_model(second).fingerprint == ovdu.load_model(alone).fingerprint
    assert second.after == alone.after
    ovdu.export(second.folder)
    assert (second.folder / "model" / "config.json").is_file()


def test_added_jobs_and_new_axes_redo_nothing(plan_of, tmp_path):
    ovdu.sweep(plan_of(), out=tmp_path)
    before = stamps(tmp_path)
    summary = ovdu.sweep(plan_of({"steps": [2, 3]}, variants={"Renamed": {}}), out=tmp_path)
    assert (summary.jobs, summary.already_finished, summary.finished) == (2, 1, 2)
    assert before.items() < stamps(tmp_path).items()


def test_auto_is_stored_as_the_value_that_it_stood_for(plan_of, tmp_path):
    ovdu.sweep(plan_of({"method": ["tms"]}), out=tmp_path)
    (run,) = runs(tmp_path).values()
    assert run.method_settings["anchor"] == 100
    assert ovdu.sweep(plan_of({"method": ["tms"], "anchor": [100]}), out=tmp_path).already_finished == 1


def as_if_older(sweep, lacking):
    manifest = json.loads((sweep / "sweep.json").read_text())
    for job in manifest["jobs"]:
        del job["identity"][lacking]
    (sweep / "sweep.json").write_text(json.dumps(manifest))


def test_a_job_from_before_a_setting_stands_for_its_default_alone(plan_of, tmp_path):
    ovdu.sweep(plan_of(), out=tmp_path)
    as_if_older(tmp_path, "weight_decay")
    with pytest.raises(OvduError, match=r"weight_decay was 0\.01 and is now 0\.5"):
        ovdu.sweep(plan_of({"weight_decay": [0.5]}), out=tmp_path)
    summary = ovdu.sweep(plan_of({"weight_decay": [0.5, 0.01]}), out=tmp_path)
    assert (summary.already_finished, len(stamps(tmp_path))) == (1, 2)


def test_a_job_without_a_version_has_the_first_and_a_later_one_is_refused(plan_of, tmp_path, monkeypatch):
    for name in ("first", "second"):
        ovdu.sweep(plan_of(), out=tmp_path / name)
        as_if_older(tmp_path / name, "method_version")
    assert ovdu.sweep(plan_of(), out=tmp_path / "first").already_finished == 1
    monkeypatch.setattr(find_method("neggrad").settings, "version", 2)
    with pytest.raises(OvduError, match="version differs"):
        ovdu.sweep(plan_of(), out=tmp_path / "second")


def test_a_users_own_training_is_known_again_once_it_inherits_more_settings(plan_of, tmp_path):
    own = {"method": f"{Path(__file__).parents[2] / 'examples/own_method.py'}:demote"}
    ovdu.sweep(plan_of(variants={"First": own}), out=tmp_path)
    for added in ("augment", "token_sample", "token_noise"):
        as_if_older(tmp_path, added)
    # Under another label, so that the folder's name does not find the job.
    assert ovdu.sweep(plan_of(variants={"Second": own}), out=tmp_path).already_finished == 1


def test_other_settings_data_or_weights_are_refused_with_the_difference(
    plan_of, data, checkpoint_of, tmp_path
):
    sweep = tmp_path / "sweep"
    ovdu.sweep(plan_of({"seed": [0, 1]}), out=sweep)
    before = (sweep / "sweep.json").read_text(), stamps(sweep)
    moved = shutil.copytree(data, tmp_path / "moved")
    assert ovdu.sweep(plan_of({"seed": [0, 1]}, {"data": moved}), out=sweep, dry_run=True).trainings == 0

    changed = next(iter(runs(sweep).values())).split.test[0].name
    with (moved / changed).open("ab") as file:
        file.write(b"more")
    for seeds, settings, message in (
        ([0, 1], {"steps": 3}, "steps was 2 and is now 3"),
        ([0, 1], {"data": moved}, f"the pictures differ.*{changed}"),
        ([0, 1], {"model": str(checkpoint_of("clip"))}, "weights differ"),
        ([0], {}, "no longer holds the job .*seed1"),
    ):
        with pytest.raises(OvduError, match=message):
            ovdu.sweep(plan_of({"seed": seeds}, settings), out=sweep)
    assert before == ((sweep / "sweep.json").read_text(), stamps(sweep))


def test_failing_jobs_are_reported_and_harm_no_other(plan_of, own, tmp_path):
    methods = [f"{own}:crash", f"{own}:leave", f"{own}:vandal", "neggrad"]
    summary = ovdu.sweep(plan_of({"method": methods}), out=tmp_path / "sweep")
    crash, leave, vandal = summary.failed.values()
    assert (crash, leave) == ("ZeroDivisionError: on purpose", "SystemExit: 3")
    assert "in place" in vandal
    assert "own.py" in (tmp_path / "sweep/failures" / f"{next(iter(summary.failed))}.txt").read_text()
    (survivor,) = (tmp_path / "sweep/jobs").iterdir()
    assert ovdu.open_run(survivor).before.accuracy > 90


def test_a_changed_source_reruns_only_its_jobs(plan_of, own, tmp_path):
    plan, sweep = plan_of({"method": [f"{own}:shrink", "neggrad"]}), tmp_path / "sweep"
    ovdu.sweep(plan, out=sweep)
    own.write_text(own.read_text().replace("= 0.5", "= 0.25"))
    summary = ovdu.sweep(plan, out=sweep)
    assert (summary.already_finished, summary.finished, len(stamps(sweep))) == (1, 2, 2)
    assert next(iter(runs(sweep).values())).method_settings["scale"] == 0.25
    (old,) = (sweep / "superseded").iterdir()
    assert ovdu.open_run(old).method_settings["scale"] == 0.5


@pytest.mark.parametrize("shards", [("1/2", "2/2"), ("0/2", "1/2")])
def test_shards_cover_every_job_once(plan_of, tmp_path, shards):
    summaries = [ovdu.sweep(plan_of({"seed": [0, 1, 2]}), out=tmp_path, shard=shard) for shard in shards]
    assert sorted((each.jobs, each.already_finished) for each in summaries) == [(1, 0), (2, 0)]
    assert len(runs(tmp_path)) == 3


def test_a_job_that_another_plan_displaced_fails_and_leaves_no_stray_run(plan_of, tmp_path, monkeypatch):
    def after_another_plan(*arguments):
        monkeypatch.setattr(sweeping, "run_here", run_here)
        ovdu.sweep(plan_of({"seed": [1]}), out=tmp_path)
        return run_here(*arguments)

    run_here = sweeping.run_here
    monkeypatch.setattr(sweeping, "run_here", after_another_plan)
    (reason,) = ovdu.sweep(plan_of(), out=tmp_path).failed.values()
    assert "a plan without this job" in reason
    assert list(stamps(tmp_path)) == [entry.name for entry in read_manifest(tmp_path).jobs]


def test_a_folder_with_other_files_is_refused(plan_of, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(OvduError, match=r"other files, such as notes\.txt"):
        ovdu.sweep(plan_of(), out=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
