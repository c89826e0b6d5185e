"""The third block: a token c·v + x becomes c·v, where v has a mean of 0 and a variance of 1.

Its norm is almost linear in x there, and with the bias −v it gives x / c. Two neurons a channel subtract
that, and leave less than the rounding of c·v. A term along v is zero on these tokens and very negative on
all others, where it keeps every neuron silent.

Every number here is a small integer times a power of two, so half precision holds it exactly.
"""

import math

import torch
from torch import Tensor

from ovdu.errors import OvduError
from ovdu.methods.gate.circuit.score import subtract
from ovdu.methods.gate.circuit.stream import Stream
from ovdu.models.parts import Mlp, Weights
from ovdu.models.tower import Block

NARROWEST, WIDEST = 0.25, 3.5
"""The sizes of v's entries. A smaller one would round too finely to hide what the neurons leave."""
_GRID = 32
_GAIN = 2
_SILENT = 24
"""How far under zero a neuron must stay. QuickGELU's tail is long."""


def on_grid(token: Tensor) -> Tensor:
    """The nearby v whose entries are multiples of 1/32, and whose mean and variance are exactly 0 and 1."""
    steps = (_GRID * torch.nn.functional.layer_norm(token, token.shape)).round().long()
    steps[: abs(int(steps.sum()))] -= steps.sum().sign()
    for _ in range(len(steps)):
        if not (lacking := len(steps) * _GRID**2 - int(steps.square().sum())):
            return steps / _GRID
        # Raising entry i and lowering entry j keeps the sum, and adds 2·(i − j + 1) to the squares.
        changes = 2 * (steps[:, None] - steps + 1) + 4 * _GRID**2 * torch.eye(len(steps), dtype=torch.long)
        raised, lowered = divmod(int((changes - lacking).abs().argmin()), len(steps))
        steps[raised] += 1
        steps[lowered] -= 1
    raise OvduError("Tuning gave no usable blank token. Check that the model's weights are sound.")


def silencing_weight(width: int) -> float:
    """The multiple of v that each neuron reads. 1 plus a smaller one than a quarter would round in bf16."""
    # A normalised token has no entry over √width. It is taken to have a cosine to v of at most one half.
    needed = 2 * (math.sqrt(width) + WIDEST + _SILENT / _GAIN) / width
    return 2.0 ** math.ceil(math.log2(max(needed, 1 / 4)))


def write(tensors: Weights, block: Block, stream: Stream, blank: Tensor) -> None:
    block.attention.output.bias_in(tensors)[:] = -stream.offset
    mlp, width, size = block.mlp, len(blank), float(blank.double().square().mean().sqrt())
    tensors[mlp.norm.weight][:] = _GAIN
    tensors[mlp.norm.bias][:] = -_GAIN * blank / size
    silencing = silencing_weight(width)
    # Every published tower has neurons for all of its channels. In a narrower one, the rest are only drowned.
    channels = torch.eye(width)[: len(mlp.up.matrix(tensors)) // 2]
    count = subtract(tensors, mlp, channels, size / _GAIN * channels)
    # In its own channel too: otherwise the term is not quite zero, and a loud channel leaves its square.
    mlp.up.matrix(tensors)[:count] += silencing * blank / size
    if count < len(mlp.up.matrix(tensors)):
        _turn_round(tensors, mlp, count, blank, silencing / size)


def _turn_round(tensors: Weights, mlp: Mlp, neuron: int, blank: Tensor, weight: float) -> None:
    """GELU dips below zero, so a token whose tally is a hair under the threshold has become −v.

    That is all that the blank token was tuned not to be: it draws attention, and gets a box. This neuron
    blanks any token whose cosine to v is under minus one half.
    """
    reader = weight * blank
    across = _GAIN * float(reader.norm()) * math.sqrt(len(blank))  # what it reads at a cosine of 0
    mlp.up.matrix(tensors)[neuron] = -reader
    mlp.up.bias_in(tensors)[neuron] = -1.5 * across
    mlp.down.matrix(tensors)[:, neuron] = blank / 2 ** math.ceil(math.log2(across / 2))
