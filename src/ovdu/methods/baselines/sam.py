"""Sharpness-aware unlearning (Tang and Khanna, 2025): NegGrad with SAM, and Sharp MinMax."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from ovdu.methods.baselines.neggrad import AscentSettings
from ovdu.methods.examples import Examples
from ovdu.methods.training.gradients import forget_gradient, gradient
from ovdu.methods.training.losses import neggrad_loss
from ovdu.methods.training.masks import describe_mask, top_mask
from ovdu.methods.training.trainer import Terms, Trainer
from ovdu.models.edit import Edit
from ovdu.models.model import Model
from ovdu.models.parts import Weights

_SGD_MOMENTUM = 0.9


class SamSettings(AscentSettings):
    grid: ClassVar[Mapping[str, Sequence[Any]]] = {"alpha": (0.5, 0.75, 0.9, 0.99), "rho": (0.01, 0.1, 1)}

    variant: Literal["neggrad", "minmax"] = "neggrad"
    optimiser: Literal["adamw", "sgd"] = "adamw"
    weight_decay: float = Field(5e-4, ge=0)
    alpha: float = Field(0.99, ge=0, le=1)
    """The weight of the retain cross-entropy. The forget cross-entropy has the rest."""
    rho: float = Field(0.1, ge=0)
    """The radius within which the worst loss is sought."""
    adaptive: bool = False
    """ASAM: the radius scales with each weight's size."""
    mask_fraction: float = Field(0.1, gt=0, lt=1)
    """minmax: the share of the weights that forgets, while the others retain."""
    mask_of: Literal["largest", "smallest"] = "largest"
    """minmax: which forget gradients the mask takes. The authors' code takes the smallest."""
    confine: bool = True
    """minmax: each step moves only its own weights. In the authors' code the forget step moves them all."""


class Gradients(NamedTuple):
    terms: Terms
    here: Weights
    """g₀ = ∇L(w)."""
    uphill: Weights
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
    here = gradient(terms["total"], weights)
    shift = perturbation(weights, here, rho, adaptive=adaptive)
    shifted = {name: weight + shift[name] for name, weight in weights.items()}
    return Gradients(terms, here, gradient(loss(shifted)["total"], shifted))


def sharpening(gradients: Gradients, mask: Weights) -> dict[str, Tensor]:
    """2g₀ − m⊙g₁. Inside the mask it descends the loss and climbs its sharpness."""
    return {name: 2 * gradients.here[name] - mask[name] * gradients.uphill[name] for name in mask}


def forget_mask(gradients: Weights, fraction: float, *, largest: bool) -> dict[str, Tensor]:
    """Ranked by the size of the summed forget gradient, over all tensors."""
    scores = {name: values.abs() if largest else -values.abs() for name, values in gradients.items()}
    return top_mask(scores, max(1, round(fraction * sum(values.numel() for values in scores.values()))))


def sam(model: Model, train: Examples, validation: Examples, settings: SamSettings) -> Edit:
    trainer = Trainer(model, train, settings)
    return (_neggrad if settings.variant == "neggrad" else _minmax)(trainer, settings)


def _neggrad(trainer: Trainer, settings: SamSettings) -> Edit:
    weights = trainer.trainable_copies()
    descent = _Descent(trainer, weights, settings)

    def step(batch: list[int]) -> Terms:
        gradients = descent.gradients(batch)
        descent.step(gradients.uphill)
        return gradients.terms

    return Edit(weights, {"curves": trainer.run(step)})


def _minmax(trainer: Trainer, settings: SamSettings) -> Edit:
    mask = forget_mask(
        forget_gradient(trainer), settings.mask_fraction, largest=settings.mask_of == "largest"
    )
    others = {name: ~chosen for name, chosen in mask.items()}
    weights = trainer.trainable_copies()
    retaining, forgetting = _Descent(trainer, weights, settings), _Descent(trainer, weights, settings)
    forget_indices = set(trainer.train.is_forget.nonzero()[:, 0].tolist())

    def step(batch: list[int]) -> Terms:
        # On one side's pictures, the other side's terms of the loss are zero.
        sides = []
        if pictures := [index for index in batch if index not in forget_indices]:
            retain = retaining.gradients(pictures)
            retaining.step({name: others[name] * retain.uphill[name] for name in others}, others)
            sides.append(retain.terms)
        if pictures := [index for index in batch if index in forget_indices]:
            forget = forgetting.gradients(pictures)
            forgetting.step(sharpening(forget, mask), mask)
            sides.append(forget.terms)
        return {name: torch.stack([terms[name] for terms in sides]).sum() for name in sides[0]}

    return Edit(weights, {"curves": trainer.run(step), **describe_mask(trainer.model, mask)})


class _Descent:
    """One optimiser's steps. Sharp MinMax has two over the same weights, each with its own state."""

    def __init__(self, trainer: Trainer, weights: Weights, settings: SamSettings) -> None:
        self._trainer, self._weights, self._settings = trainer, weights, settings
        is_adam = settings.optimiser == "adamw"
        optimiser = torch.optim.AdamW if is_adam else partial(torch.optim.SGD, momentum=_SGD_MOMENTUM)
        self._optimiser = optimiser(
            weights.values(), settings.learning_rate, weight_decay=settings.weight_decay, fused=True
        )

    def gradients(self, batch: list[int]) -> Gradients:
        trainer, settings = self._trainer, self._settings

        def loss(weights: Weights) -> Terms:
            outputs = trainer.forward(trainer.model.with_weights(weights), batch)
            terms = neggrad_loss(
                outputs.logits, outputs.labels, outputs.is_forget, 1 - settings.alpha, settings.forget_cap
            )
            return terms | {"anchor": outputs.anchor, "total": terms["total"] + outputs.anchor}

        return sharpness_gradients(loss, self._weights, settings.rho, adaptive=settings.adaptive)

    @torch.no_grad()
    def step(self, gradients: Weights, own: Weights | None = None) -> None:
        """With `confine`, weights outside `own` keep their bits, weight decay included."""
        confined = own if own and self._settings.confine else {}
        before = {name: self._weights[name].clone() for name in confined}
        for name, weight in self._weights.items():
            weight.grad = gradients[name].contiguous()
        self._optimiser.step()
        self._optimiser.zero_grad()
        for name, allowed in confined.items():
            self._weights[name].copy_(self._weights[name].where(allowed, before[name]))
