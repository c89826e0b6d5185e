import csv
import tomllib

import pytest

import ovdu
from ovdu.methods.registry import _BUILT_IN_MODULES
from ovdu.report.means import Labels
from ovdu.settings import run_settings_of
from ovdu.sweeps.checking import Bases, check
from ovdu.sweeps.plan import Plan, expand
from ovdu.sweeps.reporting import merge
from ovdu.sweeps.shipped import plan_titles
from tests.tiny import CLASSES, write_data

DOMAINS = {
    "pacs": ("art_painting", "cartoon", "photo", "sketch"),
    "office-home": ("Art", "Clipart", "Product", "Real World"),
    "mini-domainnet": ("clipart", "painting", "real", "sketch"),
}
JOBS = {"table1": 576, "table2": 72, "table3": 192, "table4": 36, "table5": 24, "table6": 24, "table7": 48}
JOBS |= {"figure3": 288, "figure4": 18, "laptop": 68}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A working directory in which the benchmarks' names are small folders, of 8 classes each."""
    home = tmp_path_factory.mktemp("benchmarks")
    for name, domains in DOMAINS.items():
        for seed, domain in enumerate(domains):
            (home / name / domain).mkdir(parents=True)
            for copy in (0, 1):
                drawn = write_data(home / "drawn", per_cell=3, seed=[len(name), seed, copy], domains=["ink"])
                for label in CLASSES:
                    (drawn / "ink" / label).rename(home / name / domain / f"{label}{'_too' * copy}")
    for seed, name in enumerate(("imagenet/val", "cifar-100")):
        (home / name).parent.mkdir(exist_ok=True)
        (write_data(home / "drawn", per_cell=1, seed=seed, domains=["ink"]) / "ink").rename(home / name)
    return home


def test_there_is_a_plan_for_every_table_and_figure():
    assert plan_titles().keys() == JOBS.keys()


@pytest.mark.parametrize("name", JOBS)
def test_every_printed_figure_stands_beside_a_job(name):
    plan = Plan.of(tomllib.loads(ovdu.plan(name)))
    points = expand(plan, lambda values: DOMAINS[values["data"]])
    assert len(points) == JOBS[name]
    rows = {
        Labels(
            point.axes.get("data", ""),
            "",
            variant,
            tuple(run_settings_of(point.values).forget),
            f"{point.values['seen_fraction']:g}",
            str(point.values["shots"]),
            0,
        )
        for point in points
        for variant in (point.variant, "Base model")
    }
    assert all(any(map(printed.matches, rows)) for printed in plan.printed)


@pytest.fixture
def shrunk(home, checkpoint_of, monkeypatch):
    """A shipped plan with one step, one shot, and the first seed and seen fraction."""
    monkeypatch.chdir(home)

    def shrink(name):
        plan = tomllib.loads(ovdu.plan(name))
        plan["settings"] |= {"model": str(checkpoint_of("open_clip")), "steps": 1, "fisher_batches": 1}
        if "shots" in plan["settings"]:
            plan["settings"]["shots"] = 1
        for grid in plan["grid"] if isinstance(plan["grid"], list) else [plan["grid"]]:
            grid |= {key: grid[key][:1] for key in ("seed", "seen_fraction", "shots") if key in grid}
        return plan

    return shrink


@pytest.mark.parametrize("name", sorted(JOBS.keys() - {"laptop"}))
def test_every_job_of_a_shipped_plan_could_start(name, shrunk):
    plan = shrunk(name)
    assert {job.labels.variant for job in check(Plan.of(plan), Bases("cpu"))} == plan["variants"].keys()


def test_a_shipped_plan_runs_to_its_tables(shrunk, tmp_path, no_pages):
    """Table 4 has each of the paper's methods, general sets and printed figures."""
    plan = shrunk("table4")
    plan["grid"]["forget"] = "sketch"
    summary = ovdu.sweep(plan, out=tmp_path)
    assert (summary.failed, summary.finished) == ({}, summary.jobs)
    ovdu.write_report(tmp_path)
    with (tmp_path / "report/summary.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert {row["variant"] for row in rows} == {"Base model", *plan["variants"]}
    assert all(0 <= float(row["hm"]) <= 100 for row in rows)
    assert (tmp_path / "report/methods-1.png").is_file()
    assert "TMS (printed)" in (tmp_path / "report/tables.md").read_text()


@pytest.mark.usefixtures("few_built_in_pictures")
def test_the_laptop_plan_runs_every_method(data, checkpoint, tmp_path, no_pages):
    plan = tomllib.loads(ovdu.plan("laptop"))
    plan["settings"] |= {
        "data": str(data),
        "model": str(checkpoint),
        "shots": 6,
        "test_per_cell": 2,
        "steps": 1,
    }
    plan["grid"] |= {"forget": "ink", "seen_fraction": [1]}
    for variant in plan["variants"].values():
        variant.pop("grid", None)
        variant.pop("steps", None)
    plan["variants"]["Distil"] |= {"pictures": 32, "blocks": 1}
    assert {variant["method"] for variant in plan["variants"].values()} == set(_BUILT_IN_MODULES)
    summary = ovdu.sweep(plan, out=tmp_path)
    assert (summary.failed, summary.finished) == ({}, len(_BUILT_IN_MODULES))
    assert merge([tmp_path]).label_free == {"Gate", "Distil"}
