"""Writing single neurons and attention rows that read the stream through a layer norm."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.models.parts import Linear, Mlp, Norm, Weights

HALF_ROOM = 1.5 * 2**15
"""The most that a value here may reach in fp16, which ends at 65,504. The rest is for what is added to it."""
SAFETY = 3
"""A neuron that reads a bare channel starts at this multiple of the most that was seen there."""
_STEP = 256
"""The activation at which a pair of neurons stops rising. bf16 still resolves it beside fp16's largest."""


def knot_for(seen: float, reach: float) -> float:
    """Between the most that a channel showed, and the most that a layer norm can show."""
    return min(SAFETY * seen, (seen + reach) / 2)


def steep(reader: Tensor) -> Tensor:
    """As steep as fp16 allows for any token, since a standardised one has the length √width."""
    return HALF_ROOM * F.normalize(reader, dim=0) / math.sqrt(len(reader))


def set_rows(
    tensors: Weights, norm: Norm, layer: Linear, rows: Tensor, direction: Tensor, bias: Tensor | float
) -> None:
    """Make them compute direction·x + bias on the standardised token, whatever the norm's gain and bias."""
    layer.matrix(tensors)[rows] = row = direction / tensors[norm.weight].where(direction != 0, 1)
    layer.bias_in(tensors)[rows] = bias - row @ tensors[norm.bias]


def write_step(tensors: Weights, mlp: Mlp, pair: Tensor, reader: Tensor, channel: int, length: float) -> None:
    """Two neurons whose difference adds `length` to `channel` where `reader` reads more than zero."""
    set_rows(tensors, mlp.norm, mlp.up, pair, steep(reader), torch.tensor([0, -_STEP]))
    mlp.down.matrix(tensors)[channel, pair] = torch.tensor([length, -length]) / _STEP


def ignore_votes(tensors: Weights, mlp: Mlp, channels: Tensor, readers: Tensor, vote: float) -> None:
    """Make the MLP's own neurons blind to votes, and make up for how far those lengthen a token."""
    up, gain = mlp.up.matrix(tensors), tensors[mlp.norm.weight]
    rows = up * gain
    blind = up - (rows[:, channels] - rows.mean(1, keepdim=True)) @ (readers / gain.where(gain != 0, 1))
    blind *= math.sqrt(1 + len(channels) * vote**2)
    mlp.up.bias_in(tensors).add_((up - blind) @ tensors[mlp.norm.bias])
    up.copy_(blind)
