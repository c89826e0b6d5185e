"""Sharpness-aware unlearning (Tang and Khanna, 2025): NegGrad with SAM, and Sharp MinMax."""

from collections.abc import Callable
from typing import ClassVar, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from ovdu.config import Cost, Grid
from ovdu.examples import Examples
from ovdu.methods.training.descent import Descent, confine, gradient
from ovdu.methods.training.fisher import describe_mask, forget_gradient, share_mask
from ovdu.methods.training.loop import Terms
from ovdu.methods.training.tms import AscentSettings
from ovdu.methods.training.trainer import Outputs, Trainer
from ovdu.models.edit import Edit
from ovdu.models.model import Model
from ovdu.models.parts import Weights

_SGD_MOMENTUM = 0.9


class SamSettings(AscentSettings):
    grid: ClassVar[Grid] = {"alpha": (0.5, 0.75, 0.9, 0.99), "rho": (0.01, 0.1, 1)}

    variant: Literal["neggrad", "minmax"] = "neggrad"
    """`minmax` forgets and retains with separate weights."""
    optimiser: Literal["adamw", "sgd"] = "adamw"
    """Train with this optimiser."""
    weight_decay: float = Field(5e-4, ge=0)
    alpha: float = Field(0.99, ge=0, le=1)
    """This weights the retain cross-entropy. The forget cross-entropy has the rest."""
    rho: float = Field(0.1, ge=0)
    """SAM looks for the highest loss within this radius, ρ."""
    adaptive: bool = False
    """The radius scales with each weight's size (ASAM)."""
    mask_fraction: float = Field(0.1, gt=0, lt=1)
    """With `minmax`, this share of the weights forgets, while the others retain."""
    mask_of: Literal["largest", "smallest"] = "largest"
    """With `minmax`, the mask takes these forget gradients. The authors' code takes the smallest."""
    confine: bool = True
    """With `minmax`, each step moves only its own weights. The authors' forget step moves them all."""

    def loss(self, outputs: Outputs) -> Terms:
        return self.ascent(outputs, 1 - self.alpha)

    def cost(self, model: Model, train: Examples) -> Cost:
        cost = super().cost(model, train)
        return cost._replace(training=2 * cost.training)  # each step takes two gradients


class Gradients(NamedTuple):
    terms: Terms
    plain: Weights
    """g₀ = ∇L(w)."""
    perturbed: Weights
    """g₁ = ∇L(w + ε)."""


def perturbation(weights: Weights, gradients: Weights, rho: float, *, adaptive: bool) -> dict[str, Tensor]:
    """ε = ρ·g/‖g‖, or ASAM's ρ·w²⊙g/‖w⊙g‖, with one norm over all tensors."""
    scales = {name: weight.detach() if adaptive else 1 for name, weight in weights.items()}
    scaled = {name: scales[name] * gradients[name] for name in weights}
    factor = rho / (torch.nn.utils.get_total_norm(scaled.values()) + 1e-12)
    return {name: factor * scales[name] * scaled[name] for name in weights}


def sharpness_gradients(
    loss: Callable[[Weights], Terms], weights: Weights, rho: float, *, adaptive: bool
) -> Gradients:
    terms = loss(weights)
    plain = gradient(terms["total"], weights)
    shift = perturbation(weights, plain, rho, adaptive=adaptive)
    shifted = {name: weight + shift[name] for name, weight in weights.items()}
    return Gradients(terms, plain, gradient(loss(shifted)["total"], shifted))


def sharpening(gradients: Gradients, mask: Weights) -> dict[str, Tensor]:
    """2g₀ − m⊙g₁. Inside the mask, a step along it lowers the loss and raises its sharpness."""
    return {name: 2 * gradients.plain[name] - mask[name] * gradients.perturbed[name] for name in mask}


def forget_mask(gradients: Weights, fraction: float, *, largest: bool) -> dict[str, Tensor]:
    """The share of the weights whose forget gradient has the largest, or the smallest, magnitude."""
    return share_mask(
        {name: each.abs() if largest else -each.abs() for name, each in gradients.items()}, fraction
    )


def sam(model: Model, train: Examples, validation: Examples, settings: SamSettings) -> Edit:
    trainer = Trainer(model, train, settings)
    weights = trainer.trainable_copies()
    momentum = _SGD_MOMENTUM if settings.optimiser == "sgd" else None
    descent, sharpener = (
        Descent(weights, settings.learning_rate, settings.weight_decay, momentum) for _ in range(2)
    )

    def gradients(batch: list[int]) -> Gradients:
        def loss(at: Weights) -> Terms:
            return trainer.terms(settings.loss, model.with_weights(at), batch)

        return sharpness_gradients(loss, weights, settings.rho, adaptive=settings.adaptive)

    def neggrad_step(batch: list[int]) -> Terms:
        found = gradients(batch)
        descent.step(found.perturbed)
        return found.terms

    if settings.variant == "neggrad":
        return Edit(weights, {"curves": trainer.run(neggrad_step)})

    largest = settings.mask_of == "largest"
    mask = forget_mask(forget_gradient(trainer), settings.mask_fraction, largest=largest)
    others = {name: ~chosen for name, chosen in mask.items()}
    forget_indices = set(train.is_forget.nonzero()[:, 0].tolist())

    def move(optimiser: Descent, direction: Weights, own: Weights) -> None:
        before = {name: weight.detach().clone() for name, weight in weights.items()}
        optimiser.step(direction)
        confine(weights, own if settings.confine else {}, before)

    def minmax_step(batch: list[int]) -> Terms:
        # One step on the retain pictures and one on the forget pictures. Each has only its own loss terms.
        sides = []
        if pictures := [index for index in batch if index not in forget_indices]:
            sides.append(retain := gradients(pictures))
            move(descent, {name: others[name] * retain.perturbed[name] for name in others}, others)
        if pictures := [index for index in batch if index in forget_indices]:
            sides.append(forget := gradients(pictures))
            move(sharpener, sharpening(forget, mask), mask)
        return {name: torch.stack([side.terms[name] for side in sides]).sum() for name in sides[0].terms}

    return Edit(weights, {"curves": trainer.run(minmax_step), **describe_mask(model, mask)})
