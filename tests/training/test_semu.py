from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import ovdu
from ovdu.evaluation.embedding import activations
from ovdu.methods.training.fisher import forget_gradient
from ovdu.methods.training.semu import (
    SemuSettings,
    epochs_without_gain,
    project_out,
    semu,
    top_subspace,
    wrong_labels,
)
from ovdu.methods.training.trainer import Trainer
from ovdu.models.parts import Linear

BRIEF = {"layers": 1, "steps": 3, "batch_size": 12, "anchor": 0, "learning_rate": 0.01}


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("squared_norm", [True, False])
def test_projection_equals_a_loop_and_is_orthogonal_only_with_the_square(squared_norm):
    gradient, weight = random(3, 4), random(3, 4, seed=1)
    product = sum(g * w for g, w in zip(gradient.flatten(), weight.flatten(), strict=True))
    length = sum(w * w for w in weight.flatten()) ** 0.5
    projected = project_out(gradient, weight, squared_norm=squared_norm)
    torch.testing.assert_close(projected, gradient - product / length ** (1 + squared_norm) * weight)
    assert (abs((projected * weight).sum()) < 1e-5) == squared_norm


@pytest.mark.parametrize(("threshold", "rank"), [(0.1, 1), (0.8, 1), (0.9, 2), (0.97, 3), (1, 4)])
def test_the_rank_counts_the_singular_values_that_stay_within_the_threshold(threshold, rank):
    gradient = torch.diag(torch.tensor([2.0, 4, 1, 3]))  # explained: 16, 25, 29 and 30 of 30
    left, core, right = top_subspace(gradient[None], threshold)
    assert torch.equal(core, torch.zeros(1, rank, rank))
    torch.testing.assert_close(
        (left @ left.mT @ gradient @ right.mT @ right)[0], gradient * (gradient > 4 - rank)
    )


@pytest.mark.parametrize(("asked", "rank"), [(3, 3), (9, 4)])
def test_a_rank_that_is_asked_for_overrules_the_threshold(asked, rank):
    assert top_subspace(torch.eye(4)[None], 0.1, asked).core.shape == (1, rank, rank)


def test_a_stack_shares_its_largest_rank_and_a_zero_gradient_has_rank_one():
    stack = torch.stack([torch.diag(torch.tensor([9.0, 0.1, 0.1, 0.1])), torch.eye(4), torch.zeros(4, 4)])
    assert top_subspace(stack, 0.8).core.shape == (3, 3, 3)
    assert top_subspace(stack[2:], 0.8).core.shape == (1, 1, 1)


def test_a_right_draw_moves_to_the_next_class():
    drawn = wrong_labels(torch.full((8000,), 3), 4, torch.Generator().manual_seed(0))
    assert (drawn.bincount(minlength=4) / 8000).tolist() == pytest.approx([0.5, 0.25, 0.25, 0], abs=0.02)


def test_small_gains_do_not_count_until_they_add_up():
    assert epochs_without_gain([50]) == 0
    assert epochs_without_gain([50, 60, 60.005, 55]) == 2
    assert epochs_without_gain([50, 50.006, 50.012]) == 0


def test_the_forget_gradient_equals_a_loop_over_pictures(model, job):
    trainer = Trainer(model, job.train, SemuSettings(**BRIEF, micro_batch=3))
    weights = trainer.trainable_copies()
    tokens = activations(model, job.train.samples, trainer.depth)
    for picture, label, is_forget in zip(tokens, job.train.labels, job.train.is_forget, strict=True):
        if is_forget:
            embedding = model.with_weights(weights).forward(picture, trainer.depth).embedding[0]
            logits = model.text.log_scale.exp() * F.normalize(embedding, dim=0) @ trainer.text.T
            F.cross_entropy(logits.double(), label).backward()
    largest = max(float(weight.grad.abs().max()) for weight in weights.values())
    for name, found in forget_gradient(trainer).items():
        torch.testing.assert_close(found / largest, weights[name].grad / largest, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", ["siglip", "open_clip"])
def test_every_matrix_and_nothing_else_changes_within_its_rank(kind, model_of, job):
    model = model_of(kind)
    edit = semu(model, job.train, job.validation, SemuSettings(**BRIEF | {"layers": "all"}))
    layers = [part for layer in model.tower.layers().values() for part in layer.parts()]
    layers = [part for part in layers if isinstance(part, Linear)]
    assert set(edit.tensors) == {layer.weight for layer in layers}
    for layer in layers:
        change = (layer.matrix(edit.tensors) - layer.matrix(model.weights)).detach()
        rank = edit.diagnostics["ranks"][f"{layer.weight}[{layer.share[0]}]"]
        assert change.any()
        for matrix in change.chunk(3 if layer == model.tower.stem.patches else 1, dim=1):
            assert torch.linalg.matrix_rank(matrix, atol=1e-6) <= rank


def test_patience_ends_a_run_that_gains_nothing(model, job):
    settings = SemuSettings(**BRIEF | {"learning_rate": 1e-9, "epochs": 9, "patience": 2})
    assert len(semu(model, job.train, job.validation, settings).diagnostics["curves"]["total"]) == 3 * 2
    with pytest.raises(ovdu.OvduError, match="patience needs validation pictures"):
        semu(model, job.train, replace(job.validation, samples=()), settings)


@pytest.mark.parametrize("train_on_retain", [False, True])
def test_the_loss_is_on_wrong_forget_labels_and_on_retain_labels_if_asked(train_on_retain, model, job):
    settings = SemuSettings(**BRIEF, train_on_retain=train_on_retain)
    trainer = Trainer(model, job.train, settings)
    outputs = trainer.forward(model, trainer.batches[0])
    losses = [
        float(F.cross_entropy(logits, 1 - label if is_forget else label))  # there are two classes
        for logits, label, is_forget in zip(outputs.logits, outputs.labels, outputs.is_forget, strict=True)
        if is_forget or train_on_retain
    ]
    curves = semu(model, job.train, job.validation, settings).diagnostics["curves"]
    assert curves["total"][0] == pytest.approx(sum(losses) / len(losses), rel=1e-5)


@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_a_seen_class_is_forgotten_and_the_checkpoint_agrees(kind, model_of, data, tmp_path):
    settings = {"layers": 1, "steps": 80, "batch_size": 24, "learning_rate": 0.2, "anchor": 1}
    run = ovdu.unlearn(
        data,
        forget="ink",
        out=tmp_path,
        model=model_of(kind),
        method="semu",
        shots=4,
        test_per_cell=4,
        train_on_retain=True,
        explained_variance=1,
        **settings,
    )
    assert run.after.seen.forget_accuracy < 50 < run.before.seen.forget_accuracy
    assert run.after.seen.retain_accuracy > 80
    assert ovdu.evaluate(run).by_cell == run.after.by_cell
