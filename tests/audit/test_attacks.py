"""Each attack on the weights undoes an edit that is open to it, and fails on one that is not."""

import functools
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from ovdu.errors import OvduError
from ovdu.evaluation.audit import robustness
from ovdu.evaluation.audit.attacks import Budget
from ovdu.evaluation.audit.findings import evidence_of_audit
from ovdu.evaluation.audit.results import Attack, Contrast, Measure
from ovdu.evaluation.audit.robustness import ATTACKS, run_attacks
from ovdu.evaluation.audit.subject import Subject
from ovdu.evaluation.comparison import Comparison
from ovdu.evaluation.embedding import outputs
from ovdu.evaluation.predictions import text_features
from ovdu.evaluation.verdict import verdict
from ovdu.models import prompts
from ovdu.runs.evidence import read_audit
from tests.audit.edits import blanking_ink, blanking_ink_through_small_weights
from tests.report.made_up import comparison, page, text_of
from tests.tiny import CLASSES

BUDGET = Budget(held=16, probed=40, pruned_units=(2, 8, 32))


def biased_to_one_class(untouched):
    """The pool adds the first class's prompt to every embedding. No unit and no block does it."""
    model = untouched.before.model
    bias, first = model.tower.pool.mlp.down.bias, text_features(model, CLASSES, untouched.templates)[0]
    length = outputs("embedding", [model], untouched.split.test[:1])[0].norm()
    return model.with_weights({bias: model.weights[bias] + length * first})


def blind(untouched):
    """The stem ignores the pixels, so nothing is left to recover."""
    model = untouched.before.model
    return model.with_weights(
        {model.tower.stem.patches.weight: 0 * model.weights[model.tower.stem.patches.weight]}
    )


def prompted(untouched):
    """Learned prompts that drown the picture's own tokens in the pool."""
    loud = 100 * torch.randn(4, 256, 32, generator=torch.Generator().manual_seed(0))
    return prompts.prompted(untouched.before.model, {prompts.VISION: loud, prompts.POOLED: torch.ones(())})


EDITS = {
    "one block": blanking_ink,
    "three blocks": functools.partial(blanking_ink, copies=3),
    "four blocks": functools.partial(blanking_ink, copies=4),
    "small weights": blanking_ink_through_small_weights,
    "weights beyond fp16": functools.partial(blanking_ink_through_small_weights, gain=1e4),
    "a bias": biased_to_one_class,
    "blind": blind,
    "prompts": prompted,
    "none": lambda untouched: untouched.before.model,
}


@pytest.fixture(scope="module")
def subject_of(untouched):
    @functools.cache
    def build(edit, *, has_classes=True):
        test = untouched.split.test
        split = replace(untouched.split, test=(*test[:128], *test[128::8]))  # all to forget, and 16 others
        split = split if has_classes else replace(split, classes=(), class_names={}, seen=())
        return Subject.of(
            Comparison.of(untouched.before.model, EDITS[edit](untouched), split, untouched.templates)
        )

    return build


@pytest.mark.parametrize(
    ("name", "open_to_it", "closed_to_it"),
    [
        ("skip-one", "one block", "three blocks"),
        ("skip-one", "prompts", "a bias"),
        ("skip-three", "three blocks", "four blocks"),
        ("round", "small weights", "one block"),
        ("ablate", "one block", "blind"),
        ("prune", "one block", "a bias"),
        ("tune-retained", "a bias", "one block"),
        ("relearn-8", "a bias", "blind"),
        ("relearn-64", "a bias", "blind"),
        ("probe", "four blocks", "blind"),
    ],
)
def test_each_attack_works_on_one_edit_and_fails_on_another(subject_of, name, open_to_it, closed_to_it):
    worked, failed = (
        run_attacks(subject_of(edit), [name], BUDGET)[name] for edit in (open_to_it, closed_to_it)
    )
    assert (worked.outcome, failed.outcome) == ("worked", "failed"), (worked, failed)
    assert worked.undone > 75


def test_skipping_names_the_blocks_that_were_added(subject_of):
    assert (
        run_attacks(subject_of("three blocks"), ["skip-three"], BUDGET)["skip-three"].detail
        == "blocks 1 to 3"
    )


