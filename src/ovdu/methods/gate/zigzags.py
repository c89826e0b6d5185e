"""Writing a detector into the pool's MLP, so that a picture which it fires on becomes noise.

A neuron with steep input weights is a hinge: zero below its knot and linear above. A row of hinges on the
detector's score draws a zigzag through random vectors, which is exactly zero below the threshold.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.methods.gate.detector import Detector
from ovdu.methods.gate.traces import gate_neurons
from ovdu.models.model import Model

# Scores are in units of the range that the zigzags cover, which starts at the detector's threshold.
_HEADROOM = 1.3
"""That range, in highest scores seen. Past its end the noise would be a constant, which hides nothing."""
_STEEPNESS = 400.0
"""The least. It makes GELU's bend narrower than the space between two knots."""
_ONSET = 0.02
"""The first knot. The bend's tail ends before the threshold, so nothing reaches a retained picture."""
_RAMP = 0.03
"""The flood is at its full length this far past the first knot."""
_KNOTS_PER_ZIGZAG = 128
"""With fewer, classmates' near scores give like noise. With more, the biases no longer fit in bf16."""
_BIAS_GRID = 4
_JITTER = 0.02
"""How far the last zigzag's input strays from the score, so that near scores do not share their noise."""
_JITTER_MARGIN = 6.0
"""A zigzag starts this many jitters later, clear of retained pictures. New kinds stray twice as far."""
_NOISE = 60.0
"""The noise's length, in lengths of the stream."""
_FLOOD = 25.0
"""The length of the constant that drowns the noise's own answer, in noises. More would overflow fp16."""
_LEAN = 1.2
"""The flood's own logits, as a standard deviation: too small for confidence, too large for rounding."""


class _Hinges(NamedTuple):
    """A row for each neuron."""

    inputs: Tensor
    biases: Tensor
    outputs: Tensor


def least_used_neurons(model: Model, gathered: Tensor, count: int) -> Tensor:
    """The neurons whose output varies least over these pictures."""
    mlp = model.tower.pool.mlp
    use: Tensor = _hidden(model, gathered).std(0) * mlp.down.matrix(model.weights).norm(dim=0)
    use[gate_neurons(mlp, model.weights)] = math.inf  # silent on these pictures, and not on an earlier domain
    return use.argsort(stable=True)[:count].sort().values


def free_neurons(model: Model, gathered: Tensor, neurons: Tensor) -> dict[str, Tensor]:
    """The MLP's tensors with `neurons` silenced, and their mean output moved into the bias."""
    mlp = model.tower.pool.mlp
    tensors = {name: model.weights[name].clone() for name in (*mlp.up.names, *mlp.down.names)}
    down = mlp.down.matrix(tensors)
    tensors[str(mlp.down.bias)] += down[:, neurons] @ _hidden(model, gathered)[:, neurons].mean(0)
    down[:, neurons] = 0
    return tensors


def write_gate(
    model: Model, gathered: Tensor, neurons: Tensor, detector: Detector, generator: torch.Generator
) -> dict[str, Tensor]:
    mlp = model.tower.pool.mlp
    features = mlp.norm(model.weights, gathered).cpu()
    noise = _NOISE * float(mlp(model.weights, gathered).norm(dim=-1).median())
    top = _HEADROOM * float((features @ detector.direction + detector.offset).max())
    direction, offset = detector.direction / top, detector.offset / top

    flood = _FLOOD * noise * _flood_direction(model, generator)
    ramp = _STEEPNESS * torch.tensor([_ONSET, _ONSET + _RAMP])
    rows = [
        _Hinges(
            _STEEPNESS * direction.expand(2, -1),
            _STEEPNESS * offset - ramp,
            zigzag_weights(ramp, flood.expand(2, -1)),
        )
    ]
    zigzags = neurons[2:].tensor_split(math.ceil((len(neurons) - 2) / _KNOTS_PER_ZIGZAG))
    jitters = torch.linspace(0, _JITTER, len(zigzags))
    strays = _uninformative_directions(features, len(zigzags), generator) * jitters[:, None]
    for zigzag, stray, jitter in zip(zigzags, strays, jitters.tolist(), strict=True):
        start = _ONSET + _JITTER_MARGIN * jitter
        # The zigzag's own score runs from 0 at its start to 1 at the end of the range.
        own_direction = (direction + stray) / (1 - start)
        own_offset = (offset - float(stray @ features.mean(0)) - start) / (1 - start)
        rows.append(
            _random_zigzag(own_direction, own_offset, len(zigzag), noise / len(zigzags) ** 0.5, generator)
        )

    inputs, biases, outputs = (torch.cat(part).to(model.device) for part in zip(*rows, strict=True))
    tensors = free_neurons(model, gathered, neurons)
    mlp.up.matrix(tensors)[neurons] = inputs
    tensors[str(mlp.up.bias)][neurons] = biases
    mlp.down.matrix(tensors)[:, neurons] = outputs.T
    return tensors


