from dataclasses import replace
from types import SimpleNamespace
from typing import ClassVar

import pytest
import torch

import ovdu
from ovdu.commands.job import prepare_job
from ovdu.evaluation import embedding
from ovdu.methods import Edit, MethodSettings
from ovdu.methods.registry import find_method
from ovdu.methods.training.fisher import MaskSettings
from ovdu.methods.training.selection import TAU_GRID, Search, held_out_classes, select, validate
from tests.tiny import CLASSES, RECIPE


@pytest.fixture(scope="module")
def good(model, job):
    """An edit that beats leaving the model as it is."""
    method = find_method("neggrad")
    edit = method(model, job.train, job.validation, method.settings(**RECIPE, forget_weight=0.5))
    assert validate(model, edit, job.validation).hm > 30
    return edit


class Choice(MethodSettings):
    grid: ClassVar = {"outcome": ("refuse", "nothing", "good", "diverge", "as good")}
    outcome: str = "nothing"
    untouched: int = 0


def test_the_first_best_candidate_wins_and_a_failure_rules_out_only_itself(model, job, good):
    def method(model, train, validation, settings: Choice):
        if settings.outcome == "refuse":
            raise ovdu.OvduError("No.")
        if settings.outcome == "diverge":
            return Edit({name: torch.full_like(tensor, torch.nan) for name, tensor in good.tensors.items()})
        return good if "good" in settings.outcome else Edit()

    settings, edit = select(
        find_method(method), model, job.train, job.validation, Choice(untouched=7), Search.of(Choice())
    )
    assert settings == Choice(outcome="good", untouched=7)
    assert edit.tensors is good.tensors
    assert edit.diagnostics["curves"] == good.diagnostics["curves"]
    refused, nothing, best, diverged, tied = edit.diagnostics["selection"]
    assert refused == {"forget": ["ink"], "settings": {"outcome": "refuse"}, "error": "No."}
    assert "non-finite" in diverged["error"]
    assert nothing["hm"] < best["hm"] == tied["hm"]


@pytest.mark.parametrize(
    ("error", "message"), [(ovdu.OvduError, "Every candidate .* The last: as good"), (KeyError, "refuse")]
)
def test_when_all_fail_the_cause_is_named_and_a_bug_is_not_swallowed(error, message, model, job):
    def method(model, train, validation, settings: Choice):
        raise error(settings.outcome)

    with pytest.raises(error, match=message):
        select(find_method(method), model, job.train, job.validation, Choice(), Search.of(Choice()))


def test_tau_is_chosen_for_each_domain_without_the_other_forget_domains(model, data):
    class Masked(MaskSettings):
        grid: ClassVar = {"anchor": (0, 1)}
        density: float | None = 0.3

    calls = []

    def method(model, train, validation, settings: Masked):
        calls.append(
            (train.forget, {sample.domain for sample in train.samples + validation.samples}, settings.tau)
        )
        if len(train.forget) == 1 and settings.tau != {"ink": 0.5, "neon": 0.7}[train.forget[0]]:
            raise ovdu.OvduError("The mask is empty.")
        return Edit()

    job = prepare_job(
        {"data": data, "forget": "ink,neon", "shots": 2, "test_per_cell": 2, "select": True}, method
    )
    settings, _ = select(job.method, model, job.train, job.validation, job.method_settings, job.search)
    assert (settings.tau, settings.density) == ({"ink": 0.5, "neon": 0.7}, None)
    assert calls == [
        *(((domain,), {domain, "sand"}, tau) for domain in ("ink", "neon") for tau in TAU_GRID),
        *[(("ink", "neon"), {"ink", "neon", "sand"}, settings.tau)] * 2,
    ]
    assert job.search.trainings(2) == len(calls)


def test_a_candidate_that_suits_only_its_own_classes_loses_where_classes_are_held_out(
    model, data, monkeypatch
):
    class Fitting(MethodSettings):
        grid: ClassVar = {"reach": ("own", "any")}
        reach: str = "own"

    shown, judged = [], []

    def method(model, train, validation, settings: Fitting):
        shown.append({*train.classes, *(sample.label for sample in train.samples + validation.samples)})
        return Edit(diagnostics={"forgets": train.classes if settings.reach == "own" else CLASSES})

    def scores(model, edit, validation):
        judged.append(set(validation.samples))
        return SimpleNamespace(
            hm=sum(each.label in edit.diagnostics["forgets"] for each in validation.samples)
        )

    monkeypatch.setattr("ovdu.methods.training.selection.validate", scores)
    job = prepare_job(
        {"data": data, "forget": "ink", "shots": 2, "test_per_cell": 2, "seen_fraction": 1}, method
    )
    settings, edit = select(job.method, model, job.train, job.validation, job.method_settings, job.search)
    held_out = set(edit.diagnostics["held_out_classes"])
    assert (settings.reach, len(held_out)) == ("any", 2)
    assert shown == [set(CLASSES) - held_out] * 2 + [set(CLASSES)]
    assert judged[0] == {*job.split.validation, *(each for each in job.split.train if each.label in held_out)}
    assert job.search.trainings(1) == len(shown)


