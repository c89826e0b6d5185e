from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from ovdu.commands.job import prepare_job
from ovdu.errors import OvduError
from ovdu.methods.training import batches, fisher
from ovdu.methods.training.tms import NegGradSettings, TmsSettings, tms
from ovdu.methods.training.trainer import Outputs, Trainer, fine_tune, in_chunks
from ovdu.models.tokens import Tokens
from tests.plain import load_plain
from tests.tiny import KINDS, RECIPE

QUICK = TmsSettings(**RECIPE | {"steps": 2}, cap_each=False)


def gradients(model, train, settings):
    trainer = Trainer(model, train, settings)
    trainer.prepare()
    weights = trainer.trainable_copies()
    total = settings.loss(trainer.forward(model.with_weights(weights), trainer.batches[0]))["total"]
    found = torch.autograd.grad(total, list(weights.values()), materialize_grads=True)
    return {"total": total, **dict(zip(weights, found, strict=True))}


@pytest.mark.parametrize("layers", [2, "all"])
@pytest.mark.parametrize("kind", KINDS)
def test_micro_batches_keep_the_whole_batchs_gradient(kind, layers, model_of, job):
    whole, ragged = (
        gradients(model_of(kind), job.train, QUICK.replace(layers=layers, micro_batch=size))
        for size in (64, 5)
    )
    assert_close(ragged, whole, atol=1e-5, rtol=1e-3)


def test_products_are_computed_again_only_for_chunks_beyond_the_memory_budget():
    weight, bias = torch.ones(4, 4, requires_grad=True), torch.ones(4)
    chunks = torch.ones(4, 2, 4).unbind()

    def computed_again(saved_bytes):
        outputs = in_chunks(lambda chunk: F.linear(chunk, weight, bias).sin(), chunks, saved_bytes)
        with FlopCounterMode(display=False) as counter:
            torch.stack(outputs).sum().backward()
        return counter.get_flop_counts()["Global"].get(torch.ops.aten.addmm, 0) / (2 * 2 * 4 * 4)

    assert [computed_again(count * chunks[0].nbytes) for count in (0, 1, 3)] == [3, 2, 0]


@pytest.mark.parametrize("kind", ["siglip", "open_clip"])
def test_training_from_cached_inputs_follows_a_plain_loop(kind, model_of, checkpoint_of, job):
    train, plain = job.train, load_plain(checkpoint_of(kind))
    settings = NegGradSettings(**RECIPE | {"layers": 2, "steps": 4, "batch_size": 12, "learning_rate": 1e-4})
    trainer = Trainer(model_of(kind), train, settings)
    edit = trainer.minimise(settings.loss)

    base, text = plain.embed(train.samples).detach(), plain.text(train.class_names).detach()
    weights = [plain.module.get_parameter(name) for name in trainer.names]
    optimiser = torch.optim.AdamW(weights, settings.learning_rate, weight_decay=settings.weight_decay)
    curve = []
    for batch in trainer.batches:
        unit, is_forget = plain.embed([train.samples[index] for index in batch]), train.is_forget[batch]
        logits = plain.module.logit_scale.exp() * unit @ text.T
        anchor = settings.anchor * (1 - (unit * base[batch]).sum(1))[~is_forget].mean()
        total = (
            settings.loss(Outputs(unit, unit, logits, train.labels[batch], is_forget, anchor))["total"]
            + anchor
        )
        optimiser.zero_grad()
        total.backward()
        optimiser.step()
        curve.append(total.item())
    assert edit.diagnostics["curves"]["total"] == pytest.approx(curve, abs=1e-4)
    assert_close(
        edit.apply(model_of(kind)).forward(Tokens.of(plain.pixels(train.samples))).embedding,
        plain.encode_images(plain.pixels(train.samples)),
        atol=1e-3,
        rtol=1e-3,
    )


def test_a_perturbed_picture_is_some_of_its_own_tokens_moved_one_way():
    values = torch.randn(3, 20, 512, generator=torch.Generator().manual_seed(0))
    values *= torch.arange(1, 21)[:, None]
    plain, moved = (
        batches.perturbed(Tokens.of(values), 5, noise, torch.Generator().manual_seed(1)).values
        for noise in (0, 0.5)
    )
    places = (plain[:, :, None] == values[:, None]).all(-1).nonzero()[:, 2].view(3, 5)
    assert all(own[0] == 0 and len(set(own)) == 5 for own in places.tolist())
    assert len(places.unique(dim=0)) == 3
    ways = (moved - plain) / plain.std(-1, keepdim=True)
    assert ways.std(1).max() < 1e-4 < ways.std(0).mean()
    assert float(ways.std()) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("view", [{"token_sample": 4, "token_noise": 0.5}, {"augment": True}])
def test_the_anchor_holds_a_perturbed_picture_where_the_base_puts_that_view(view, model, job):
    trainer = Trainer(model, job.train, QUICK.replace(**view))
    trainer.prepare()
    first, again = (trainer.forward(model, trainer.batches[0]) for _ in range(2))
    assert torch.equal(first.embeddings, again.embeddings)
    assert abs(float(first.anchor)) < 1e-4
    plain = Trainer(model, job.train, QUICK.replace(anchor=0, token_sample=None))
    unperturbed = plain.forward(model, trainer.batches[0])
    assert torch.cosine_similarity(first.embeddings, unperturbed.embeddings).mean() < 0.99


