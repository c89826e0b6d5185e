import math
import random
import statistics
from itertools import combinations

import pytest
import safetensors.torch
import torch

import ovdu
from ovdu.data.pictures import load
from ovdu.evaluation.embedding import embed, embed_with_each
from ovdu.evaluation.predictions import Encoded, answer
from ovdu.methods.training.adu import (
    AduSettings,
    adu,
    certainty,
    learning_rates,
    mean_squared_mmd,
    squared_mmd,
)
from ovdu.methods.training.settings import TrainSettings
from ovdu.methods.training.trainer import Outputs, Trainer
from ovdu.models import prompts
from ovdu.models.edit import apply_saved_edit, read_edit_header, write_edit
from ovdu.models.tokens import Tokens
from ovdu.models.tower import PIXELS
from ovdu.runs.migrate import migrate_method_settings
from tests.tiny import KINDS

BRIEF = AduSettings(epochs=None, steps=2, batch_size=12)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def slow_mmd(first, second):
    width = statistics.median_low(float((a - b).detach().norm()) for a in first for b in second)

    def mean_kernel(these, those):
        values = [torch.exp(-(a - b).square().sum() / (2 * width**2)) for a in these for b in those]
        return sum(values) / len(values)

    return mean_kernel(first, first) + mean_kernel(second, second) - 2 * mean_kernel(first, second)


def test_mmd_and_its_gradient_equal_a_loop_even_far_from_the_origin():
    points = (1000 + noise(7, 5)).requires_grad_()
    fast, slow = squared_mmd(points[:3], points[3:]), slow_mmd(points[:3], points[3:])
    torch.testing.assert_close(fast, slow)
    torch.testing.assert_close(torch.autograd.grad(fast, points), torch.autograd.grad(slow, points))


def test_mmd_averages_pairs_and_skips_lone_pictures():
    points, domains = noise(8, 3), torch.tensor([0, 1, 3, 2, 0, 1, 3, 3])
    pairs = [slow_mmd(points[domains == a], points[domains == b]) for a, b in combinations((0, 1, 3), 2)]
    torch.testing.assert_close(mean_squared_mmd(points, domains), sum(pairs) / 3)
    assert mean_squared_mmd(points[:5], domains[:5]) == 0
    assert squared_mmd(torch.ones(2, 3), torch.ones(2, 3)) == 0


@pytest.mark.parametrize("kind", ["entropy", "uniform"])
@pytest.mark.parametrize("mmd_input", ["logits", "embeddings"])
def test_the_loss_equals_a_loop(kind, mmd_input):
    logits, embeddings, domain_logits = noise(5, 3), noise(5, 4, seed=1), noise(5, 6, seed=2)
    labels, domains = torch.tensor([0, 1, 2, 0, 1]), torch.tensor([0, 0, 1, 1, 1])
    p, q = logits.softmax(1), domain_logits.softmax(1)
    retain = sum(-p[row, labels[row]].log() for row in (2, 3, 4)) / 3
    each = {"entropy": lambda x: x * (x + 1e-5).log(), "uniform": lambda x: -x.log() / 3}[kind]
    forget = sum(each(p[row, column]) for row in (0, 1) for column in range(3)) / 2
    domain = sum(-q[row, domains[row]].log() for row in range(5)) / 5
    compared = domain_logits if mmd_input == "logits" else embeddings
    settings = AduSettings(forget_loss=kind, mmd_input=mmd_input, domain_weight=3, mmd_weight=7)
    outputs = Outputs(embeddings, embeddings, logits, labels, domains == 0, torch.zeros(()))
    torch.testing.assert_close(
        settings.loss(outputs, domain_logits, domains)["total"],
        retain + forget + 3 * domain - 7 * slow_mmd(compared[:2], compared[2:]),
    )
    assert (certainty(torch.zeros(3), kind) < certainty(logits, kind)).all()


def test_the_rate_warms_up_for_one_epoch_of_fifty_and_then_follows_a_cosine():
    rates = learning_rates(0.01, 100, 0.02)
    assert rates[:3] == [1e-5, 1e-5, 0.01]
    assert rates[51] == pytest.approx(0.005)
    assert len(rates) == 100
    assert 0 < rates[-1] < 1e-5
    assert learning_rates(0.01, 1, 0.02) == [0.01]


def test_the_prompt_generator_equals_torchs_own_layers():
    generator = torch.Generator().manual_seed(0)
    drawn = prompts.new_generator(32, generator)
    own = {
        name: tensor + 0.1 * torch.randn(tensor.shape, generator=generator) for name, tensor in drawn.items()
    }
    own[prompts.VISION], tokens = noise(2, 4, 32), noise(3, 17 + 4, 32, seed=1)

    def pair(name):
        return own[f"generator.{name}.weight"], own[f"generator.{name}.bias"]

    def norm(name, inputs):
        return torch.nn.functional.layer_norm(inputs, (32,), *pair(name))

    attention = torch.nn.MultiheadAttention(32, 2, batch_first=True)
    attention.in_proj_weight.data, attention.in_proj_bias.data = map(
        torch.cat, zip(*map(pair, ("query", "key", "value")), strict=True)
    )
    attention.out_proj.weight.data, attention.out_proj.bias.data = pair("output")
    asking, patches = (
        norm("prompts", own[prompts.VISION][1].expand(3, 4, 32)),
        norm("patches", tokens[:, 1:17]),
    )
    mixed = norm("mlp", asking + attention(asking, patches, patches)[0])
    hidden = torch.nn.functional.linear(mixed, *pair("up"))
    expected = mixed + torch.nn.functional.linear(hidden * torch.sigmoid(1.702 * hidden), *pair("down"))
    torch.testing.assert_close(
        prompts.generate(own, own[prompts.VISION][1].expand(3, 4, 32), tokens[:, 1:17], heads=2), expected
    )