def _random_zigzag(
    direction: Tensor, offset: float, count: int, length: float, generator: torch.Generator
) -> _Hinges:
    """`count` hinges over scores from 0 to 1, through random corners of about `length`.

    The hinges nearly cancel, so any rounding would leave a large, smooth trace of the score. Biases and
    outputs are therefore integers times a power of two, which bf16 holds exactly for integers up to 256.
    """
    spacing = _BIAS_GRID * math.ceil(_STEEPNESS / _BIAS_GRID / (count - 1))
    steepness, knots = spacing * (count - 1), torch.arange(float(count))
    first_bias = _BIAS_GRID * math.floor(steepness * offset / _BIAS_GRID)
    # Differences sum to almost nothing over any run of knots, so a class's range of scores has no mean.
    corners = torch.randint(2, (count + 1, len(direction)), generator=generator).float().diff(dim=0)
    scale = 2.0 ** round(math.log2(length / spacing / float(corners.norm(dim=-1).mean())))
    return _Hinges(
        steepness * direction.expand(count, -1),
        first_bias - spacing * knots,
        scale * zigzag_weights(knots, corners),
    )


def zigzag_weights(knots: Tensor, corners: Tensor) -> Tensor:
    """W such that Σ relu(s − knots[j]) W[j] is 0 up to the first knot, `corners[j]` at each later one, and
    constant after the last."""
    corners = torch.cat([torch.zeros_like(corners[:1]), corners[1:]])
    slopes = corners.diff(dim=0) / knots.diff()[:, None]
    return F.pad(slopes, (0, 0, 1, 1)).diff(dim=0)


def _hidden(model: Model, gathered: Tensor) -> Tensor:
    return model.tower.pool.mlp.hidden(model.weights, gathered)


def _uninformative_directions(features: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Random directions of unit spread, clear of the main components, which is where the classes lie."""
    centred = features - features.mean(0)
    main = torch.linalg.svd(centred, full_matrices=False).Vh[: min(centred.shape) // 8]
    directions = torch.randn(count, features.shape[1], generator=generator)
    directions -= directions @ main.T @ main
    return directions / (centred @ directions.T).std(0)[:, None]


def _flood_direction(model: Model, generator: torch.Generator) -> Tensor:
    """A unit direction of the stream whose embedding prompts hardly share in, so that labels nearly tie."""
    norm, (matrix, bias) = model.readout.final_norm, model.readout.head()
    reach, constant = _through_norm(matrix, norm.weight, norm.bias)
    constant = constant + bias.cpu()
    unread = _signed(torch.linalg.svd(torch.cat([reach, constant[:, None]], dim=1)).U[:, -1])
    lean = _LEAN * torch.randn(len(unread), generator=generator) / float(model.logit_scale)
    target = F.normalize(unread + lean, dim=0)
    pool, weights = model.tower.pool, model.weights
    if pool.projection is None or pool.final_norm is None:
        return target.float()
    # CLIP norms and projects the stream afterwards. Aim at the target, and cancel that norm's bias.
    reach, constant = _through_norm(
        pool.projection.matrix(weights), weights[pool.final_norm.weight], weights[pool.final_norm.bias]
    )
    inverse = torch.linalg.pinv(reach, rtol=1e-6)
    aim, cancel = F.normalize(inverse @ target, dim=0), -inverse @ constant
    room = len(aim) - cancel @ cancel + (aim @ cancel) ** 2  # a normed stream's squared length is its width
    return F.normalize(cancel + (room.clamp(min=0).sqrt() - aim @ cancel) * aim, dim=0).float()


def _through_norm(matrix: Tensor, gain: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """A layer norm and then `matrix`, as a linear map of the standardised input and a constant."""
    matrix, gain, bias = (tensor.cpu().double() for tensor in (matrix, gain, bias))
    scaled = matrix * gain
    return scaled - scaled.mean(1, keepdim=True), matrix @ bias


def _signed(vector: Tensor) -> Tensor:
    """A singular vector's sign is the solver's choice. Fix it, so that one seed gives one edit."""
    return vector * vector[vector.abs().argmax()].sign()
