"""The token gate's weights, in three blocks in a row. `docs/gate.md` has the equations.

1. A head that averages writes each detector's score into every token, and a neuron marks those above zero.
2. A head that looks only for marked tokens tells all the others, and a neuron marks them too.
3. Neurons that read the mark add a constant, so large that the sum rounds the picture away.

Every neuron here is steep, and exactly silent on a retained picture.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.errors import OvduError
from ovdu.methods.gate.calibration import Usage
from ovdu.models.model import Model
from ovdu.models.parts import Linear, Mlp, Norm, Weights
from ovdu.models.tower import Block
from ovdu.progress import track
from ovdu.scoring.activations import batch_size

BLOCKS = 3
NARROWEST = 32
FEWEST_NEURONS = 64
_MOST_GATES = 8

_HALF_ROOM = 1.5 * 2**15
"""The most that a value here may reach in fp16, which ends at 65,504. The rest is for what is added to it."""
_VOTE = 0.125
"""A score of 1, in typical token lengths. Less is lost in the token's own content, and more distorts it."""
_SECOND_VOTE = 0.25
"""It is the same for all retained pictures and is taken out again, so it can be larger."""
_LATCH = 8
"""The second mark, in lengths of the longest token, so that a layer norm sees little else."""
_LARGEST_LATCH = 2**13
_DOMINANCE = 2**8
"""The wide mark over the second. What a layer norm then leaves of all else is under fp32's resolution."""
_STEP = 256
"""The activation at which a pair of neurons stops rising. bf16 still resolves it beside fp16's largest."""
_LOOKOUT = 4
"""The second head gives one marked token e to this power times the attention of all others together."""
_SAFETY = 3
"""A neuron that reads a bare channel starts at this multiple of the most that was seen there."""
_TWIN_BIAS, _TWIN_GAP, _TWIN_WEIGHT = -1536, 0.4, 2**15
"""Two biases this far apart around this one are the same number in fp16 and in bf16."""
_SPARE_LOSS = 1.5e-3
"""Of the stream's squared length: what the constant's neurons may cost."""


class Layout(NamedTuple):
    """Where each gate goes in the first block. The first five have a row for each place."""

    values: Tensor
    channels: Tensor
    readers: Tensor
    highest: Tensor
    """What a reader takes from the highest of a picture's tokens, as a median."""
    neurons: Tensor
    mark: Tensor
    """The channel that all gates mark."""
    lengths: Tensor
    """A typical token's, and the mark's."""


