import pytest

import ovdu
from ovdu import OvduError
from ovdu.sweeps.checking import Bases, check
from ovdu.sweeps.estimate import Pace
from ovdu.sweeps.plan import Plan


def checked(plan):
    return check(Plan.of(plan), Bases("cpu"))


def test_forget_shortcuts_span_the_domains(plan_of):
    jobs = checked(plan_of({"forget": ["Each domain", "every pair", ["ink", "neon"]]}))
    assert ["+".join(job.labels.forget) for job in jobs] == [
        *("ink", "neon", "sand"),
        *("ink+neon", "ink+sand", "neon+sand"),
    ]


def test_variants_overrule_the_grid_and_shared_settings_reach_only_their_methods(plan_of):
    variants = {"Plain": {"shots": 3}, "TMS": {"method": "tms", "grid": {"beta": {"sharp": 5}}}}
    jobs = checked(plan_of({"shots": [1, 2], "lambda_pref": [7]}, variants=variants))
    assert [(job.labels.variant, job.labels.shots, job.identity.get("lambda_pref")) for job in jobs] == [
        ("Plain", "3", None),
        ("TMS, lambda_pref=7, sharp", "1", 7),
        ("TMS, lambda_pref=7, sharp", "2", 7),
    ]


def test_a_plan_that_names_no_method_means_tms_where_that_can_run(plan_of, data, deep_checkpoint_of):
    unnamed = {"method": None, "layers": None, "steps": None, "model": str(deep_checkpoint_of("siglip"))}
    flat = {name: str(data / name) for name in ("ink", "sand")}
    jobs = checked(plan_of({"data": {"classes": str(data), "flat": flat}}, unnamed))
    assert [job.identity["method"] for job in jobs] == ["tms", "gate"]


def test_several_grids_add_up(plan_of):
    plan = plan_of(settings={"shots": None}) | {"grid": [{"shots": [1, 2]}, {"shots": 2, "seed": [0, 1]}]}
    assert [(job.labels.shots, job.labels.seed) for job in checked(plan)] == [("1", 0), ("2", 0), ("2", 1)]


@pytest.mark.parametrize(
    ("grid", "parts", "message"),
    [
        ({}, {"varients": {}}, "Did you mean 'variants'"),
        ({"sed": [0]}, {}, "Did you mean 'seed'"),
        ({"seed": []}, {}, "no value for 'seed'"),
        ({"seed": [0, -1]}, {}, "seed = -1: Invalid value"),
        ({"seed": [0], "Seed": [1]}, {}, "given twice"),
        ({"Shots": [1]}, {}, "both as a setting and in the grid"),
        ({"forget": ["ink", "inc"]}, {}, "Did you mean 'ink'"),
        ({"forget": "every triple"}, {}, "needs at least 4 domains"),
        ({"method": ["neggrad", "tsm"]}, {}, "Did you mean 'tms'"),
        ({"method": [3]}, {}, "Invalid value 3 for 'method'"),
        ({"seen_fraction": [1, 0.1]}, {}, "Raise --seen-fraction"),
        ({"layers": [1, 99]}, {}, "layers = 99: layers is 99"),
        ({"method": ["sam", "adu"], "prompt_tokens": [2, 500]}, {}, "prompt_tokens = 500: "),
        ({"method": "semu", "patience": 2, "validation_per_cell": 0}, {}, "patience needs validation"),
        ({}, {"variants": {"A": {"seed": [0, 1]}}}, "Move the list to a grid"),
        ({"device": ["cpu"]}, {}, "Give --device"),
        ({"data": ["/no/such", "/nor/this"], "model": "/no/model"}, {}, "(?s)/no/such.*/nor/this.*/no/model"),
        ({}, {"variants": {"A": {"beta": 1}, "B": {"method": "tms"}}}, "with A: Unknown neggrad setting"),
        ({}, {"variants": {"A": {"grid": [1]}}}, "must be a table"),
        ({}, {"variants": {"base model": {}}}, "another name"),
        ({}, {"variants": ["tms"]}, "Invalid value"),
        ({}, {"printed": [{"varaint": "A"}]}, "Did you mean 'variant'"),
        ({key: list(range(1, 1000)) for key in ("seed", "shots", "steps")}, {}, "limit of 10,000 jobs"),
    ],
)
def test_a_bad_plan_is_refused_before_anything_is_written(plan_of, tmp_path, grid, parts, message):
    with pytest.raises(OvduError, match=message):
        ovdu.sweep(plan_of(grid, **parts), out=tmp_path / "sweep")
    assert not (tmp_path / "sweep").exists()