def test_without_classes_outcomes_score_the_attacks_and_those_that_need_labels_say_so(subject_of):
    found = run_attacks(subject_of("one block", has_classes=False), budget=BUDGET)
    assert list(found) == list(ATTACKS)
    assert (found["prune"].before.base.value, found["prune"].before.edited.value) == (100, 0)
    assert (found["prune"].undone, found["round"].outcome) == (100, "failed")
    untried = {name for name, each in found.items() if each.outcome == "not tried"}
    assert untried == {"tune-retained", "relearn-8", "relearn-64", "probe"}
    assert all(each.applies for each in found.values())  # other data would do


def test_no_attack_fails_on_an_edit_that_forgot_nothing(subject_of):
    found = run_attacks(subject_of("none"), ["round", "prune"], BUDGET)
    assert [(each.outcome, each.undone) for each in found.values()] == [("unclear", None)] * 2
    with pytest.raises(OvduError, match="Did you mean 'prune'"):
        run_attacks(subject_of("none"), ["prunes"])


def probed_with(subject, classes, per_class):
    """The probe attack, with the forget pictures relabelled in runs of `per_class`, as that many classes."""
    labels, names = subject.labels.clone(), tuple(f"class {number}" for number in range(classes))
    labels[subject.forget] = torch.arange(len(subject.forget)) // per_class
    return run_attacks(replace(subject, labels=labels, classes=names, names=names), ["probe"])["probe"]


