"""Measuring what three blocks do with ordinary pictures: what they can spare, and where they are quiet."""

from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.models.parts import Weights
from ovdu.models.tower import Block

_RIDGE = 0.15
"""As a share of the median variance. A picture's tokens are alike, so they are fewer than they seem."""
_FAINT_GAIN = 0.1
"""Of a norm's median gain. A channel that it scales by less cannot be read with weights of fp16's range."""


class _Sums(NamedTuple):
    """Over tokens, each weighted by 1 / its squared length: a layer norm makes errors matter so."""

    weight: Tensor
    heads: Tensor
    head_products: Tensor
    neurons: Tensor
    neuron_squares: Tensor


class Usage:
    """One block on some pictures. `add` gathers its statistics on the CPU, a few pictures at a time."""

    def __init__(self, block: Block, weights: Weights) -> None:
        self.block, self._weights = block, weights
        self._sums = _Sums(*torch.zeros(len(_Sums._fields), dtype=torch.float64))
        self._middles: list[Tensor] = []
        self._tokens = 0
        self.loudest = torch.zeros(())
        """For each channel, the most that either norm sees in it. Infinite where one cannot be read."""

    def add(self, stream: Tensor) -> Tensor:
        """Returns the block's output."""
        block, weights = self.block, self._weights
        mixed, middle = block.attend(weights, stream)
        hidden = block.mlp.hidden(weights, middle)
        care, heads, neurons = (
            middle.square().sum(-1).reciprocal().flatten(),
            mixed.flatten(0, 1),
            hidden.flatten(0, 1),
        )
        sums = (care.sum(), care @ heads, heads.T * care @ heads, care @ neurons, care @ neurons.square())
        self._sums = _Sums(*(old + new.cpu().double() for old, new in zip(self._sums, sums, strict=True)))
        self._tokens += len(care)
        self._middles.append(middle.cpu())
        for norm, values in ((block.norm, stream), (block.mlp.norm, middle)):
            seen = (
                standardised(values).abs().amax((0, 1)).where(_is_readable(weights[norm.weight]), torch.inf)
            )
            self.loudest = self.loudest.maximum(seen.cpu())
        return middle + block.mlp.down(weights, hidden)

    @cached_property
    def middle(self) -> Tensor:
        """(pictures, tokens, width): what enters the MLP."""
        middle, self._middles = torch.cat(self._middles), []
        return middle

    @cached_property
    def typical_length(self) -> float:
        return float(self.middle.norm(dim=-1).median())

    @cached_property
    def neuron_losses(self) -> Tensor:
        """Each one's squared error, over the token's squared length, were it replaced by its mean."""
        sums, down = self._sums, self.block.mlp.down.matrix(self._weights)
        spread: Tensor = (sums.neuron_squares - sums.neurons.square() / sums.weight) / self._tokens
        return spread * down.square().sum(0).cpu()

    @cached_property
    def _moments(self) -> Tensor:
        rows = self.middle.flatten(0, 1)
        return _ridged(rows.T @ rows)

    def free_head(self, tensors: Weights) -> Tensor:
        """Silence the head that the others predict best, and write their prediction in its place.

        With P the inverse covariance of all heads' outputs, that is O ← O − Oₕ·Pₕₕ⁻¹·Pₕ. Returns its rows.
        """
        attention, mean = self.block.attention, self._sums.heads / self._sums.weight
        covariance = self._sums.head_products / self._sums.weight - mean.outer(mean)
        output, precision = attention.output.matrix(tensors), torch.linalg.inv(_ridged(covariance))

        def loss(rows: Tensor) -> float:
            own = output[:, rows].double()
            return float((own @ torch.linalg.inv(precision[rows][:, rows]) * own).sum())

        rows = min(torch.arange(len(precision)).chunk(attention.heads), key=loss)
        change = output[:, rows] @ torch.linalg.solve(precision[rows][:, rows], precision[rows]).float()
        output -= change
        output[:, rows] = 0
        attention.output.bias_in(tensors).add_(change @ mean.float())
        for layer in (attention.query, attention.key, attention.value):
            layer.matrix(tensors)[rows] = 0
            layer.bias_in(tensors)[rows] = 0
        return rows

    def free_neurons(self, tensors: Weights, count: int) -> Tensor:
        """Replace those that vary least by their mean. Returns them in order, so that pairs lie close."""
        mlp, neurons = self.block.mlp, self.neuron_losses.argsort(stable=True)[:count].sort().values
        means = (self._sums.neurons[neurons] / self._sums.weight).float()
        mlp.down.bias_in(tensors).add_(mlp.down.matrix(tensors)[:, neurons] @ means)
        mlp.down.matrix(tensors)[:, neurons] = 0
        mlp.up.matrix(tensors)[neurons] = 0
        return neurons

    def reader(self, tensors: Weights, channel: int, reserved: Tensor) -> Tensor:
        """The direction r that reads 1 from `channel`, 0 from the rest of `reserved`, and least from tokens.

        Its entries sum to zero, so a layer norm changes r·x by a positive factor and never its sign.
        """
        is_free = _is_readable(tensors[self.block.mlp.norm.weight]).index_fill(0, reserved, False)
        moments, ones = self._moments, torch.ones(int(is_free.sum()), dtype=torch.float64)
        fit, even = torch.linalg.solve(
            moments[is_free][:, is_free], torch.stack([moments[is_free, channel], ones], 1)
        ).T
        reader = torch.zeros(len(is_free))
        reader[is_free] = (even * (fit.sum() - 1) / even.sum() - fit).float()
        reader[channel] = 1
        return reader


def standardised(stream: Tensor) -> Tensor:
    return F.layer_norm(stream, stream.shape[-1:])


def _is_readable(gain: Tensor) -> Tensor:
    return gain.abs() > _FAINT_GAIN * gain.abs().median()


def _ridged(moments: Tensor) -> Tensor:
    return moments.double() + _RIDGE * moments.diagonal().median() * torch.eye(len(moments))