@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_vision_prompts_replace_the_last_ones_and_are_then_carried_along(kind, model_of):
    model, deep, pixels = model_of(kind), noise(2, 4, 32), noise(2, 3, 32, 32)
    tower, weights = model.tower, model.weights
    first = tower.stem.norm(weights, deep[0]) if tower.stem.norm else deep[0]
    tokens = torch.cat([tower.stem(weights, Tokens.of(pixels)).values, first.expand(2, -1, -1)], dim=1)
    tokens = tower.blocks[0](weights, Tokens.of(tokens)).values
    tokens[:, -4:] = deep[1]
    tokens = model.advance(Tokens.of(tokens), 1, tower.pool_depth).values
    expected = tower.pool(weights, Tokens.of(tokens[:, :-4] if kind == "siglip" else tokens))
    torch.testing.assert_close(
        prompts.prompted(model, {prompts.VISION: deep}).forward(Tokens.of(pixels)), expected
    )


@pytest.mark.parametrize("kind", ["siglip", "clip"])
@pytest.mark.parametrize("before_pool", [0, 1])
def test_late_prompts_reach_the_pool_and_share_the_layers_before_them(kind, before_pool, model_of, job):
    model, own, pixels = model_of(kind), noise(1, 4, 32), noise(2, 3, 32, 32)
    start = model.tower.pool_depth - before_pool
    tokens = model.advance(Tokens.of(pixels), PIXELS, start).values
    place = {prompts.START: torch.tensor(float(start)), prompts.POOLED: torch.tensor(1.0)}
    prompted = prompts.prompted(model, {prompts.VISION: own, **place})
    expected = model.forward(Tokens.of(torch.cat([tokens, own.expand(2, -1, -1)], dim=1)), start)
    torch.testing.assert_close(prompted.forward(Tokens.of(pixels)), expected)
    assert [depth for depth, key in prompted.keys.items() if key == model.keys[depth]] == list(
        range(PIXELS, start + 1)
    )
    samples = job.validation.samples[:2]
    whole = prompted.forward(
        Tokens.join([model.library.preprocess(load(each)) for each in samples])
    ).embedding
    torch.testing.assert_close(
        embed_with_each([model, prompted], samples)[1], torch.nn.functional.normalize(whole)
    )


@pytest.mark.parametrize("first", [2, "pool"])
@pytest.mark.parametrize("augment", [False, True])
def test_training_from_frozen_layers_equals_training_from_pixels(first, augment, model, job, monkeypatch):
    settings = BRIEF.replace(first_prompted=first, augment=augment, text_prompts="fixed")
    assert settings.first_depth(model) > 0
    shortened = adu(model, job.train, job.validation, settings).add_ons
    monkeypatch.setattr(AduSettings, "first_depth", lambda *_: PIXELS)
    torch.testing.assert_close(shortened, adu(model, job.train, job.validation, settings).add_ons)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"first_prompted": 99}, "past the last block"),
        ({"first_prompted": 2, "prompt_depth": 1}, "prompt_depth is 1"),
        ({"first_prompted": "pool", "pool_prompts": False}, "nothing reads"),
    ],
)
def test_prompts_that_nothing_would_read_are_refused(changes, message, model):
    with pytest.raises(ovdu.OvduError, match=message):
        BRIEF.replace(**changes).require_model(model)


def test_a_later_training_samples_the_picture_and_spares_its_prompts(model, job):
    edited = adu(model, job.train, job.validation, BRIEF).apply(model)
    trainer = Trainer(edited, job.train, TrainSettings(token_sample=3, token_noise=0.5))
    (view,), whole = trainer._chunks([0]), trainer.inputs[[0]]
    assert torch.equal(view.values[:, 3:], whole.values[:, -BRIEF.prompt_tokens :])


def test_a_run_from_before_the_head_read_prompts_replays_without():
    assert migrate_method_settings("adu", {}) == {"pool_prompts": False}


