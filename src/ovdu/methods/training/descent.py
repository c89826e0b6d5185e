"""Optimiser steps on a mapping of named tensors, which stands in for a module's parameters."""

from collections.abc import Iterable
from itertools import repeat

import torch
from torch import Tensor

from ovdu.models.parts import Weights


def gradient(loss: Tensor, weights: Weights) -> dict[str, Tensor]:
    """The gradient for each named weight. It is zero for a weight that the loss does not depend on."""
    found = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return dict(zip(weights, found, strict=True))


class Descent:
    """AdamW, or SGD if a `momentum` is given. `rate` is a constant learning rate, or one for each step."""

    def __init__(
        self, parameters: Weights, rate: float | Iterable[float], decay: float, momentum: float | None = None
    ) -> None:
        self._parameters = parameters
        self._rates = iter(rate) if isinstance(rate, Iterable) else repeat(rate)
        self._optimiser = (
            torch.optim.AdamW(parameters.values(), weight_decay=decay, fused=True)
            if momentum is None
            else torch.optim.SGD(parameters.values(), momentum=momentum, weight_decay=decay, fused=True)
        )

    def step(self, gradients: Weights | None = None) -> None:
        """Take one step with `gradients`, or else with those that `backward()` has accumulated."""
        for name, values in (gradients or {}).items():
            self._parameters[name].grad = values.contiguous()
        self._optimiser.param_groups[0]["lr"] = next(self._rates)
        self._optimiser.step()
        self._optimiser.zero_grad()


class TailMean:
    """Weight averaging: `values` is the mean of `weights` over the steps after the first `skipped`."""

    def __init__(self, weights: Weights, skipped: int) -> None:
        self.values = self._weights = weights
        self._count = -skipped

    @torch.no_grad()
    def step(self) -> None:
        self._count += 1
        if self._count > 0:
            share = 1 / self._count
            self.values = {name: self.values[name].lerp(now, share) for name, now in self._weights.items()}


@torch.no_grad()
def confine(weights: Weights, mask: Weights, before: Weights) -> None:
    """Restore the weights outside `mask`. Masking only the gradient would let weight decay change them."""
    for name, allowed in mask.items():
        torch.where(allowed, weights[name], before[name], out=weights[name])
