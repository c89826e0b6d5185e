"""The token gate's weights, in three blocks in a row. `docs/gate.md` has the equations.

1. A head that averages writes each detector's score into every token, and a neuron marks those above zero.
2. A head that looks only for marked tokens tells all the others, and a neuron latches each.
3. Neurons that read the latch add a constant, so large that the sum rounds the picture away (`erasure`).

Every neuron here is steep, and exactly silent on a retained picture.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.errors import OvduError
from ovdu.gate import erasure
from ovdu.gate.calibration import Usage
from ovdu.gate.neurons import ignore_votes, knot_for, set_rows, write_step
from ovdu.models.model import Model
from ovdu.models.parts import Weights
from ovdu.models.tokens import Tokens
from ovdu.models.tower import Block
from ovdu.progress import track
from ovdu.scoring.activations import batch_size

BLOCKS = 3
NARROWEST = 32
FEWEST_NEURONS = 64

_MOST_GATES = 8
_VOTE = 0.125
"""A score of 1, in typical token lengths. Less is lost in the token's own content, and more distorts it."""
_VOTE_IN_CHANNELS = 2
"""And at least so many typical channels, which are a larger share of a narrow token."""
_SECOND_VOTE = 0.25
"""It is the same for all retained pictures and is taken out again, so it can be larger."""
_LATCH = 8
"""At most, in lengths of the longest token, so that a layer norm sees little else."""
_LARGEST_LATCH = 2**13
_LOOKOUT = 4
"""The second head gives one marked token e to this power times the attention of all others together."""
_QUIET = 0.8
"""Of the most that a layer norm can show in one channel."""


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

    @property
    def vote(self) -> float:
        return max(_VOTE, _VOTE_IN_CHANNELS / math.sqrt(self.readers.shape[1]))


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
    wide, reach = erasure.steadiest_channel(third), math.sqrt(len(seen) - 1)
    reserved = seen.index_fill(0, torch.tensor(wide), torch.inf).argsort(stable=True)[: places + 2]
    mark, latch = reserved[:2].tolist()
    if seen[latch] > _QUIET * reach:
        raise OvduError(
            f"The tower of '{model.name}' is too narrow for a token gate: no channel is quiet enough to "
            "carry its signal. Use --set site=pool."
        )
    # The mark is no larger than the second head needs to see it, since it must be erased too.
    knot = min(2 * float(seen[mark]), knot_for(float(seen[mark]), reach))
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
    reader, pairs = second.reader(tensors, mark, reserved), erasure.count_twins(second)
    neurons = second.free_neurons(tensors, 2 + 2 * pairs).view(-1, 2)
    ignore_votes(tensors, second.block.mlp, reserved[:1], reader[None], _SECOND_VOTE)
    marked = mark_length + 2 * _SECOND_VOTE * second.typical_length
    loud, erased = erasure.what_to_erase(third, mark, marked, pairs)
    erasure.write_twins(tensors, second.block.mlp, neurons[1:], reader, mark, wide, loud)
    # A power of two lies in the middle of a step of the grid that the constant rounds its channel to.
    length = 2 ** math.floor(math.log2(_LATCH * float(third.middle.norm(dim=-1).max())))
    write_step(tensors, second.block.mlp, neurons[0], reader, latch, min(length, _LARGEST_LATCH))
    erasure.write_constant(third, tensors, latch, wide, null, longest, erased)
    tensors = as_stored(tensors, model)
    erasure.part_twins(tensors, second.block.mlp, neurons[1:])
    changed = (name for name in tensors if not torch.equal(tensors[name], model.weights[name].cpu()))
    return {name: tensors[name] for name in changed}, layout


def write_detectors(
    block: Block, weights: Weights, layout: Layout, detectors: Mapping[int, Tensor]
) -> Weights:
    """The first block's tensors, from the wired `weights` and the detector of each place in use."""
    attention, mlp, places = block.attention, block.mlp, list(detectors)
    names = (*attention.value.names, *attention.output.names, *mlp.up.names, *mlp.down.names)
    tensors = {name: weights[name].cpu().clone() for name in (*names, *mlp.norm.names)}
    (typical, mark_length), vote = layout.lengths.tolist(), layout.vote
    ignore_votes(tensors, mlp, layout.channels[places], layout.readers[places], vote)
    for place, detector in detectors.items():
        row, channel, reader, highest, neurons = (column[place] for column in layout[:5])
        attention.value.matrix(tensors)[row] = detector[:-1]
        attention.value.bias_in(tensors)[row] = detector[-1]
        attention.output.matrix(tensors)[channel, row] = vote * typical
        # One marked token decides for the picture, so the threshold is moved to the highest one.
        attention.output.bias_in(tensors)[channel] -= highest
        mlp.down.bias_in(tensors)[channel] += highest + vote * typical
        write_step(tensors, mlp, neurons, reader, int(layout.mark), mark_length)
    return {name: tensors[name] for name in names}


def blurs(block: Block, weights: Weights, layout: Layout, tokens: Tokens) -> Tensor:
    """(tiles, places): what the highest token's own content adds to a score, in the wired `weights`."""
    read = block.attend(weights, tokens.values, tokens.mask)[1].cpu() @ layout.readers.T
    if tokens.mask is not None:
        read[~tokens.mask.cpu()] = -torch.inf
    found: Tensor = (read.amax(1) - layout.highest) / (layout.vote * layout.lengths[0])
    return found


def as_stored(tensors: Weights, model: Model) -> dict[str, Tensor]:
    """Rounded to the checkpoint's precision, so that what is scored is what ships."""
    return {name: tensor.to(model.library.dtype).float() for name, tensor in tensors.items()}


def _spread(usage: Usage, tensors: Weights, mark: int, knot: float) -> None:
    """Every token looks for marked ones, and gets a vote: positive if there are any, and otherwise −1."""
    block, rows, (_, tokens, width) = usage.block, usage.free_head(tensors), usage.middle.shape
    attention, row, bare = block.attention, rows[:1], F.one_hot(torch.tensor(mark), width)
    attention.query.bias_in(tensors)[row] = math.sqrt(len(rows))
    set_rows(tensors, block.norm, attention.key, row, (math.log(tokens) + _LOOKOUT) / (2 * knot) * bare, 0)
    set_rows(tensors, block.norm, attention.value, row, bare / knot, -1)
    attention.output.matrix(tensors)[mark, row] = vote = _SECOND_VOTE * usage.typical_length
    block.mlp.down.bias_in(tensors)[mark] += vote
