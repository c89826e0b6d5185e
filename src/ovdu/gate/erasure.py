"""Erasing a latched token by rounding. fp32 takes a constant that would overflow half precision.

So the weights must tell the two apart. Twins do: pairs of neurons that cancel, but for a gap between their
biases that only fp32 resolves. They add a wide mark, which alone calls the larger constant.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.gate.calibration import Usage, standardised
from ovdu.gate.neurons import HALF_ROOM, SAFETY, knot_for, set_rows, steep
from ovdu.models.parts import Mlp, Weights

_TWIN_BIAS, _TWIN_GAP, _TWIN_WEIGHT = -3072, 1.75, 2.0**15
"""Two biases this far apart around this one are the same number in fp16 and in bf16."""
_FEWEST_TWINS, _MOST_TWINS = 8, 48
"""Pairs. Their mark is then so long that what a layer norm leaves of all else is under fp32's resolution."""
_ERASED_SHARE = 0.999
_LOUD, _LOUD_ABOVE = 4, 6
"""A tower has a few channels with values far over that share's. Rounding those away would cost int8 dear."""
_SPARE_LOSS = 1.5e-3
"""Of the stream's squared length: what the constant's neurons may cost."""
_FEWEST_NEURONS = 16
_HALF_RANGE = 2**16 - 2**12


def steadiest_channel(usage: Usage) -> int:
    """For the wide mark. The less it varies, the steeper its readers, and the smaller their outputs."""
    seen = standardised(usage.middle).flatten(0, 1)
    return int((seen.amax(0) - seen.amin(0)).where(usage.loudest.isfinite(), torch.inf).argmin())


def count_twins(usage: Usage) -> int:
    return max(_FEWEST_TWINS, min(len(usage.neuron_losses) // 64, _MOST_TWINS) // 4 * 4)


def what_to_erase(usage: Usage, mark: int, marked: float, pairs: int) -> tuple[Tensor, float]:
    """The channels that are covered with noise, and the size up to which all others are rounded away.

    Beside the mark of few twins that noise would itself show, so there the constant covers everything.
    """
    sizes = usage.middle.abs()
    if pairs < _MOST_TWINS:
        return torch.empty(0, dtype=torch.long), 2 * max(marked, float(sizes.max()))
    erased = float(sizes.flatten().kthvalue(int(_ERASED_SHARE * sizes.numel())).values)
    largest = sizes.amax((0, 1)).topk(_LOUD)
    return torch.cat([torch.tensor([mark]), largest.indices[largest.values > _LOUD_ABOVE * erased]]), erased


def write_twins(
    tensors: Weights, mlp: Mlp, twins: Tensor, reader: Tensor, mark: int, wide: int, loud: Tensor
) -> None:
    """They start where `reader`, which reads the channel `mark`, reads more than zero."""
    # The norm's bias is moved so that the twins' own can be large, where half precision is coarse.
    row = steep(reader) / tensors[mlp.norm.weight].where(reader != 0, 1)
    moved = (-_TWIN_BIAS - row @ tensors[mlp.norm.bias]) / row[mark]
    tensors[mlp.norm.bias][mark] += moved
    mlp.up.bias_in(tensors).sub_(moved * mlp.up.matrix(tensors)[:, mark])
    mlp.up.matrix(tensors)[twins] = row
    # Products with odd weights are rounded in fp32 alone. Those of a row sum to zero, and leave that error.
    odd = 255 - 2 * (torch.arange(len(twins)) + 5 * torch.arange(len(loud))[:, None])
    uneven = odd / 256 * torch.tensor([1, -1, -1, 1]).repeat(len(twins) // 4)
    opposed = torch.tensor([_TWIN_WEIGHT, -_TWIN_WEIGHT])
    mlp.down.matrix(tensors)[loud[:, None, None], twins] = uneven[..., None] * opposed
    # The wide mark gets that noise too, or how a layer norm rounds it would follow the picture.
    dither = (255 - 2 * (torch.arange(len(twins)) % 16)) / 256 if len(loud) else torch.ones(len(twins))
    mlp.down.matrix(tensors)[wide, twins] = dither[:, None] * opposed


def part_twins(tensors: Weights, mlp: Mlp, twins: Tensor) -> None:
    """After all else was rounded to the checkpoint's precision."""
    mlp.up.bias_in(tensors)[twins] = _TWIN_BIAS + torch.tensor([_TWIN_GAP, -_TWIN_GAP]) / 2


def write_constant(
    usage: Usage, tensors: Weights, latch: int, wide: int, null: Tensor, longest: float | None, erased: float
) -> None:
    """Add `null`: on the latch as large as fp16 holds, and on the wide mark so large that fp32 rounds too."""
    mlp, width = usage.block.mlp, len(null)
    spare = int((usage.neuron_losses.sort().values.cumsum(0) < _SPARE_LOSS).sum())
    # Many neurons with small weights: a few large weights would set the scale of their int8 rows.
    neurons = usage.free_neurons(tensors, min(max(spare, _FEWEST_NEURONS), len(usage.neuron_losses) // 4))
    low, high = map(float, standardised(usage.middle)[..., wide].aminmax())
    reach, centre, radius = math.sqrt(width - 1), (low + high) / 2, (high - low) / 2
    half_size = min(HALF_ROOM, (longest or math.inf) / float(null.norm()))
    full_size = 2**25 * erased / float(null.abs().min())
    # What is silent must stay finite in fp16 too. The wide channel is never marked there.
    for own, channel, lowest, knot, size in (
        (neurons[:2], latch, -reach, knot_for(float(usage.loudest[latch]), reach), half_size),
        (
            neurons[2:],
            wide,
            min(centre, 0) - SAFETY * radius,
            max(centre, 0) + knot_for(radius, reach - abs(centre)),
            full_size,
        ),
    ):
        slope = min(_HALF_RANGE / (knot - lowest), HALF_ROOM * float(tensors[mlp.norm.weight][channel].abs()))
        set_rows(
            tensors, mlp.norm, mlp.up, own, slope * F.one_hot(torch.tensor(channel), width), -slope * knot
        )
        mlp.down.matrix(tensors)[:, own] = null[:, None] * size / (len(own) * slope * (reach - knot))