def capacity(model: Model) -> int:
    width = model.tower.width(model.weights)
    return min(_MOST_GATES, width // model.tower.blocks[0].attention.heads, width // 8)


def wire(
    model: Model, depth: int, stream: Tensor, null: Tensor, longest: float | None
) -> tuple[Weights, Layout]:
    """All that gates share, measured on some pictures' `stream` at `depth`. `null` has entries up to 1."""
    blocks = model.tower.blocks[depth : depth + BLOCKS]
    tensors = {name: model.weights[name].cpu().clone() for block in blocks for name in block.names}
    first, second, third = (Usage(block, model.weights) for block in blocks)
    for some in track(stream.split(batch_size(model)), "Measuring what the tower can spare"):
        third.add(second.add(first.add(some)))
    seen, places = first.loudest.maximum(second.loudest).maximum(third.loudest), capacity(model)
    reserved = seen.argsort(stable=True)[: places + 2]
    mark, wide = reserved[:2].tolist()
    reach = math.sqrt(len(seen) - 1)
    if seen[wide] > 0.8 * reach:
        raise OvduError(
            f"The tower of '{model.name}' is too narrow for a token gate: no channel is quiet enough to "
            "carry its signal. Use --set site=pool."
        )
    # The first mark stays in the stream, so it is no larger than the second head needs to see it.
    knot = min(2 * float(seen[mark]), _knot(seen[mark], reach))
    sine = min(2.5 * knot / reach, 0.99)
    mark_length = second.typical_length * sine / math.sqrt(1 - sine**2)

    readers = torch.stack([first.reader(tensors, channel, reserved) for channel in reserved[2:].tolist()])
    layout = Layout(
        values=first.free_head(tensors)[:places],
        channels=reserved[2:],
        readers=readers,
        highest=(first.middle @ readers.T).amax(1).median(0).values,
        neurons=first.free_neurons(tensors, 2 * places).view(-1, 2),
        mark=reserved[:1],
        lengths=torch.tensor([first.typical_length, mark_length]),
    )
    _spread(second, tensors, mark, knot)
    latch_length = min(_LATCH * float(third.middle.norm(dim=-1).max()), _LARGEST_LATCH)
    twins = _latch(second, tensors, mark, wide, reserved, latch_length)
    half_size = min(_HALF_ROOM, (longest or math.inf) / float(null.norm()))
    _flood(third, tensors, mark, wide, seen, null, half_size)

    tensors = as_stored(tensors, model)
    second.block.mlp.up.bias_in(tensors)[twins] = _TWIN_BIAS + torch.tensor([_TWIN_GAP, -_TWIN_GAP]) / 2
    changed = (name for name in tensors if not torch.equal(tensors[name], model.weights[name].cpu()))
    return {name: tensors[name] for name in changed}, layout


def write_detectors(block: Block, weights: Weights, layout: Layout, detectors: Sequence[Tensor]) -> Weights:
    """The first block's tensors, from the wired `weights`."""
    attention, mlp, count = block.attention, block.mlp, len(detectors)
    names = (*attention.value.names, *attention.output.names, *mlp.up.names, *mlp.down.names)
    tensors = {name: weights[name].cpu().clone() for name in (*names, *mlp.norm.names)}
    typical, mark_length = layout.lengths.tolist()
    _ignore_votes(tensors, mlp, layout.channels[:count], layout.readers[:count], _VOTE)
    for detector, row, channel, reader, highest, neurons in zip(detectors, *layout[:5], strict=False):
        attention.value.matrix(tensors)[row] = detector[:-1]
        attention.value.bias_in(tensors)[row] = detector[-1]
        attention.output.matrix(tensors)[channel, row] = _VOTE * typical
        # One marked token decides for the picture, so the threshold is moved to the highest one.
        attention.output.bias_in(tensors)[channel] -= highest
        mlp.down.bias_in(tensors)[channel] += highest + _VOTE * typical
        _step(tensors, mlp, neurons, reader, int(layout.mark), mark_length)
    return {name: tensors[name] for name in names}


def as_stored(tensors: Weights, model: Model) -> dict[str, Tensor]:
    """Rounded to the checkpoint's precision, so that what is scored is what ships."""
    return {name: tensor.to(model.library.dtype).float() for name, tensor in tensors.items()}


def _spread(usage: Usage, tensors: Weights, mark: int, knot: float) -> None:
    """Every token looks for marked ones, and gets a vote: positive if there are any, and otherwise −1."""
    block, rows, (_, tokens, width) = usage.block, usage.free_head(tensors), usage.middle.shape
    attention, row, bare = block.attention, rows[:1], F.one_hot(torch.tensor(mark), width)
    attention.query.bias_in(tensors)[row] = math.sqrt(len(rows))
    _set_rows(tensors, block.norm, attention.key, row, (math.log(tokens) + _LOOKOUT) / (2 * knot) * bare, 0)
    _set_rows(tensors, block.norm, attention.value, row, bare / knot, -1)
    attention.output.matrix(tensors)[mark, row] = vote = _SECOND_VOTE * usage.typical_length
    block.mlp.down.bias_in(tensors)[mark] += vote


def _latch(usage: Usage, tensors: Weights, mark: int, wide: int, reserved: Tensor, length: float) -> Tensor:
    """Mark each token whose vote is positive. Where arithmetic is fp32, mark it in the channel `wide` too.

    That takes twins whose biases differ by less than half precision resolves. Returns them, a pair a row.
    """
    mlp, reader = usage.block.mlp, usage.reader(tensors, mark, reserved)
    needed = _DOMINANCE * length / _TWIN_GAP
    pairs = min(math.ceil(needed / _TWIN_WEIGHT), len(usage.neuron_losses) // 64)
    neurons = usage.free_neurons(tensors, 2 + 2 * pairs).view(-1, 2)
    _ignore_votes(tensors, mlp, torch.tensor([mark]), reader[None], _SECOND_VOTE)

    # The norm's bias is moved so that a neuron with the twins' bias starts at a vote of zero.
    row = _steep(reader) / tensors[mlp.norm.weight].where(reader != 0, 1)
    moved = (-_TWIN_BIAS - row @ tensors[mlp.norm.bias]) / row[mark]
    tensors[mlp.norm.bias][mark] += moved
    mlp.up.bias_in(tensors).sub_(moved * mlp.up.matrix(tensors)[:, mark])

    _step(tensors, mlp, neurons[0], reader, mark, length)
    mlp.up.matrix(tensors)[neurons[1:]] = row
    weight = min(2.0 ** math.ceil(math.log2(needed / pairs)), _TWIN_WEIGHT)  # exact in every format
    mlp.down.matrix(tensors)[wide, neurons[1:]] = torch.tensor([weight, -weight])
    return neurons[1:]


def _flood(
    usage: Usage, tensors: Weights, mark: int, wide: int, seen: Tensor, null: Tensor, half_size: float
) -> None:
    """Add `null`, as large as fp16 holds. In fp32, which has 13 more bits to round away, add far more."""
    mlp, reach = usage.block.mlp, math.sqrt(len(seen) - 1)
    spare = int((usage.neuron_losses.sort().values.cumsum(0) < _SPARE_LOSS).sum())
    # Many neurons with small weights: a few large weights would set the scale of their int8 rows.
    neurons = usage.free_neurons(tensors, min(max(spare, FEWEST_NEURONS // 4), len(usage.neuron_losses) // 4))
    content = 2 * float(usage.middle.abs().flatten().sort().values[int(0.999 * usage.middle.numel())])
    full_size = 2**24 * content / float(null.abs().min())
    for own, channel, size in ((neurons[:2], mark, half_size), (neurons[2:], wide, full_size)):
        knot = _knot(seen[channel], reach)
        # What is silent must stay finite in fp16 too. The wide channel is never marked there.
        lowest = reach if channel == mark else min(reach, _SAFETY * float(seen[channel]))
        slope = (2**16 - 2**12) / (knot + lowest)
        _set_rows(
            tensors, mlp.norm, mlp.up, own, slope * F.one_hot(torch.tensor(channel), len(seen)), -slope * knot
        )
        mlp.down.matrix(tensors)[:, own] = null[:, None] * size / (len(own) * slope * (reach - knot))


def _knot(seen: Tensor, reach: float) -> float:
    return min(_SAFETY * float(seen), (float(seen) + reach) / 2)


def _step(tensors: Weights, mlp: Mlp, pair: Tensor, reader: Tensor, channel: int, length: float) -> None:
    """Two neurons whose difference adds `length` to `channel` where `reader` reads more than zero."""
    _set_rows(tensors, mlp.norm, mlp.up, pair, _steep(reader), torch.tensor([0, -_STEP]))
    mlp.down.matrix(tensors)[channel, pair] = torch.tensor([length, -length]) / _STEP


def _steep(reader: Tensor) -> Tensor:
    """As steep as fp16 allows for any token, since a standardised one has the length √width."""
    return _HALF_ROOM * F.normalize(reader, dim=0) / math.sqrt(len(reader))


def _ignore_votes(tensors: Weights, mlp: Mlp, channels: Tensor, readers: Tensor, vote: float) -> None:
    """Make the MLP's own neurons blind to votes, and make up for how far those lengthen a token."""
    up, gain = mlp.up.matrix(tensors), tensors[mlp.norm.weight]
    rows = up * gain
    blind = up - (rows[:, channels] - rows.mean(1, keepdim=True)) @ (readers / gain.where(gain != 0, 1))
    blind *= math.sqrt(1 + len(channels) * vote**2)
    mlp.up.bias_in(tensors).add_((up - blind) @ tensors[mlp.norm.bias])
    up.copy_(blind)


def _set_rows(
    tensors: Weights, norm: Norm, layer: Linear, rows: Tensor, direction: Tensor, bias: Tensor | float
) -> None:
    """Make them compute direction·x + bias on the standardised token, whatever the norm's gain and bias."""
    layer.matrix(tensors)[rows] = row = direction / tensors[norm.weight].where(direction != 0, 1)
    layer.bias_in(tensors)[rows] = bias - row @ tensors[norm.bias]
