"""The second block: its attention makes each token's tally, and its MLP adds the blank token where that is
positive. Beside the offset both norms are linear, so signals are read, and taken out, at their true size."""

import math

import torch
from torch import Tensor

from ovdu.methods.gate.circuit.score import VOTE, subtract
from ovdu.methods.gate.circuit.stream import Stream
from ovdu.methods.gate.tally import PICTURE, PICTURE_WEIGHT, REGION, THRESHOLD
from ovdu.models.parts import Attention, Mlp, Norm, Weights
from ovdu.models.tower import Block

_STEP = 16
"""The height of the step that two hinges make."""
_SLOPE = 1024
"""For a tally of 1. The step is complete at a few hundredths."""
_REMOVAL = 128
"""The slope of the neurons that take signals out. Both their layers survive rounding beside the steps."""
_USUAL_TALLY = -0.5
"""About that of a retained token."""
_MOST_STEPS = 512
_MOST_TEETH = 128
_DITHER = 0.06
"""In logits: about one period of the wave."""
_SURE_FROM = 0.3
"""What must never touch a retained token starts at this logit."""


def write(tensors: Weights, block: Block, stream: Stream, blank: Tensor, *, pooled: bool) -> None:
    for norm in (block.norm, block.mlp.norm):
        _standardise(tensors, norm, stream)
    _write_tally(tensors, block.attention, stream)
    _take_signals_out(tensors, block.mlp, stream)
    _add_blank(tensors, block.mlp, stream, blank)
    _add_noise(tensors, block.mlp, stream, blank, pooled)
    if pooled:
        _subtract_roughly(tensors, block.mlp, stream)


def _standardise(tensors: Weights, norm: Norm, stream: Stream) -> None:
    """The norm gives (x − centre) / spread, and nothing of the offset."""
    is_free = stream.offset == 0
    tensors[norm.weight][:] = is_free * stream.divisor / stream.spread
    tensors[norm.bias][:] = is_free * -stream.centre / stream.spread


def _write_tally(tensors: Weights, attention: Attention, stream: Stream) -> None:
    """The first head looks around each token. The second has no queries, and so averages the picture."""
    size, readers = len(stream.places), stream.readers[:2] * stream.spread
    for layer in (attention.query, attention.key):
        layer.matrix(tensors)[:size] = stream.places * stream.spread * size**0.25
    value, output = attention.value.matrix(tensors), attention.output.matrix(tensors)
    value[:2], value[size] = readers / VOTE, readers[PICTURE] / VOTE
    output[:, REGION], output[:, size] = stream.signals[2], PICTURE_WEIGHT * stream.signals[2]
    # Roughly, the first also takes the votes out. In int8 the neurons that do it exactly round to nothing.
    output[:, :2] -= VOTE * stream.signals[:2].T
    # In the stream and not in a neuron's bias, so that a token too long for the offset gets the right sign.
    attention.output.bias_in(tensors)[:] = -THRESHOLD * stream.signals[2]


def _take_signals_out(tensors: Weights, mlp: Mlp, stream: Stream) -> None:
    subtract(tensors, mlp, _REMOVAL * stream.readers * stream.spread, stream.signals / _REMOVAL)
    # Most of a retained token's tally goes by a bias, which no quantiser rounds.
    mlp.up.bias_in(tensors)[4:6] = -_REMOVAL * _USUAL_TALLY * torch.tensor([1, -1])
    mlp.down.bias_in(tensors)[:] = -_USUAL_TALLY * stream.signals[2]


def _add_blank(tensors: Weights, mlp: Mlp, stream: Stream, blank: Tensor) -> None:
    """By many steps of different slopes, whose rounding errors cancel. One would be too coarse in 8 bits."""
    # They take the last neurons, apart from the others, since some quantisers scale each run of 64 alone.
    steps = 2 ** math.floor(math.log2(min(len(mlp.up.matrix(tensors)) // 4, _MOST_STEPS)))
    own, slopes = slice(-2 * steps, None), _SLOPE * torch.logspace(-0.5, 0.5, steps, 2)
    mlp.up.matrix(tensors)[own] = slopes.repeat_interleave(2).outer(stream.readers[2] * stream.spread)
    mlp.up.bias_in(tensors)[own] = torch.tensor([0.0, -_STEP]).repeat(steps)
    mlp.down.matrix(tensors)[:, own] = blank.outer(torch.tensor([1.0, -1.0]).repeat(steps)) / (steps * _STEP)


def _subtract_roughly(tensors: Weights, mlp: Mlp, stream: Stream) -> None:
    """Late in a tower some tokens are so long that `erase` would leave a trace of their squares.

    So most of a blanked token goes here already: relu(g·x + z) − relu(z) is g·x where z is large, and 0 where
    it is very negative. Beside the offset no reading exceeds the offset's length, which bounds g·x.
    """
    up, bias, down = mlp.up.matrix(tensors), mlp.up.bias_in(tensors), mlp.down.matrix(tensors)
    first, last = 2 * len(stream.signals), len(up) // 4 - 1
    channels = stream.spread.argsort(descending=True)[: max(0, last - first)]
    own, gain = torch.arange(first, first + len(channels)), _SLOPE * _SURE_FROM / float(stream.offset.norm())
    for neurons in (own, last):
        up[neurons], bias[neurons] = _SLOPE * stream.readers[2] * stream.spread, -_SLOPE * _SURE_FROM
    up[own, channels] += gain * stream.spread[channels]
    down[channels, own], down[channels, last] = -1 / gain, 1 / gain


def _add_noise(tensors: Weights, mlp: Mlp, stream: Stream, blank: Tensor, pooled: bool) -> None:
    """A layer norm hides a token's mean, and its part along the blank token, so `erase` cannot cancel them.

    Each is masked by a high-frequency triangle wave of the logit, which is noise from token to token.
    A pooled gate gives all tokens one logit, and a constant along the blank token would leave a trace of the
    picture. So its wave also reads the token, and starts high enough to spare retained ones.
    """
    neurons = len(mlp.up.matrix(tensors))
    teeth, size = min(neurons // 8, _MOST_TEETH), blank.double().square().mean().sqrt().float()
    knots = _STEP * (2 * torch.arange(teeth) - 1).clamp(0, 2 * teeth - 4)
    turns = torch.tensor([2.0, -2.0]).repeat(teeth)[:teeth] / torch.tensor([2, *[1] * (teeth - 2), 2])
    reader, start = stream.readers[2] * stream.spread, 0.0
    if pooled:
        dither = torch.randn(len(blank), generator=torch.Generator().manual_seed(0))
        reader, start = reader + _DITHER * dither / dither.norm(), _SURE_FROM
    for number, (slope, direction) in enumerate(((1, blank / 2**18), (0.73, size.expand_as(blank) / 2**14))):
        own = slice(neurons // 4 + number * teeth, neurons // 4 + (number + 1) * teeth)
        steepness = slope * _SLOPE * teeth / _MOST_TEETH
        mlp.up.matrix(tensors)[own] = steepness * reader
        mlp.up.bias_in(tensors)[own] = -knots - _STEP - steepness * start
        mlp.down.matrix(tensors)[:, own] = direction.outer(turns)
