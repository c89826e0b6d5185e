from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import ovdu
from ovdu.commands.job import prepare_job
from ovdu.methods.gate.detector import fit_detector
from ovdu.methods.gate.method import GateSettings, gate
from ovdu.methods.gate.zigzags import free_neurons, least_used_neurons, write_gate, zigzag_weights
from ovdu.models.tokens import Tokens
from ovdu.scoring.activations import activations
from ovdu.scoring.embedding import embed
from ovdu.scoring.metrics import FORGOTTEN_BELOW, cosines
from ovdu.scoring.zero_shot import answer
from tests.tiny import KINDS


@pytest.fixture(scope="module")
def job(data):
    return prepare_job({"data": data, "forget": "ink", "shots": 6, "seen_fraction": 1, "test_per_cell": 10})


def gated(model, job, **settings):
    return gate(model, job.train, job.validation, GateSettings(**settings)).apply(model)


def side(job, *, forget):
    return [sample for sample in job.split.test if (sample.domain in job.split.forget) == forget]


def gather(model, samples):
    tokens = Tokens.join(list(activations(model, samples, model.tower.pool_depth)))
    return model.tower.pool.gather(model.weights, tokens)


def overlapping(count, seed):
    features = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    is_forget = torch.arange(count) % 2 == 0
    features[:, 0] += 3 * is_forget
    return features, is_forget


def test_a_zigzag_is_zero_then_passes_through_its_corners_then_is_constant():
    knots, corners = torch.tensor([0.1, 0.3, 0.4, 0.9]), torch.arange(8.0).view(4, 2).sin()

    def at(scores):
        return (scores[:, None] - knots).relu() @ zigzag_weights(knots, corners)

    assert not at(torch.tensor([-5, 0.1])).any()
    assert_close(at(knots[1:]), corners[1:])
    assert_close(at(torch.tensor([2.0]))[0], corners[-1])


@pytest.mark.parametrize(("count", "rate"), [(2000, 0.01), (2000, 0.1), (300, 0.02)])
def test_the_false_alarm_rate_holds_on_fresh_pictures(count, rate):
    detector = fit_detector(*overlapping(count, 0), torch.arange(count) // 2 % 8, rate)
    features, is_forget = overlapping(40_000, 1)
    fires = features[~is_forget] @ detector.direction + detector.offset > 0
    assert rate / 5 < fires.float().mean() < 1.5 * rate


@pytest.mark.parametrize("kind", KINDS)
def test_retained_pictures_get_no_noise_and_forgotten_ones_no_confident_answer(kind, model_of, job):
    model = model_of(kind)
    edited, retain = gated(model, job), side(job, forget=False)
    assert cosines(embed(model, retain), embed(edited, retain)).median() > 0.995
    names = job.train.class_names
    before, after = (
        answer(each, embed(each, side(job, forget=True)), names, job.train.templates).confidence
        for each in (model, edited)
    )
    assert after.max() < 0.9
    assert after.median() < before.median() - 0.15


def test_the_noise_covers_scores_above_every_held_out_one(model, job):
    """Scores are higher for the classes that a detector was fitted on. Constant noise would hide nothing."""
    gathered, pool = gather(model, job.train.samples), model.tower.pool
    features = pool.mlp.norm(model.weights, gathered)
    detector = fit_detector(features, job.train.is_forget, job.train.labels, 0.01)
    detector = replace(detector, held_out_scores=detector.held_out_scores / 10)
    neurons = least_used_neurons(model, gathered, 128)
    silent = free_neurons(model, gathered, neurons)
    noisy = write_gate(model, gathered, neurons, detector, torch.Generator().manual_seed(0))
    forget = gathered[job.train.is_forget]
    signal, flooded = (pool.finish({**model.weights, **each}, forget).embedding for each in (silent, noisy))
    assert flooded.std(0).norm() > 10 * signal.std(0).norm()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_the_gate_holds_in_half_precision_arithmetic(kind, dtype, model_of, job):
    model = model_of(kind)
    edited, gathered = gated(model, job), gather(model, job.split.test)
    rounded = {name: weight.to(dtype) for name, weight in edited.weights.items()}
    halved = edited.tower.pool.finish(rounded, gathered.to(dtype)).embedding
    assert halved.to(dtype).norm(dim=-1).isfinite().all()
    assert F.cosine_similarity(halved, embed(edited, job.split.test)).quantile(0.05) > 0.98


def test_bfloat16_holds_the_noise_exactly(model, job):
    """Rounded hinges no longer cancel, and what they leave follows the score, which follows the class."""
    gathered, mlp = gather(model, job.train.samples), model.tower.pool.mlp
    detector = fit_detector(mlp.norm(model.weights, gathered), job.train.is_forget, job.train.labels, 0.01)
    neurons = least_used_neurons(model, gathered, 128)
    tensors = write_gate(model, gathered, neurons, detector, torch.Generator().manual_seed(0))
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
        ovdu.unlearn(tmp_path / "data", forget="odd", out=tmp_path / "run", model=model)
    assert not (tmp_path / "run").exists()
