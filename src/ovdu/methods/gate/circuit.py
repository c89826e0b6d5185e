"""The gate as weights: three transformer blocks of the tower's own kind, which are written by hand.

For a token x_i, with the offset o and the signal directions d of `ResidualStream`, the residual stream holds:

    after `score`     x_i + o + r_i d_0 + p_i d_1      r and p are the token's region and picture scores
    after `decide`    x_i + o + [t_i > 0] c v          t is its logit, as in `token_classifier`
    after `erase`     c v if t_i > 0, and else x_i     c v is the blank token

A retained token loses only its own small components along the directions d. Two identities do the work:

    gelu(z) − gelu(−z) = z          so two neurons pass a reading on exactly
    gelu(k z) / k ≈ relu(z)         for a large k, so one neuron is a ReLU unit

The weights must also work in half precision and in 8 or 4 bits, which is the reason for most details here.
`benchmarks/gate_ablation.py` measures what they are worth.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ovdu.errors import OvduError
from ovdu.methods.gate.blank_token import LARGEST_ENTRY
from ovdu.methods.gate.pooled_classifier import PooledClassifier
from ovdu.methods.gate.residual_stream import ResidualStream
from ovdu.methods.gate.token_classifier import PICTURE, PICTURE_WEIGHT, REGION, THRESHOLD, TokenClassifier
from ovdu.models.model import Model
from ovdu.models.parts import Attention, Mlp, Norm, Weights
from ovdu.models.tower import Block

BLOCKS = 3
LOGIT = 2  # the index of the logit's signal, after the two scores'

SCORE_SIZE = 1 / 2  # a score of 1, as a signal
_RELU_GAIN = 16  # the k at which GELU approximates ReLU
_RAMP = 1 / 2  # a pooled score rises from 0 to 1 over so many logits, and then tells nothing more

_SLOPE, _STEP = 1024, 16  # a step is complete at a logit of 16 / 1024, and GELU is linear at 16
_MOST_STEPS = 512  # their rounding errors in 8 bits cancel, so that the blank token keeps its size
_REMOVAL_GAIN = 128  # both layers of the neurons that remove the signals then survive rounding beside a step
_USUAL_LOGIT = -0.5  # of a retained token. Without this bias, those drift ten times as far in int8
_SAFE_LOGIT = 0.3  # what reads the token, and must not touch a retained one, starts at this logit
_MOST_TEETH = 128  # of a triangle wave. Its neurons then span logits from 0 to 4
_DITHER = 0.06  # in logits: about one period of the triangle wave

_ERASE_GAIN = 2  # of the third norm. It doubles the silencing term, and is exact in half precision
_SILENT_BELOW = 24  # how far under zero a neuron must stay to add nothing. QuickGELU has a long tail


def require_capacity(model: Model, units: int, pooled: int = 0) -> None:
    """The new blocks are as large as the tower's own, and must hold these units and pooled classifiers."""
    block, width = model.tower.blocks[0], model.tower.width(model.weights)
    if block.attention.heads < 2 or width < 8:
        raise OvduError(
            f"The tower of '{model.name}' is too narrow for a gate, which takes 2 heads and 8 channels. "
            "Use a larger model."
        )
    if pooled > (head_size := width // block.attention.heads):
        raise OvduError(
            f"'{model.name}' holds {head_size} gates at most. Lift some, and forget their domains as one."
        )
    # Two neurons clear each signal, and two more turn each pooled logit into a score.
    if units > (free := len(block.mlp.up.matrix(model.weights)) - 6 - 4 * pooled):
        raise OvduError(
            f"'{model.name}' is full: its classifiers and pins would take {units} of {free} neurons. "
            "Give so many pins as the data of a new run."
        )


def with_circuit(
    model: Model,
    depth: int,
    stream: ResidualStream,
    pooled: Sequence[PooledClassifier],
    scorers: Sequence[TokenClassifier],
    blank: Tensor,
) -> Model:
    """`model` with the three blocks before its block `depth`. `scorers` are token classifiers and pins."""
    require_capacity(model, sum(len(each.bias) for each in scorers), len(pooled))
    grown = model.with_new_blocks(range(depth, depth + BLOCKS))
    score, decide, erase = blocks = grown.tower.blocks[depth : depth + BLOCKS]
    tensors = {name: grown.weights[name].cpu().clone() for block in blocks for name in block.names}
    if pooled:
        stream = stream.for_pooled(len(pooled))
        _score_pictures(tensors, score, stream, pooled, scorers)
        _subtract_early(tensors, decide.mlp, stream)
        # All of a picture's tokens have one logit here, so the wave also reads a projection of each token.
        dither = torch.randn(len(blank), generator=torch.Generator().manual_seed(0))
        reader = _logit_reader(stream) + _DITHER * dither / dither.norm()
        _mask_hidden_parts(tensors, decide.mlp, blank, reader, _SAFE_LOGIT)
    else:
        _score_tokens(tensors, score.mlp, stream, scorers)
        score.mlp.down.bias_in(tensors)[:] = stream.offset
        _idle_attention(tensors, score)
        _mask_hidden_parts(tensors, decide.mlp, blank, _logit_reader(stream), 0)
    _decide(tensors, decide, stream, blank)
    _erase(tensors, erase, stream, blank)
    # They are rounded to the checkpoint's precision, so that what is measured is what ships.
    return grown.with_weights({name: each.to(model.library.dtype).float() for name, each in tensors.items()})


def find_circuit(model: Model) -> range | None:
    """The gate's blocks, found by the weights alone: the last one stands out by its idle attention."""
    matrices = (block.attention.output.matrix(model.weights) for block in model.tower.blocks)
    idle = [depth for depth, matrix in enumerate(matrices) if torch.count_nonzero(matrix[:2]) == 1]
    return range(idle[-1] + 1 - BLOCKS, idle[-1] + 1) if idle else None


def _idle_attention(tensors: Weights, block: Block) -> None:
    """The attention adds nothing. But no tensor may be all zeros, since quantisers divide by its maximum."""
    attention = block.attention
    tensors[block.norm.weight].fill_(1)
    for layer in (attention.query, attention.key, attention.value):
        layer.matrix(tensors)[0, 0] = 1
    attention.output.matrix(tensors)[0, 1] = 1


def _layers(tensors: Weights, mlp: Mlp) -> tuple[Tensor, Tensor, Tensor]:
    """Writable views of the neurons' input weights, biases and output weights."""
    return mlp.up.matrix(tensors), mlp.up.bias_in(tensors), mlp.down.matrix(tensors)


def _subtract(tensors: Weights, mlp: Mlp, readers: Tensor, directions: Tensor) -> int:
    """Make the first neurons compute x − Σ (reader · x) direction. Returns how many that takes."""
    (up, _, down), signs, count = _layers(tensors, mlp), torch.tensor([[1.0], [-1.0]]), 2 * len(readers)
    up[:count] = (signs * readers[:, None]).flatten(0, 1)
    down[:, :count] = -(signs * directions[:, None]).flatten(0, 1).T
    return count


def _standardise(tensors: Weights, norm: Norm, stream: ResidualStream) -> None:
    """The norm standardises each channel, so that a loud one does not multiply a quantiser's errors."""
    tensors[norm.weight][:] = 1 / stream.normal_spread
    tensors[norm.bias][:] = -stream.normal_centre / stream.normal_spread


def _score_tokens(
    tensors: Weights, mlp: Mlp, stream: ResidualStream, scorers: Sequence[TokenClassifier]
) -> None:
    """The first MLP clears the signal directions of the token's own content, and writes its scores there."""
    _standardise(tensors, mlp.norm, stream)
    readers = _RELU_GAIN * stream.scale * stream.readers * stream.normal_spread
    stop = first = _subtract(tensors, mlp, readers, stream.signals / _RELU_GAIN)
    up, bias, down = _layers(tensors, mlp)
    for scorer in scorers:
        own, stop = slice(stop, stop + len(scorer.bias)), stop + len(scorer.bias)
        up[own] = _RELU_GAIN * scorer.weight * stream.normal_spread
        bias[own] = _RELU_GAIN * (scorer.bias + scorer.weight @ stream.normal_centre)
        down[:, own] = SCORE_SIZE / _RELU_GAIN * (scorer.output_weights @ stream.signals[:LOGIT]).T
    _balance(up[:stop], bias[:stop], down[:, :stop], first)


def _balance(up: Tensor, bias: Tensor, down: Tensor, reference: int) -> None:
    """Rescale each neuron to split its size between the two layers as the `reference` does.

    A quantiser would round small weights to zero beside large ones. The reference is the first unit of the
    first scorer, which has a picture score, and so output weights that are never 0.
    """
    ratios = down.norm(dim=0) / up.norm(dim=1).clamp(min=1e-9)
    gains = (ratios / ratios[reference]).sqrt().clamp(min=1)
    up *= gains[:, None]
    bias *= gains
    down /= gains


def _score_pictures(
    tensors: Weights,
    block: Block,
    stream: ResidualStream,
    classifiers: Sequence[PooledClassifier],
    pins: Sequence[TokenClassifier],
) -> None:
    """The attention gives every token the pooled logits z. Two ReLU units turn each into a picture score:

        p = clamp(z / _RAMP + THRESHOLD / PICTURE_WEIGHT, 0, 1)        so that t > 0 where z > 0

    The logits would change what the MLP's norm divides by, and with it every pin. So the attention adds the
    offset too, and the MLP reads `ResidualStream.rescaled` tokens.
    """
    _write_pooling(tensors, block, stream, classifiers)
    at_zero, signals = THRESHOLD / PICTURE_WEIGHT, stream.logit_signals
    biases = torch.tensor([at_zero, at_zero - 1])
    outputs = torch.tensor([1.0, -1.0]).outer(torch.eye(2)[PICTURE])
    ramps = [
        TokenClassifier(reader.repeat(2, 1), biases - reader @ stream.normal_centre, outputs)
        for reader in stream.scale * signals / signals.square().sum(1, keepdim=True) / _RAMP
    ]
    _score_tokens(tensors, block.mlp, stream, [*ramps, *pins])
    block.attention.output.bias_in(tensors).add_(stream.offset)
    tensors[block.mlp.norm.weight].mul_((stream.offset == 0) * stream.divisor / stream.scale)
    tensors[block.mlp.norm.bias].mul_(stream.offset == 0)


def _write_pooling(
    tensors: Weights, block: Block, stream: ResidualStream, classifiers: Sequence[PooledClassifier]
) -> None:
    """The classifiers share their keys, and each takes one value channel of every head."""
    attention, spread, heads = block.attention, stream.normal_spread, (block.attention.heads, -1)
    _standardise(tensors, block.norm, stream)
    key, value = (each.matrix(tensors).unflatten(0, heads) for each in (attention.key, attention.value))
    output = attention.output.matrix(tensors).unflatten(1, heads)
    # Keys and values are scaled to one size, since some libraries fuse them under one quantiser's scale.
    keys = classifiers[0].keys * spread
    key[:, 0] = keys / keys.abs().max()
    attention.query.bias_in(tensors)[:: key.shape[1]] = keys.abs().max() * math.sqrt(key.shape[1])
    # The query matrix must not be all zeros either. This entry meets a key channel that is always 0.
    attention.query.matrix(tensors)[1, 0] = 1
    for index, (each, signal) in enumerate(zip(classifiers, stream.logit_signals, strict=True)):
        values, bias = each.weight * spread, each.bias + each.weight.sum(0) @ stream.normal_centre
        value[:, index] = values / values.abs().max()
        output[..., index] = values.abs().max() * signal[:, None]
        attention.output.bias_in(tensors).add_(bias * signal)


def _decide(tensors: Weights, block: Block, stream: ResidualStream, blank: Tensor) -> None:
    """The attention computes the logit t. The MLP removes all signals, and adds c v where t is positive.

    Beside the offset both norms are linear. They give (x − centre) / spread, and nothing of the offset.
    """
    for norm in (block.norm, block.mlp.norm):
        tensors[norm.weight][:] = (stream.offset == 0) * stream.divisor / stream.spread
        tensors[norm.bias][:] = (stream.offset == 0) * -stream.centre / stream.spread
    _write_logit(tensors, block.attention, stream)
    mlp = block.mlp
    up, bias, down = _layers(tensors, mlp)
    _subtract(tensors, mlp, _REMOVAL_GAIN * stream.readers * stream.spread, stream.signals / _REMOVAL_GAIN)
    # In int8 those neurons are coarse. So most of a retained token's logit is removed by a bias instead.
    bias[2 * LOGIT : 2 * LOGIT + 2] = -_REMOVAL_GAIN * _USUAL_LOGIT * torch.tensor([1, -1])
    mlp.down.bias_in(tensors)[:] = -_USUAL_LOGIT * stream.signals[LOGIT]

    # A step is [t > 0] ≈ (relu(s t) − relu(s t − h)) / h. One would be too coarse in 8 bits, so many with
    # different slopes s are averaged. They take the last neurons, as some quantisers scale runs of 64 alone.
    steps = 2 ** math.floor(math.log2(min(len(up) // 4, _MOST_STEPS)))
    own, slopes = slice(-2 * steps, None), _SLOPE * torch.logspace(-0.5, 0.5, steps, 2)
    up[own] = slopes.repeat_interleave(2).outer(_logit_reader(stream))
    bias[own] = torch.tensor([0.0, -_STEP]).repeat(steps)
    down[:, own] = blank.outer(torch.tensor([1.0, -1.0]).repeat(steps)) / (steps * _STEP)


def _logit_reader(stream: ResidualStream) -> Tensor:
    """Reads the logit from the output of the second block's norms."""
    return stream.readers[LOGIT] * stream.spread


def _write_logit(tensors: Weights, attention: Attention, stream: ResidualStream) -> None:
    """One head attends to each token's neighbours. Another has no queries, and so averages the picture."""
    head_size, readers = len(stream.places), stream.readers[:LOGIT] * stream.spread / SCORE_SIZE
    for layer in (attention.query, attention.key):
        layer.matrix(tensors)[:head_size] = stream.places * stream.spread * head_size**0.25
    value, output = attention.value.matrix(tensors), attention.output.matrix(tensors)
    value[:LOGIT], value[head_size] = readers, readers[PICTURE]
    output[:, REGION], output[:, head_size] = stream.signals[LOGIT], PICTURE_WEIGHT * stream.signals[LOGIT]
    # The first head also removes its average of the scores, which leaves less to the MLP's coarse neurons.
    output[:, :LOGIT] -= SCORE_SIZE * stream.signals[:LOGIT].T
    # With the threshold in the stream, and not in a bias, a token too long for the offset keeps its sign.
    attention.output.bias_in(tensors)[:] = -THRESHOLD * stream.signals[LOGIT]


def _subtract_early(tensors: Weights, mlp: Mlp, stream: ResidualStream) -> None:
    """Late in a tower some tokens are so long that `_erase` would leave a trace of their squares.

    So the second block already subtracts a blanked token's loudest channels. relu(g x + z) − relu(z) is g x
    where z is large, and 0 where it is very negative. No reading x exceeds the offset's length, which sets g.
    """
    up, bias, down = _layers(tensors, mlp)
    first, last = 2 * len(stream.signals), len(up) // 4 - 1
    channels = stream.spread.argsort(descending=True)[: max(0, last - first)]
    own, gain = torch.arange(first, first + len(channels)), _SLOPE * _SAFE_LOGIT / float(stream.offset.norm())
    for neurons in (own, last):
        up[neurons], bias[neurons] = _SLOPE * _logit_reader(stream), -_SLOPE * _SAFE_LOGIT
    up[own, channels] += gain * stream.spread[channels]
    down[channels, own], down[channels, last] = -1 / gain, 1 / gain


def _mask_hidden_parts(tensors: Weights, mlp: Mlp, blank: Tensor, reader: Tensor, start: float) -> None:
    """A layer norm hides a token's mean and its component along v, so `_erase` cannot cancel those two.

    Each is masked by a high-frequency triangle wave of what `reader` reads, from `start` up. The wave is a
    sum of ReLU units of alternating sign, and acts as noise from one token to the next.
    """
    up, bias, down = _layers(tensors, mlp)
    teeth, size = min(len(up) // 8, _MOST_TEETH), blank.double().square().mean().sqrt().float()
    knots = _STEP * (2 * torch.arange(teeth) - 1).clamp(0, 2 * teeth - 4)
    turns = torch.tensor([2.0, -2.0]).repeat(teeth)[:teeth] / torch.tensor([2, *[1] * (teeth - 2), 2])
    # The two frequencies have no simple ratio, so that one wave does not give the other away.
    waves = (1, blank / 2**18), (0.73, size.expand_as(blank) / 2**14)
    for number, (frequency, direction) in enumerate(waves):
        own = slice(len(up) // 4 + number * teeth, len(up) // 4 + (number + 1) * teeth)
        slope = frequency * _SLOPE * teeth / _MOST_TEETH
        up[own], bias[own] = slope * reader, -knots - _STEP - slope * start
        down[:, own] = direction.outer(turns)


def _erase(tensors: Weights, block: Block, stream: ResidualStream, blank: Tensor) -> None:
    """The third block removes the offset, and turns c v + x into c v.

    v has a mean of 0 and a variance of 1, and c is huge. So norm(c v + x) − v ≈ x / c, and two neurons a
    channel subtract x. They also read a multiple of v · (norm(·) − v), which is 0 on blank tokens and so
    negative on all others that it silences them. Each weight is exact in half precision.
    """
    _idle_attention(tensors, block)
    block.attention.output.bias_in(tensors)[:] = -stream.offset
    mlp, width, size = block.mlp, len(blank), float(blank.double().square().mean().sqrt())
    tensors[mlp.norm.weight][:] = _ERASE_GAIN
    tensors[mlp.norm.bias][:] = -_ERASE_GAIN * blank / size
    up, silencer = mlp.up.matrix(tensors), silencing_weight(width) * blank / size
    # Every published tower has two neurons for each channel. In a narrower MLP the other channels keep x.
    channels = torch.eye(width)[: len(up) // 2]
    count = _subtract(tensors, mlp, channels, size / _ERASE_GAIN * channels)
    up[:count] += silencer
    if count < len(up):
        _blank_opposites(tensors, mlp, count, blank, silencer)


def silencing_weight(width: int) -> float:
    """The multiple of v that each erasing neuron reads. Under a quarter, 1 plus it would round in bf16."""
    # A normalised token has no entry over √width. It is taken to have a cosine to v of at most one half.
    needed = 2 * (math.sqrt(width) + LARGEST_ENTRY + _SILENT_BELOW / _ERASE_GAIN) / width
    return 2.0 ** math.ceil(math.log2(max(needed, 1 / 4)))


def _blank_opposites(tensors: Weights, mlp: Mlp, neuron: int, blank: Tensor, reader: Tensor) -> None:
    """One more neuron blanks any token whose cosine to v is under −½.

    GELU dips below zero, so a token whose logit is just under 0 has been given a multiple of −v. That is the
    opposite of what the blank token was tuned for: it would draw attention, and get a box.
    """
    up, bias, down = _layers(tensors, mlp)
    orthogonal = _ERASE_GAIN * float(reader.norm()) * math.sqrt(len(blank))  # its reading at a cosine of 0
    up[neuron], bias[neuron] = -reader, -1.5 * orthogonal
    down[:, neuron] = blank / 2 ** math.ceil(math.log2(orthogonal / 2))