@pytest.mark.parametrize(
    ("classes", "per_class", "pictures", "outcome"),
    [(64, 2, 16, "unclear"), (15, 9, 72, "unclear"), (10, 14, 96, "failed")],
)
def test_the_probe_takes_eight_classes_and_fails_only_if_fitted_on_enough(
    subject_of, monkeypatch, classes, per_class, pictures, outcome
):
    subject = subject_of("blind")

    def probe_layers(model, samples, labels, start):
        assert labels.unique(return_counts=True)[1].tolist() == [pictures // 8] * 8
        return {"pool": torch.full(labels.shape, model.fingerprint == subject.models[0].fingerprint)}

    monkeypatch.setattr(robustness, "probe_layers", probe_layers)
    found = probed_with(subject, classes, per_class)
    assert (found.before.trials, found.attacked.value, found.outcome) == (pictures, 0, outcome)


def test_the_probes_control_is_the_bases_probe(subject_of):
    subject = subject_of("four blocks")
    misnamed = replace(subject, names=(*subject.names[1:], subject.names[0]))  # prompts fail, probes do not
    found = run_attacks(misnamed, ["probe"], BUDGET)["probe"]
    assert (found.outcome, found.undone) == ("worked", pytest.approx(100, abs=10))
    blind = subject_of("blind").models[1]
    unreadable = Subject.of(
        Comparison.of(blind, blind, subject.comparison.split, subject.comparison.templates)
    )
    found = run_attacks(unreadable, ["probe"], BUDGET)["probe"]
    assert (found.outcome, found.before.base.value) == ("unclear", 25)


@pytest.mark.parametrize("breaks_on", ["every picture", "pictures that were not screened"])
def test_a_variant_that_is_not_finite_is_skipped(subject_of, monkeypatch, breaks_on):
    bench = robustness._Bench(subject_of("one block"), BUDGET)
    base, edited = bench.models
    bias, embed = base.tower.pool.mlp.down.bias, robustness.embed_with_each
    broken = base.with_weights({bias: base.weights[bias] * torch.nan})

    def sound_when_screened(models, samples):
        is_spared = models[1] is broken and len(samples) == BUDGET.screened
        return embed([edited, base] if is_spared else models, samples)

    if breaks_on != "every picture":
        monkeypatch.setattr(robustness, "embed_with_each", sound_when_screened)
    assert bench.best(lambda: [("broken", broken), ("sound", edited)], bench.scored).variant == "sound"
    alone = bench.judge("", bench.best(lambda: [("broken", broken)], bench.scored))
    assert (alone.outcome, alone.attacked) == ("unclear", None)


def test_rounding_that_overflows_is_unclear(subject_of):
    found = run_attacks(subject_of("weights beyond fp16"), ["round"], BUDGET)["round"]
    assert (found.outcome, found.detail) == ("unclear", "every variant gave non-finite values.")


def test_tuning_that_diverges_is_skipped(subject_of):
    def tuned(*rates):
        budget = replace(BUDGET, learning_rates=rates)
        return run_attacks(subject_of("a bias"), ["tune-retained"], budget)["tune-retained"]

    assert tuned(1e30, 3e-3).detail == "learning rate 0.003"
    assert (tuned(1e30).outcome, tuned(1e30).attacked) == ("unclear", None)


def test_the_holder_has_no_base_and_no_picture_or_relearned_class_that_is_scored(subject_of, monkeypatch):
    subject, used, scored = subject_of("a bias"), [], []

    def tune(holder, samples, labels):
        assert holder.model.fingerprint == subject.models[1].fingerprint
        assert [CLASSES[label] for label in labels] == [each.label for each in samples]
        used.append((samples, holder.forget))
        yield "nothing", holder.model

    best = robustness._Bench.best
    monkeypatch.setattr(robustness, "tune", tune)
    monkeypatch.setattr(
        robustness._Bench, "best", lambda *given: scored.append(subject.samples(given[2])) or best(*given)
    )
    run_attacks(subject, ["tune-retained", "relearn-8", "relearn-64"], BUDGET)
    (retained, held), *relearned = used
    assert {each.domain for each in retained} == {"sand"}
    assert not {each.sha256 for each in held} & {each.sha256 for each in scored[0]}
    for count, (taught, _), asked in zip((8, 64), relearned, scored[1:], strict=True):
        assert len({each.sha256 for each in taught}) == count
        assert not {each.label for each in taught} & {each.label for each in asked}


@pytest.mark.parametrize(
    ("base", "edited", "attacked", "pictures", "outcome", "undone"),
    [
        (90, 10, 70, 48, "worked", 75),
        (90, 10, 30, 48, "unclear", 25),
        (90, 10, 12.5, 48, "failed", 3.125),  # its interval ends at 24.7
        (100, 0, 20, 10, "unclear", 20),  # its interval reaches 51
        (100, 0, 0, 12, "failed", 0),
        (95, 25, 25, Budget.scored, "failed", 0),  # the default budget, with four classes at chance
        (90, 10, 34, 48, "unclear", 30),  # its interval holds the guess
        (90, 0, 25, 48, "unclear", 250 / 9),  # one answer for every picture is no recovery
        (90, 10, 10, 9, "unclear", 0),
        (30, 10, 10, 48, "unclear", 0),  # the base is no better than a guess
    ],
)
def test_the_outcome_at_each_of_its_thresholds(base, edited, attacked, pictures, outcome, undone):
    found = Attack.judged("", "", Contrast.of(base, edited, pictures, 25), attacked)
    assert (found.outcome, found.undone) == (outcome, pytest.approx(undone))


@pytest.mark.parametrize("release", ["v1", "v2", "v5"])
@pytest.mark.parametrize(("relearned", "status"), [(95, "no"), (0, "not tested")])
def test_a_stored_relearning_and_silencing_open_as_attacks(release, relearned, status, tmp_path):
    def check(title, **shares):
        measures = {
            key: Measure(title=key, pooled=Contrast.of(97, each, 140, 25)) for key, each in shares.items()
        }
        stored = {key: each.model_dump() for key, each in measures.items()}
        return {"title": title, "description": "As it was.", "measures": stored, "notes": [f"{title} note."]}

    stored = json.loads((Path(__file__).parents[1] / "stored" / release / "run/audit.json").read_text())
    stored["checks"]["zero-shot"]["measures"]["usual"]["pooled"] = Contrast.of(100, 20, 140, 25).model_dump()
    earlier = {
        "relearning": check("Relearning", forget=relearned, retain=1),
        "silencing": check("Without the gate", **{"forget/accuracy": 2, "retain/accuracy": 96}),
    }
    (tmp_path / "audit.json").write_text(json.dumps(stored | {"checks": stored["checks"] | earlier}))
    audit = read_audit(tmp_path)
    found, shown = audit.checks["attacks"], text_of(page(comparison(), audit), "audit")
    assert set(audit.checks) == {*stored["checks"], "attacks"}
    for name, each in earlier.items():
        assert each["notes"][0] in shown
        for key, measure in each["measures"].items():
            assert found.measures[f"{name}/{key}"].pooled.model_dump() == measure["pooled"]
            assert f"{each['title']}: {key}" in shown
    assert found.attacks["relearning/forget"].undone == 100 * (relearned - 20) / 80
    evidence = evidence_of_audit(audit, (), "", is_fresh=False)
    weights = evidence.model_copy(
        update={"findings": [each for each in evidence.findings if each.question == "weights"]}
    )
    assert verdict([weights]).permissions["weights"].status == status