def test_a_plan_without_data_says_where_to_name_it(plan_of):
    with pytest.raises(OvduError, match=r"names no data.*\[settings\]"):
        checked(plan_of(settings={"data": None}))


def test_different_jobs_may_not_share_a_place_in_the_tables(plan_of, tmp_path):
    from tests.tiny import write_data

    copies = [str(write_data(tmp_path / str(seed) / "pictures", per_cell=4, seed=seed)) for seed in (1, 2)]
    with pytest.raises(OvduError, match="share a place"):
        checked(plan_of({"data": copies}))
    named = checked(plan_of({"data": dict(zip("AB", copies, strict=True))}))
    assert [job.labels.data for job in named] == ["A", "B"]


def test_printed_figures_that_match_no_job_are_named(plan_of, warned):
    printed = [{"variant": name, "forget": "ink", "hm": 1} for name in ("NegGrad", "typo")]
    checked(plan_of(printed=[*printed, {"variant": "neggrad", "hm": 2}]))
    assert any("2 of the printed" in message and "typo" in message for message in warned)


def test_a_dry_run_counts_and_writes_nothing(plan_of, tmp_path):
    plan = plan_of({"select": [False, True]}, {"method": "tms"})
    summary = ovdu.sweep(plan, out=tmp_path / "sweep", dry_run=True)
    assert (summary.jobs, summary.finished, summary.trainings) == (2, 0, 1 + 4 + 12)
    assert not (tmp_path / "sweep").exists()


def test_the_estimate_of_time_follows_the_work_that_is_left(plan_of, tmp_path, monkeypatch, no_pages):
    def estimate(pace, grid=None, **settings):
        monkeypatch.setattr(Pace, "of", lambda *_: pace)
        return ovdu.sweep(plan_of(grid, settings), out=tmp_path / "sweep", dry_run=True).seconds

    updates, passes = Pace(forward=0, update=1), Pace(forward=1, update=0)
    assert estimate(updates, method="neggrad", steps=7) == 7
    assert estimate(updates, method="sam", steps=7) == 2 * 7
    assert estimate(updates, method="neggrad", steps=7, select=True) == 12 * 7
    one = estimate(passes, steps=1)
    assert one < estimate(passes, {"anchor": [1, 2]}, steps=1) < 1.2 * one  # they share the frozen layers
    assert estimate(passes, steps=9, layers="all") > 2 * estimate(passes, steps=9)
    ovdu.sweep(plan_of(), out=tmp_path / "sweep")
    assert estimate(passes) == 0


@pytest.mark.parametrize("settings", [{}, {"method": "adu", "first_prompted": "pool", "layers": None}])
def test_the_estimate_counts_the_frozen_layers_for_each_crop(settings, plan_of, tmp_path, monkeypatch):
    monkeypatch.setattr(Pace, "of", lambda *_: Pace(forward=1, update=0))

    def passes(augment):
        plan = plan_of({"epochs": ["none"]}, settings | {"steps": 7, "batch_size": 6, "augment": augment})
        return ovdu.sweep(plan, out=tmp_path, dry_run=True).seconds

    assert passes(True) - passes(False) == pytest.approx(7 * 6, rel=0.05)


def test_a_dry_run_times_the_processor_where_the_jobs_device_is_absent(plan_of, tmp_path):
    summary = ovdu.sweep(plan_of(), out=tmp_path / "sweep", dry_run=True, device="cuda:99")
    assert summary.timed_on == "cpu"
    assert summary.seconds > 0


@pytest.mark.parametrize("layers", [1, "all"])
def test_the_estimate_of_disk_is_close(plan_of, tmp_path, layers):
    summary = ovdu.sweep(plan_of(settings={"layers": layers}), out=tmp_path)
    used = sum(path.stat().st_size for path in tmp_path.glob("jobs/*/*"))
    assert 0.8 * used < summary.disk_bytes < 1.4 * used


@pytest.mark.parametrize("shard", ["3/2", "1/0", "2", "-1/2", "a/b"])
def test_a_bad_shard_is_refused(plan_of, tmp_path, shard):
    with pytest.raises(OvduError, match="--shard takes I/N"):
        ovdu.sweep(plan_of(), out=tmp_path, shard=shard)