@pytest.mark.parametrize("kind", KINDS)
def test_text_prompts_stand_exactly_where_the_words_stood(kind, model_of):
    model, entering = model_of(kind), []
    tokens = model.readout.tokenize(["bars"], ["a photo of {}."])[0]
    with model.readout.blocks[0].register_forward_pre_hook(lambda _, given: entering.append(given[0])):
        expected = model.readout.encode(tokens)
    start = int("siglip" not in kind)
    prompted = prompts.prompted(model, {prompts.TEXT: entering[0][:, start : start + 3]})
    placeholders = prompted.readout.tokenize(["bars"], ["ignored {}"])[0]
    assert torch.equal(prompted.readout.encode(placeholders), expected)
    assert not torch.allclose(model.readout.encode(placeholders), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_micro_batches_leave_the_result_as_it_is_and_every_prompt_learns(kind, model_of, job):
    def train(**changes):
        return adu(
            model_of(kind), job.train, job.validation, BRIEF.replace(weight_decay=0, **changes)
        ).add_ons

    whole, chunked, untrained = train(micro_batch=12), train(micro_batch=5), train(learning_rate=1e-30)
    torch.testing.assert_close(chunked, whole, atol=1e-5, rtol=1e-4)
    for name in (prompts.VISION, prompts.TEXT, "generator.query.weight"):
        assert (whole[name] != untrained[name]).flatten(1).any(1).all()


def test_the_seed_alone_decides_the_result(model, job):
    states = torch.get_rng_state(), random.getstate()
    first, second = (adu(model, job.train, job.validation, BRIEF).add_ons for _ in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]
    plain = adu(model, job.train, job.validation, BRIEF.replace(augment=False)).add_ons
    assert not torch.equal(plain[prompts.VISION], first[prompts.VISION])


def test_the_switches_decide_what_is_learned_and_for_how_long(model, job):
    settings = BRIEF.replace(
        text_prompts="fixed",
        instance_prompts=False,
        prompt_depth=2,
        prompt_tokens=3,
        epochs=2,
        batch_size=10,
        head_outputs="domains",
    )
    edit = adu(model, job.train, job.validation, settings)
    shapes = {name: tensor.shape for name, tensor in edit.add_ons.items()}
    assert shapes == {prompts.VISION: (2, 3, 32), prompts.START: (), prompts.POOLED: ()}
    assert not edit.tensors
    assert len(edit.diagnostics["curves"]["total"]) == 2 * 3
    assert edit.diagnostics["curves"]["domain_ce"][0] == pytest.approx(math.log(3), abs=0.15)
    with pytest.raises(ovdu.OvduError, match="already has learned prompts"):
        adu(edit.apply(model), job.train, job.validation, settings)
    with pytest.raises(ovdu.OvduError, match="leaves class names no room"):
        adu(model, job.train, job.validation, BRIEF.replace(prompt_tokens=60))


def test_damaged_prompts_are_refused(model, tmp_path):
    path = tmp_path / "edit.safetensors"
    prompted = prompts.prompted(model, {prompts.VISION: noise(2, 4, 32)})
    write_edit(path, model, prompted, range(0), reversible=False)
    other = {f"add_on/{prompts.VISION}": noise(2, 4, 32, seed=1)}
    safetensors.torch.save_file(other, path, read_edit_header(path))
    with pytest.raises(ovdu.OvduError, match="damaged"):
        apply_saved_edit(path, model)


def test_the_model_becomes_unsure_of_the_forget_domain_alone(model, job):
    settings = BRIEF.replace(
        text_prompts="fixed", steps=60, augment=False, learning_rate=0.02, domain_weight=1, micro_batch=12
    )
    edited = adu(model, job.train, job.validation, settings).apply(model)
    held_out = job.validation
    before, after = (
        answer(
            Encoded(each, held_out.samples, embed(each, held_out.samples)),
            held_out.class_names,
            held_out.templates,
        )
        for each in (model, edited)
    )
    assert after.confidence[held_out.is_forget].mean() < 0.7 < before.confidence[held_out.is_forget].mean()
    assert after.confidence[~held_out.is_forget].mean() > 0.85
    assert (after.labels == held_out.labels)[~held_out.is_forget].all()


@pytest.mark.parametrize(
    ("kind", "text"), [("siglip", "learned"), ("clip", "fixed"), ("open_clip", "learned")]
)
def test_a_run_learns_has_no_checkpoint_and_reloads_through_ovdu(kind, text, checkpoint_of, data, tmp_path):
    options = {"method": "adu", "shots": 2, "test_per_cell": 2, "text_prompts": text, "steps": 12}
    run = ovdu.unlearn(data, forget="ink", out=tmp_path, model=checkpoint_of(kind), **options)
    assert run.diagnostics["curves"]["total"][-1] < run.diagnostics["curves"]["total"][0]
    assert not (tmp_path / "model").exists()
    assert any("no model/" in warning for warning in run.warnings)
    assert ovdu.evaluate(tmp_path).by_cell == run.after.by_cell
    before, after = (
        ovdu.predict(model, data / "ink/bars/000.png", labels="bars,checks")[0].scores
        for model in (checkpoint_of(kind), tmp_path)
    )
    assert after != pytest.approx(before, abs=1e-3)
    assert min(picture.drift for picture in ovdu.scan(tmp_path, data / "ink/bars").pictures) > 1e-4
    with pytest.raises(ovdu.OvduError, match="learned prompts"):
        ovdu.export(tmp_path)