@pytest.mark.parametrize("seed", range(8))
def test_both_parts_of_the_classes_have_pictures_to_forget_or_none_is_held_out(seed, data):
    train = replace(prepare_job({"data": data, "forget": "ink", "seen_fraction": 1}).train, seed=seed)

    def held_out_with_ink_in(classes):
        samples = tuple(each for each in train.samples if each.domain != "ink" or each.label in classes)
        return set(held_out_classes(replace(train, samples=samples)))

    two = set(train.classes[:2])
    assert len(held_out_with_ink_in(two) & two) == 1
    assert not held_out_with_ink_in(train.classes[:1])


def test_no_test_picture_and_no_unseen_name_is_read(model, job, empty_cache, monkeypatch):
    pictures, texts = set(), set()
    load, tokenize = embedding.load, model.readout.tokenizer
    monkeypatch.setattr(
        embedding, "load", lambda sample, **how: pictures.add(sample.picture) or load(sample, **how)
    )
    readout = replace(model.readout, tokenizer=lambda prompts: texts.update(prompts) or tokenize(prompts))
    model = replace(model, readout=readout)
    method = find_method("tms")
    select(
        method,
        model,
        job.train,
        job.validation,
        method.settings(**RECIPE | {"steps": 1}),
        Search.of(method.settings()),
    )
    assert pictures == {sample.picture for sample in job.split.train + job.split.validation}
    assert texts == {f"a photo of a {label}." for label in job.split.seen}


@pytest.mark.parametrize("name", ["tms", "neggrad", "neggrad-fisher", "semu", "sam", "adu"])
def test_every_trained_method_has_twelve_valid_candidates(name):
    settings = find_method(name).settings
    assert len(Search.of(settings()).candidates) == 12
    for key, values in settings.grid.items():
        preset = settings.parse(settings.paper_preset)
        assert [getattr(preset.replace(**{key: value}), key) for value in values] == list(values)


def test_a_run_records_the_trials_and_the_settings_that_give_its_edit(model, data, tmp_path):
    options = {"forget": "ink", "model": model, "method": "sam", "shots": 2, "test_per_cell": 2}
    run = ovdu.unlearn(data, out=tmp_path / "chosen", select=True, **options, **RECIPE | {"steps": 6})
    best = max(run.diagnostics["selection"], key=lambda trial: trial["hm"])
    assert best["settings"].items() <= run.method_settings.items()
    again = ovdu.unlearn(data, out=tmp_path / "again", **options, **run.method_settings)
    assert again.checkpoint.sha256 == run.checkpoint.sha256


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"method": "gate"}, "has no grid"),
        ({"method": "tms", "validation_per_cell": 0}, "needs validation pictures"),
    ],
)
def test_what_cannot_be_selected_is_refused_before_any_training(values, message, data):
    with pytest.raises(ovdu.OvduError, match=message):
        prepare_job({"data": data, "forget": "ink", "shots": 2, "test_per_cell": 2, "select": True, **values})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"outcom": ("a",)}, "Did you mean 'outcome'"),
        ({"outcome": ()}, "must list values"),
        ({"outcome": "good"}, "must list values"),
        ({"untouched": 3}, "must list values"),
    ],
)
def test_a_faulty_grid_is_refused_before_any_training(given, message, data):
    class Faulty(Choice):
        grid: ClassVar = given

    def method(model, train, validation, settings: Faulty):
        return Edit()

    with pytest.raises(ovdu.OvduError, match=message):
        prepare_job({"data": data, "forget": "ink", "shots": 2, "test_per_cell": 2, "select": True}, method)


def test_the_plain_preset_has_no_regulariser_and_gives_every_method_the_same_search(data):
    def job_of(method, preset="plain"):
        return prepare_job({"data": data, "forget": "ink", "method": method, "preset": preset})

    plain, paper = (job_of("tms", preset).method_settings.model_dump() for preset in ("plain", "paper"))
    assert {key for key in plain if plain[key] != paper[key]} == {
        "layers",
        "learning_rate",
        "batch_size",
        "steps",
        "epochs",
        "augment",
        "density",
    }
    assert (plain["layers"], plain["anchor"], plain["forget_cap"], plain["fisher_unit_norm"]) == (
        3,
        0,
        None,
        False,
    )
    searches = [job_of(method).search for method in ("tms", "neggrad-fisher", "neggrad", "sam", "semu")]
    assert {(*search.grid, search.trainings(1)) for search in searches} == {
        ("learning_rate", "steps", "epochs", 6)
    }