def test_each_step_has_another_crop_and_the_seed_decides_them(model, job):
    def crops(seed, batch):
        settings, found = QUICK.replace(augment=True, layers="all", steps=8, anchor=0), []
        trainer = Trainer(model, replace(job.train, seed=seed), settings)
        trainer.run(lambda _: found.append(trainer.inputs[batch].values[-1]) or {})
        return torch.stack(found)

    first = crops(0, [0])
    assert first.unique(dim=0).shape == (8, 3, 32, 32)
    assert first.equal(crops(0, [1, 0]))
    assert not first.equal(crops(1, [0]))


@pytest.mark.parametrize("kind", KINDS)
def test_crops_pass_through_the_frozen_layers(kind, model_of, job):
    whole, last = (
        Trainer(model_of(kind), job.train, QUICK.replace(augment=True, layers=layers, token_sample=None))
        for layers in ("all", 1)
    )
    assert_close(*(each.forward(each.model, [0, 1]).embeddings for each in (whole, last)))


def test_the_fisher_of_crops_is_cached_apart_from_that_of_whole_pictures_and_other_seeds(model, job):
    def fisher_of(augment, seed):
        settings = QUICK.replace(augment=augment)
        return fisher._fisher(Trainer(model, replace(job.train, seed=seed), settings), [0, 1], settings)

    cropped = fisher_of(True, 0)
    assert_close(cropped, fisher_of(True, 0), atol=0, rtol=0)
    for other in (fisher_of(False, 0), fisher_of(True, 1)):
        assert not all(other[name].equal(cropped[name]) for name in cropped)


@pytest.mark.parametrize(("kind", "noise"), [("siglip", 0.5), ("open_clip", 1)])
def test_auto_follows_the_tower_and_leaves_what_was_given(kind, noise, model_of):
    settings = TmsSettings(anchor=7, token_sample=None).for_model(model_of(kind))
    assert (settings.anchor, settings.token_sample, settings.token_noise) == (7, None, noise)
    assert settings.cap_each is (kind == "open_clip")


def test_the_edit_is_the_scaled_mean_of_the_last_steps_and_stays_in_the_mask(model, job):
    def edit(**changes):
        return tms(model, job.train, job.validation, QUICK.replace(**changes)).tensors

    fifth, sixth = (edit(steps=steps, averaged_share=0, edit_scale=1) for steps in (5, 6))
    for name, found in edit(steps=6, averaged_share=1 / 3, edit_scale=0.5).items():
        base = model.weights[name]
        assert_close(found, base + 0.5 * ((fifth[name] + sixth[name]) / 2 - base))
        outside = (fifth[name] == base) & (sixth[name] == base)
        assert torch.equal(found[outside], base[outside])


def test_one_edit_whatever_is_cached_or_held(model, job, empty_cache, monkeypatch):
    def edit():
        return tms(model, job.train, job.validation, QUICK).tensors

    cold, warm = edit(), edit()
    monkeypatch.setattr(batches, "_HELD_BYTES", 0)
    from_disk = edit()
    monkeypatch.setenv("OVDU_CACHE", "off")
    for other in (warm, from_disk, edit()):
        assert_close(other, cold, atol=0, rtol=0)


def test_fisher_is_reused_for_other_losses_and_forget_domains_alone(model, data, empty_cache, monkeypatch):
    calls, compute = [], fisher.diagonal_fisher
    monkeypatch.setattr(fisher, "diagonal_fisher", lambda *a, **k: calls.append(1) or compute(*a, **k))

    def computes(model=model, split=(), **changes):
        calls.clear()
        job = prepare_job({"data": data, "forget": "ink", "shots": 2, "test_per_cell": 1, **dict(split)})
        tms(model, job.train, job.validation, QUICK.replace(**changes))
        return bool(calls)

    name = model.tower.pool.mlp.down.bias
    assert computes()
    assert not computes(lambda_pref=5, tau=0.1, learning_rate=1e-4)
    assert not computes(split={"forget": "neon"})
    assert computes(layers=2)
    assert computes(fisher_unit_norm=not QUICK.fisher_unit_norm)
    assert computes(split={"shots": 3})
    assert computes(split={"templates": "the {}"})
    assert computes(model.with_weights({name: model.weights[name] + 0.01}))


@pytest.mark.parametrize("micro_batch", [64, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_bfloat16_training_keeps_fp32_weights_and_nearly_the_gradient(kind, micro_batch, model_of, job):
    model, settings = model_of(kind), QUICK.replace(layers=2, micro_batch=micro_batch)
    full, half = (
        gradients(model, job.train, settings.replace(precision=name)) for name in ("float32", "bfloat16")
    )
    name = model.tower.blocks[-1].mlp.down.weight
    assert half[name].dtype == torch.float32
    assert not half[name].equal(full[name])
    assert F.cosine_similarity(full[name].flatten(), half[name].flatten(), dim=0) > 0.99


def test_a_non_finite_loss_names_the_step_and_the_remedy(model, job):
    with pytest.raises(OvduError, match=r"became -?inf at step 1.*learning rate"):
        fine_tune(model, job.train, QUICK, lambda outputs: {"total": outputs.logits.sum() / 0})


def test_running_out_of_memory_names_the_setting_to_lower(model, job):
    with pytest.raises(OvduError, match=r"Out of memory\. Lower micro_batch"):
        fine_tune(model, job.train, QUICK, lambda outputs: {"total": torch.empty(2**60, dtype=torch.uint8)})


def test_another_failure_is_not_blamed_on_memory(model, job):
    with pytest.raises(RuntimeError, match="size"):
        fine_tune(model, job.train, QUICK, lambda outputs: {"total": torch.ones(2) + torch.ones(3)})
