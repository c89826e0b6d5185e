import pytest
import torch

import ovdu
from ovdu.methods.training.fisher import forget_gradient
from ovdu.methods.training.losses import log_odds_against
from ovdu.methods.training.sam import (
    SamSettings,
    forget_mask,
    perturbation,
    sam,
    sharpening,
    sharpness_gradients,
)
from ovdu.methods.training.tms import NegGradSettings, neggrad
from ovdu.methods.training.trainer import Trainer

BRIEF = {"layers": 1, "steps": 2, "batch_size": 12, "anchor": 0, "learning_rate": 1e-3, "weight_decay": 0}


def tensors(seed):
    generator = torch.Generator().manual_seed(seed)
    return {"a": torch.randn(2, 3, generator=generator), "b": torch.randn(4, generator=generator)}


def flat(named):
    return torch.cat([tensor.detach().flatten() for tensor in named.values()])


@pytest.mark.parametrize("adaptive", [False, True])
def test_the_perturbation_equals_a_loop(adaptive):
    weights, gradients = tensors(0), tensors(1)
    pairs = [(w if adaptive else 1, g) for w, g in zip(flat(weights), flat(gradients), strict=True)]
    norm = sum((w * g) ** 2 for w, g in pairs) ** 0.5
    expected = torch.stack([0.3 * w * w * g / norm for w, g in pairs])
    torch.testing.assert_close(flat(perturbation(weights, gradients, 0.3, adaptive=adaptive)), expected)


def test_both_gradients_and_the_sharpening_step_of_a_known_function():
    weights = {name: tensor.requires_grad_() for name, tensor in tensors(0).items()}
    start = flat(weights)
    found = sharpness_gradients(
        lambda at: {"total": sum((tensor**3).sum() for tensor in at.values())}, weights, 0.5, adaptive=False
    )
    here = 3 * start**2
    uphill = 3 * (start + 0.5 * here / here.norm()) ** 2
    torch.testing.assert_close((flat(found.plain), flat(found.perturbed)), (here, uphill))
    assert torch.equal(flat(weights), start)
    mask = {name: tensor > 0 for name, tensor in tensors(2).items()}
    torch.testing.assert_close(flat(sharpening(found, mask)), 2 * here - flat(mask) * uphill)


@pytest.mark.parametrize("largest", [True, False])
def test_the_mask_ranks_sizes_over_all_tensors(largest):
    sizes = flat(tensors(0)).abs().tolist()
    chosen = sorted(sizes, reverse=largest)[:3]
    assert flat(forget_mask(tensors(0), 0.3, largest=largest)).tolist() == [size in chosen for size in sizes]


def test_without_a_radius_it_is_neggrad(model, job):
    shared = BRIEF | {"anchor": 2}
    plain = neggrad(model, job.train, job.validation, NegGradSettings(**shared, forget_weight=0.25))
    flat_sam, sharp = (
        sam(model, job.train, job.validation, SamSettings(**shared, alpha=0.75, rho=rho)) for rho in (0, 1)
    )
    torch.testing.assert_close(flat(flat_sam.tensors), flat(plain.tensors))
    assert not torch.allclose(flat(sharp.tensors), flat(plain.tensors), atol=1e-4)


@pytest.mark.parametrize(
    ("alpha", "confine", "moves"),
    [(0, True, (True, False)), (1, True, (False, True)), (0, False, (True, True))],
)
def test_each_minmax_step_moves_its_own_weights(alpha, confine, moves, model, job):
    settings = SamSettings(**BRIEF, variant="minmax", alpha=alpha, confine=confine, mask_fraction=0.3)
    inside = flat(forget_mask(forget_gradient(Trainer(model, job.train, settings)), 0.3, largest=True))
    edit = sam(model, job.train, job.validation, settings)
    moved = flat(edit.tensors) != flat({name: model.weights[name] for name in edit.tensors})
    assert (moved[inside].any(), moved[~inside].any()) == moves
    assert edit.diagnostics["mask_density"] == pytest.approx(30, abs=0.01)


def test_sgd_steps_in_proportion_to_the_gradient(model_of, job):
    model = model_of("open_clip")  # its projection's gradient is transposed in memory
    plain_step = {"steps": 1, "learning_rate": 1, "forget_cap": None}
    settings = SamSettings(**BRIEF | plain_step, optimiser="sgd", alpha=0.5, rho=0)
    trainer = Trainer(model, job.train, settings)
    weights = trainer.trainable_copies()
    outputs = trainer.forward(model.with_weights(weights), trainer.batches[0])
    losses = torch.nn.functional.softplus(log_odds_against(outputs.logits, outputs.labels))
    (0.5 * losses[~outputs.is_forget].mean() - 0.5 * losses[outputs.is_forget].mean()).backward()
    expected = flat({name: weight - weight.grad for name, weight in weights.items()})
    assert torch.equal(flat(sam(model, job.train, job.validation, settings).tensors), expected)


@pytest.mark.parametrize("variant", ["neggrad", "minmax"])
@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_a_seen_class_is_forgotten_and_the_checkpoint_agrees(kind, variant, model_of, data, tmp_path):
    settings = {"layers": 1, "steps": 60, "batch_size": 24, "learning_rate": 3e-3, "anchor": 30}
    run = ovdu.unlearn(
        data,
        forget="ink",
        out=tmp_path,
        model=model_of(kind),
        method="sam",
        shots=4,
        test_per_cell=4,
        variant=variant,
        alpha=0.75,
        rho=0.05,
        **settings,
    )
    assert run.after.seen.forget_accuracy <= 50 < run.before.seen.forget_accuracy
    assert run.after.seen.retain_accuracy > 80
    assert ovdu.evaluate(run).by_cell == run.after.by_cell
