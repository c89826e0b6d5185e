"""The first block's MLP: detectors and pins add their votes to each token, and its bias adds the ballast."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ovdu.gate.circuit.stream import Stream
from ovdu.gate.detector import Detector
from ovdu.models.parts import Mlp, Weights

VOTE = 1 / 2
"""A vote's size as a signal."""
_STEEPNESS = 16
"""At this scale GELU is a hinge."""


def subtract(tensors: Weights, mlp: Mlp, readers: Tensor, directions: Tensor) -> int:
    """Make the first neurons subtract each reading times its direction. Returns how many that takes.

    GELU(z) − GELU(−z) = z, so two neurons pass a reading on unchanged.
    """
    signs, count = torch.tensor([[1.0], [-1.0]]), 2 * len(readers)
    mlp.up.matrix(tensors)[:count] = (signs * readers[:, None]).flatten(0, 1)
    mlp.down.matrix(tensors)[:, :count] = -(signs * directions[:, None]).flatten(0, 1).T
    return count


def write(tensors: Weights, mlp: Mlp, stream: Stream, voters: Sequence[Detector]) -> None:
    # The norm standardises each channel, so that a quantiser's errors are not multiplied by a loud one.
    tensors[mlp.norm.weight][:] = 1 / stream.normal_spread
    tensors[mlp.norm.bias][:] = -stream.normal_centre / stream.normal_spread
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
    mlp.down.bias_in(tensors)[:] = stream.ballast
