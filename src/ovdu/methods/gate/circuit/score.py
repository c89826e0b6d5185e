"""The first block. Its attention gives every token the logits of the pooled classifiers. Its MLP turns those,
token classifiers and pins into votes. One of the two adds the layer-norm offset."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ovdu.methods.gate.circuit.stream import Stream
from ovdu.methods.gate.detector import Detector
from ovdu.methods.gate.pooled import PooledClassifier
from ovdu.methods.gate.tally import PICTURE, PICTURE_WEIGHT, THRESHOLD
from ovdu.models.parts import Mlp, Norm, Weights
from ovdu.models.tower import Block

VOTE = 1 / 2
"""A vote's size as a signal."""
_STEEPNESS = 16
"""Scaled by 16, GELU approximates ReLU."""
_RAMP = 1 / 2
"""Over so many logits a vote rises from 0 to 1. Beyond them it says nothing more about the picture."""


def subtract(tensors: Weights, mlp: Mlp, readers: Tensor, directions: Tensor) -> int:
    """Make the first neurons subtract each reading times its direction. Returns how many that takes.

    GELU(z) − GELU(−z) = z, so two neurons pass a reading on unchanged.
    """
    signs, count = torch.tensor([[1.0], [-1.0]]), 2 * len(readers)
    mlp.up.matrix(tensors)[:count] = (signs * readers[:, None]).flatten(0, 1)
    mlp.down.matrix(tensors)[:, :count] = -(signs * directions[:, None]).flatten(0, 1).T
    return count


def write(
    tensors: Weights,
    block: Block,
    stream: Stream,
    pooled: Sequence[PooledClassifier],
    voters: Sequence[Detector],
) -> None:
    """A token classifier reads normalised tokens. Logits would change what the norm divides by, and so every
    pin, which is why the offset then comes first and the MLP reads `Stream.rescaled` tokens."""
    _write_votes(tensors, block.mlp, stream, [*_ramps(stream), *voters] if pooled else voters)
    if pooled:
        _write_logits(tensors, block, stream, pooled)
        block.attention.output.bias_in(tensors).add_(stream.offset)
        tensors[block.mlp.norm.weight].mul_((stream.offset == 0) * stream.divisor / stream.scale)
        tensors[block.mlp.norm.bias].mul_(stream.offset == 0)
    else:
        block.mlp.down.bias_in(tensors)[:] = stream.offset


def _write_logits(
    tensors: Weights, block: Block, stream: Stream, classifiers: Sequence[PooledClassifier]
) -> None:
    """The classifiers share their keys. Each takes one value of every head."""
    attention, spread = block.attention, stream.normal_spread
    _standardise(tensors, block.norm, stream)
    key, value = (
        each.matrix(tensors).unflatten(0, (attention.heads, -1)) for each in (attention.key, attention.value)
    )
    output = attention.output.matrix(tensors).unflatten(1, (attention.heads, -1))
    # Keys and values have one size, since some libraries fuse them, and a quantiser then has one scale.
    keys = classifiers[0].keys * spread
    key[:, 0] = keys / keys.abs().max()
    attention.query.bias_in(tensors)[:: key.shape[1]] = keys.abs().max() * math.sqrt(key.shape[1])
    # Quantisers divide by a tensor's largest entry, so the queries need one. It meets a key of zeros.
    attention.query.matrix(tensors)[1, 0] = 1
    for place, (each, signal) in enumerate(zip(classifiers, stream.logit_signals, strict=True)):
        values = each.weight * spread
        value[:, place], output[..., place] = (
            values / values.abs().max(),
            values.abs().max() * signal[:, None],
        )
        attention.output.bias_in(tensors).add_(
            (each.bias + each.weight.sum(0) @ stream.normal_centre) * signal
        )


def _ramps(stream: Stream) -> list[Detector]:
    """For each logit in the stream: two ReLU units, whose difference is a picture vote from 0 to 1."""
    at_zero, signals = THRESHOLD / PICTURE_WEIGHT, stream.logit_signals
    heights = torch.tensor([1.0, -1.0]).outer(torch.eye(2)[PICTURE])
    return [
        Detector(
            weight.repeat(2, 1), torch.tensor([at_zero, at_zero - 1]) - weight @ stream.normal_centre, heights
        )
        for weight in stream.scale * signals / signals.square().sum(1, keepdim=True) / _RAMP
    ]


def _standardise(tensors: Weights, norm: Norm, stream: Stream) -> None:
    """Each channel by itself, so that a quantiser's errors are not multiplied by a loud one."""
    tensors[norm.weight][:] = 1 / stream.normal_spread
    tensors[norm.bias][:] = -stream.normal_centre / stream.normal_spread


def _write_votes(tensors: Weights, mlp: Mlp, stream: Stream, voters: Sequence[Detector]) -> None:
    _standardise(tensors, mlp.norm, stream)
    # What a token itself holds along the signals would pass for votes.
    readers = _STEEPNESS * stream.scale * stream.readers * stream.normal_spread
    start = first = subtract(tensors, mlp, readers, stream.signals / _STEEPNESS)
    up, bias, down = mlp.up.matrix(tensors), mlp.up.bias_in(tensors), mlp.down.matrix(tensors)
    for voter in voters:
        own, start = slice(start, start + len(voter.bias)), start + len(voter.bias)
        up[own] = _STEEPNESS * voter.weight * stream.normal_spread
        bias[own] = _STEEPNESS * (voter.bias + voter.weight @ stream.normal_centre)
        down[:, own] = VOTE / _STEEPNESS * (voter.heights @ stream.signals[:2]).T
    # A quantiser rounds small weights to zero beside large ones, so each neuron shares its size out evenly.
    ratios = down[:, :start].norm(dim=0) / up[:start].norm(dim=1).clamp(min=1e-9)
    gains = (ratios / ratios[first]).sqrt().clamp(min=1)
    up[:start] *= gains[:, None]
    bias[:start] *= gains
    down[:, :start] /= gains
