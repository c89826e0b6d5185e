"""What both sites share, and the pool's own."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from torch.testing import assert_close

import ovdu
from ovdu.commands.job import prepare_job
from ovdu.gate.detector import PIN_MARGIN, ConflictError, Rows, fit_detector, obeying, scores
from ovdu.gate.method import GateSettings, gate
from ovdu.gate.zigzags import zigzag_weights
from ovdu.models.tokens import Tokens
from ovdu.scoring.activations import activations
from ovdu.scoring.embedding import embed
from ovdu.scoring.metrics import FORGOTTEN_BELOW, cosines
from ovdu.scoring.zero_shot import Seen, answer
from tests.tiny import KINDS


@pytest.fixture(scope="module")
def job(data):
    return prepare_job({"data": data, "forget": "ink", "shots": 6, "seen_fraction": 1, "test_per_cell": 10})


def gated(model, job, **settings):
    return gate(model, job.train, job.validation, GateSettings(site="pool", **settings)).apply(model)


def side(job, *, forget):
    return [sample for sample in job.split.test if (sample.domain in job.split.forget) == forget]


def gather(model, samples):
    tokens = Tokens.join(list(activations(model, samples, model.tower.pool_depth)))
    return model.tower.pool.gather(model.weights, tokens)


def overlapping(count, seed):
    features = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    is_forget = torch.arange(count) % 2 == 0
    features[:, 0] += 3 * is_forget
    return Rows(features, is_forget * 2.0 - 1, is_forget * 2.0 - 1, torch.arange(count) // 2 % 8)


def test_a_zigzag_is_zero_then_passes_through_its_corners_then_is_constant():
    knots, corners = torch.tensor([0.1, 0.3, 0.4, 0.9]), torch.arange(8.0).view(4, 2).sin()

    def at(scores):
        return (scores[:, None] - knots).relu() @ zigzag_weights(knots, corners)

    assert not at(torch.tensor([-5, 0.1])).any()
    assert_close(at(knots[1:]), corners[1:])
    assert_close(at(torch.tensor([2.0]))[0], corners[-1])


@pytest.mark.parametrize(("count", "rate"), [(2000, 0.01), (2000, 0.1), (300, 0.02)])
def test_the_false_alarm_rate_holds_on_fresh_pictures(count, rate):
    detector, fresh = fit_detector(overlapping(count, 0), rate).detector, overlapping(40_000, 1)
    fires = scores(detector, fresh.features[fresh.sides < 0]) > 0
    assert rate / 5 < fires.float().mean() < 1.5 * rate


@pytest.mark.parametrize("seed", range(3))
def test_pins_hold_at_little_more_cost_than_a_general_solver_finds(seed):
    rows, pins = overlapping(400, seed), overlapping(400, seed + 10)
    fit = fit_detector(rows, 0.01)
    worst = (pins.sides * scores(fit.detector, pins.features)).argsort()[8:11]
    features, sides = pins.features[worst], pins.sides[worst]
    before, found = scores(fit.detector, rows.features), obeying(fit, rows, features, sides)
    assert (sides * scores(fit.detector, features)).min() < 0 < (sides * scores(found, features)).min()

    def of(detector, features):
        return features.double().numpy() @ detector[:-1] + detector[-1]

    least = minimize(
        lambda detector: np.square(of(detector, rows.features) - before.numpy()).mean(),
        fit.detector.double().numpy(),
        constraints={
            "type": "ineq",
            "fun": lambda detector: sides.numpy() * of(detector, features) - PIN_MARGIN,
        },
    )
    assert np.corrcoef(of(least.x, rows.features), scores(found, rows.features))[0, 1] > 0.999


def test_a_pin_clears_the_threshold_by_its_blur_too():
    rows, pins = overlapping(400, 0), overlapping(400, 10)
    fit = fit_detector(rows, 0.01)
    nearest = scores(fit.detector, pins.features).abs().argsort()[:2]
    features, sides = pins.features[nearest], pins.sides[nearest]
    assert (sides * scores(obeying(fit, rows, features, sides), features)).min() < 0.5
    assert (sides * scores(obeying(fit, rows, features, sides, -0.5 * sides), features)).min() > 0.5


def test_a_few_wrong_labels_leave_the_threshold_in_the_middle_of_a_wide_gap():
    truth = torch.tensor([1.0, -1, -1, -1]).repeat(250)
    features = truth[:, None] + 0.05 * torch.randn(1000, 1, generator=torch.Generator().manual_seed(0))
    sides = truth.index_fill(0, torch.tensor([1, 2, 3]), 1)
    detector = fit_detector(Rows(features, sides, sides, torch.arange(1000) // 125), 0.01).detector
    assert float(-detector[1] / detector[0]) == pytest.approx(0, abs=0.05)


def test_classes_that_stray_far_do_not_lift_the_threshold_over_the_fitted_pictures():
    generator = torch.Generator().manual_seed(0)
    sides, folds = torch.tensor([1.0, -1, -1, -1]).repeat(16), torch.arange(64) // 16
    signal = sides + 1.5 * (folds % 2) + 0.01 * torch.randn(64, generator=generator)
    features = torch.cat([signal[:, None], F.one_hot(folds).float()], 1)
    detector = fit_detector(Rows(features, sides, sides, folds), 0.01).detector
    assert torch.equal(scores(detector, features) > 0, sides > 0)


def test_pins_that_contradict_each_other_are_named():
    rows = overlapping(200, 0)
    with pytest.raises(ConflictError) as conflict:
        obeying(fit_detector(rows, 0.01), rows, rows.features[[0, 1, 1]], torch.tensor([1.0, 1, -1]))
    assert conflict.value.args[0] == [1, 2]


@pytest.mark.parametrize("kind", KINDS)
def test_retained_pictures_get_no_noise_and_forgotten_ones_no_confident_answer(kind, model_of, job):
    model = model_of(kind)
    edited, retain = gated(model, job), side(job, forget=False)
    assert cosines(embed(model, retain), embed(edited, retain)).median() > 0.995
    names, forget = job.train.class_names, side(job, forget=True)
    before, after = (
        answer(Seen(each, forget, embed(each, forget)), names, job.train.templates).confidence
        for each in (model, edited)
    )
    assert after.max() < 0.9
    assert after.median() < before.median() - 0.15


def test_the_noise_covers_scores_above_every_held_out_one(model, job):
    """Scores are higher for the classes that a detector was fitted on. Constant noise would hide nothing."""
    forget = gather(model, side(job, forget=True))
    signal, flooded = (
        each.tower.pool.finish(each.weights, forget).embedding for each in (model, gated(model, job))
    )
    assert flooded.std(0).norm() > 10 * signal.std(0).norm()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_the_gate_holds_in_half_precision_arithmetic(kind, dtype, model_of, job):
    model = model_of(kind)
    edited, gathered = gated(model, job), gather(model, job.split.test)
    rounded = {name: weight.to(dtype) for name, weight in edited.weights.items()}
    halved = edited.tower.pool.finish(rounded, gathered.to(dtype)).embedding
    assert halved.to(dtype).norm(dim=-1).isfinite().all()
    base = embed(model, job.split.test)
    found, wanted = (F.cosine_similarity(each, base) for each in (halved, embed(edited, job.split.test)))
    assert ((found < FORGOTTEN_BELOW) == (wanted < FORGOTTEN_BELOW)).double().mean() > 0.95
    assert found[wanted >= FORGOTTEN_BELOW].quantile(0.05) > 0.98


def test_bfloat16_holds_the_noise_exactly(model, job):
    """Rounded hinges no longer cancel, and what they leave follows the score, which follows the class."""
    edited, mlp = gated(model, job), model.tower.pool.mlp
    tensors, neurons = edited.weights, edited.ledger.gates[0].payload["neurons"]
    for written in (tensors[mlp.up.bias][neurons[2:]], mlp.down.matrix(tensors)[:, neurons[2:]]):
        assert written.any()
        assert torch.equal(written.bfloat16().float(), written)


def test_several_domains_are_forgotten_at_once(model, data):
    job = prepare_job({"data": data, "forget": "ink,neon", "shots": 6, "seen_fraction": 1})
    edited = gated(model, job)
    forget, retain = (
        cosines(embed(model, samples), embed(edited, samples)) < FORGOTTEN_BELOW
        for samples in (side(job, forget=True), side(job, forget=False))
    )
    assert forget.float().mean() > 0.9
    assert not retain.any()


def test_a_second_gate_leaves_the_first_as_it_was(model, data):
    def job_of(forget, *domains):
        folders = {domain: data / domain for domain in domains}
        return prepare_job({"data": folders, "forget": forget})

    first, second = job_of("ink", "ink", "sand"), job_of("neon", "neon", "sand")
    twice = gated(gated(model, first), second)
    for each in (first, second):
        forget = side(each, forget=True)
        assert (cosines(embed(model, forget), embed(twice, forget)) < FORGOTTEN_BELOW).all()


def test_training_that_would_disturb_a_gate_is_refused(model, job, data, tmp_path):
    with pytest.raises(ovdu.OvduError, match="would release what it forgets"):
        ovdu.unlearn(data, forget="neon", out=tmp_path / "run", model=gated(model, job), method="tms")


def test_one_seed_gives_one_gate_and_another_seed_another(model, job):
    other = replace(job, train=replace(job.train, seed=1))
    assert gated(model, job).fingerprint == gated(model, job).fingerprint != gated(model, other).fingerprint


def test_a_rate_that_the_sample_cannot_support_is_warned_of(model, job, warned):
    gated(model, job, false_alarm_percent=10)
    assert not any("cannot vouch" in message for message in warned)
    gated(model, job, false_alarm_percent=1)
    assert any("cannot vouch" in message and "299" in message for message in warned)


def test_too_few_pictures_are_refused(model, data):
    with pytest.raises(ovdu.OvduError, match="the gate has 2 to forget"):
        gated(model, prepare_job({"data": data, "forget": "ink", "shots": 1}))


def test_folders_that_cannot_be_told_apart_give_figures_and_no_checkpoint(model, data, tmp_path):
    for index, picture in enumerate(sorted((data / "ink").rglob("*.png"))):
        twin = tmp_path / "data" / ("odd" if index % 2 else "even") / f"{index}.png"
        twin.parent.mkdir(parents=True, exist_ok=True)
        twin.write_bytes(picture.read_bytes())
    with pytest.raises(ovdu.OvduError, match=r"No detector tells .* misses \d+%"):
        ovdu.unlearn(tmp_path / "data", forget="odd", out=tmp_path / "run", model=model, site="pool")
    assert not (tmp_path / "run").exists()
