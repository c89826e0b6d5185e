import csv
import json
import shutil

import pytest

import ovdu
from ovdu import OvduError
from ovdu.report import sweep_report
from ovdu.sweeps.reporting import merge


def rows_of(path):
    with path.open(encoding="utf-8-sig") as file:
        return {row["variant"]: row for row in csv.DictReader(file)}


def toml(plan):
    return "".join(
        f"[{part}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in plan[part].items())
        for part in plan
    )


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr(sweep_report, "sweep_plots", lambda means: [])


def test_the_commands_run_a_plan_and_report_it_after_it_has_moved(cli, plan_of, own, data, tmp_path):
    pictures = shutil.copytree(data, tmp_path / "pictures")
    plan = plan_of(
        {"method": ["neggrad", f"{own}:crash"]}, {"data": str(pictures), "general": str(data / "sand")}
    )
    (tmp_path / "plan.toml").write_text(toml(plan), encoding="utf-8-sig", newline="\r\n")
    command = ("sweep", tmp_path / "plan.toml", "--out", tmp_path / "sweep")
    assert "Trainings to run: 2" in cli(*command, "--dry-run").stdout
    result = cli(*command, "--json")
    assert (result.exit_code, json.loads(result.stdout)["finished"]) == (1, 1)
    (run,) = map(ovdu.open_run, (tmp_path / "sweep/jobs").iterdir())
    assert cli("report", run.folder).stdout == f"Page: {run.folder / 'report.html'}\n"
    assert "<svg" in (run.folder / "report.html").read_text()

    shutil.rmtree(pictures)
    moved = (tmp_path / "sweep").rename(tmp_path / "moved")
    result = cli("report", moved)
    assert "Jobs that failed" in result.stderr
    summary, general, classes, spread = (
        rows_of(moved / "report" / f"{name}.csv") for name in ("summary", "general", "seen-unseen", "spread")
    )
    assert summary["own.py:crash"]["seeds"] == "0"
    for variant, scores, accuracy in (
        ("Base model", run.before, run.general[0].before),
        ("neggrad", run.after, run.general[0].after),
    ):
        found = (
            summary[variant]["hm"],
            general[variant]["general/sand"],
            classes[variant]["unseen_retain_accuracy"],
            spread[variant]["commonest_answer"],
        )
        assert list(map(float, found)) == pytest.approx(
            [scores.hm, accuracy, scores.unseen.retain_accuracy, scores.commonest_answer], abs=1e-4
        )
    assert (moved / "report/methods-1.png").is_file()
    assert str(tmp_path) not in (moved / "report/report.html").read_text()


def test_merging_pools_seeds_counts_a_job_once_and_keeps_other_settings_apart(
    plan_of, tmp_path, warned, no_plots, no_pages
):
    for name, seeds, steps in (("a", [0], 2), ("b", [0, 1], 2), ("c", [2], 3)):
        ovdu.sweep(plan_of({"seed": seeds}, {"steps": steps}), out=tmp_path / name)
    ovdu.write_report(tmp_path / "a", tmp_path / "b", out=tmp_path / "out")
    assert rows_of(tmp_path / "out/summary.csv")["neggrad"]["seeds"] == "2"
    ovdu.write_report(tmp_path / "a", tmp_path / "c", out=tmp_path / "out")
    assert list(rows_of(tmp_path / "out/summary.csv")) == ["Base model", "neggrad (1: a)", "neggrad (2: c)"]
    assert any("steps was 2 and is now 3" in message for message in warned)


@pytest.mark.parametrize("same_names", [True, False])
def test_a_variant_that_scores_the_base_model_differently_is_named(
    same_names, plan_of, tmp_path, warned, no_plots, no_pages
):
    (tmp_path / "names.txt").write_text("bars,dots\ndots,bars\n")
    other = {"steps": 3} if same_names else {"class_names": str(tmp_path / "names.txt")}
    ovdu.sweep(plan_of(variants={"First": {}, "Other": other}), out=tmp_path / "sweep")
    ovdu.write_report(tmp_path / "sweep")
    assert any("'Base model' does not hold for Other" in message for message in warned) != same_names


@pytest.mark.usefixtures("few_built_in_pictures")
def test_data_without_classes_is_reported_by_its_drift(data, checkpoint, tmp_path, no_pages):
    domains = {name: str(data / name) for name in ("ink", "sand")}
    settings = {
        "data": domains,
        "model": str(checkpoint),
        "forget": "ink",
        "max_per_domain": 40,
    }
    assert ovdu.sweep({"settings": settings}, out=tmp_path).failed == {}
    ovdu.write_report(tmp_path)
    assert list(rows_of(tmp_path / "report/drift.csv")) == ["gate"]
    assert not (tmp_path / "report/summary.csv").exists()
    assert "| gate † " in (tmp_path / "report/tables.md").read_text(encoding="utf-8")

    manifest = json.loads((tmp_path / "sweep.json").read_text())
    del manifest["jobs"][0]["needs_classes"]  # as a release stored it
    (tmp_path / "sweep.json").write_text(json.dumps(manifest))
    assert merge([tmp_path]).label_free == {"gate"}


def test_a_report_refuses_foreign_files_and_folders(plan_of, tmp_path, no_plots, no_pages):
    sweep = tmp_path / "sweep"
    ovdu.sweep(plan_of(), out=sweep)
    (job,) = (sweep / "jobs").iterdir()
    (tmp_path / "tables.md").write_text("mine")
    for folders, out, message in (
        ([sweep], tmp_path, "not from an earlier report"),
        ([tmp_path], None, "neither a run nor a sweep"),
        ([sweep, job], None, "either runs"),
        ([job], tmp_path, "Leave out --out"),
    ):
        with pytest.raises(OvduError, match=message):
            ovdu.write_report(*folders, out=out)
    assert (tmp_path / "tables.md").read_text() == "mine"

    manifest = json.loads((sweep / "sweep.json").read_text())
    for change, message in (
        ({"format_version": 99}, "Upgrade ovdu"),
        ({"jobs": [manifest["jobs"][0] | {"name": "../x"}]}, "damaged at 'jobs.0.name"),
    ):
        (sweep / "sweep.json").write_text(json.dumps(manifest | change))
        with pytest.raises(OvduError, match=message):
            ovdu.write_report(sweep)


def test_plan_prints_lists_and_suggests(cli):
    assert cli("plan", "Table-1").stdout == ovdu.plan("table1")
    assert "figure4" in cli("plan").stdout
    result = cli("plan", "tabel2")
    assert (result.exit_code, "Did you mean 'table2'" in result.stderr) == (2, True)
