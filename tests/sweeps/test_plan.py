import pytest

import ovdu
from ovdu import OvduError
from ovdu.sweeps import checking
from ovdu.sweeps.checking import Bases, check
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


@pytest.fixture
def passes(plan_of, tmp_path, monkeypatch):
    """A dry run's estimate, on a machine where a forward pass takes one second."""
    monkeypatch.setattr(checking, "forward_seconds", lambda *_: 1)
    return lambda grid=None, **settings: (
        ovdu.sweep(plan_of(grid, settings), out=tmp_path / "sweep", dry_run=True).seconds
    )


def test_the_estimate_of_time_follows_the_work_that_is_left(passes, plan_of, tmp_path, no_pages):
    def one_step(**settings):
        return passes(steps=8, batch_size=6, **settings) - passes(steps=7, batch_size=6, **settings)

    last_layer = one_step()
    assert one_step(layers="all") == pytest.approx(3 * 6)
    assert 0 < last_layer < 0.5 * 3 * 6
    assert one_step(method="sam") == pytest.approx(2 * last_layer)
    assert one_step(select=True) == pytest.approx(12 * last_layer)
    pictures = 3 * 2 * 2 + 3 * 4 * 3  # to train on and to test on, which jobs embed only once
    assert passes({"anchor": [1, 2]}) == pytest.approx(2 * passes() - pictures)
    ovdu.sweep(plan_of(), out=tmp_path / "sweep")
    assert passes() == 0


@pytest.mark.parametrize("settings", [{}, {"method": "adu", "first_prompted": "pool", "layers": None}])
def test_the_estimate_counts_the_frozen_layers_for_each_crop(settings, passes):
    def one_step(augment):
        six, seven = (
            passes({"epochs": ["none"]}, **settings, steps=steps, batch_size=6, augment=augment)
            for steps in (6, 7)
        )
        return seven - six

    trainable_forward = one_step(False) / 3
    assert one_step(True) - one_step(False) == pytest.approx(6 - trainable_forward)


def test_a_users_method_may_state_its_cost(passes, own):
    quick = {"method": f"{own}:shrink", "layers": None, "steps": None}
    before = passes(**quick)
    hook = "    def cost(self, model, train):\n        return Cost(1000, 1, 0)\n\n    scale:"
    own.write_text("from ovdu.methods import Cost\n" + own.read_text().replace("    scale:", hook))
    assert passes(**quick) == before + 1000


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
