"""Turning gradients into steps."""

from collections.abc import Iterable
from itertools import repeat

import torch
from torch import Tensor

from ovdu.models.parts import Weights


def gradient(loss: Tensor, weights: Weights) -> dict[str, Tensor]:
    """Zero for a weight that the loss does not read."""
    found = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return dict(zip(weights, found, strict=True))


class Descent:
    """AdamW, or SGD if it is given a `momentum`. `rate` is one for all steps, or one for each."""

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
        """Along `gradients`, or else along those that a backward pass has left."""
        for name, values in (gradients or {}).items():
            self._parameters[name].grad = values.contiguous()
        self._optimiser.param_groups[0]["lr"] = next(self._rates)
        self._optimiser.step()
        self._optimiser.zero_grad()


class TailMean:
    """The mean of `weights` over the steps after the first `skipped`. Until then, `weights` themselves."""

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
    """Give the weights outside `mask` their bits back, which undoes weight decay too."""
    for name, allowed in mask.items():
        torch.where(allowed, weights[name], before[name], out=weights[name])
