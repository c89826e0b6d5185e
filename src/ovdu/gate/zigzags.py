"""Writing a detector into the pool's MLP, so that a picture which it fires on becomes noise.

A neuron with steep input weights is a hinge: zero below its knot and linear above. A row of hinges on the
detector's score draws a zigzag through random vectors, which is exactly zero below the threshold.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.gate.detector import scores
from ovdu.gate.traces import gate_neurons
from ovdu.models.model import Model
from ovdu.models.null_answer import through_norm
from ovdu.models.parts import Weights
from ovdu.progress import warn
from ovdu.scoring.metrics import cosines

# Scores are in units of the range that the zigzags cover, which starts at the detector's threshold.
_HEADROOM = 1.3
"""That range, in highest scores seen. Past its end the noise would be a constant, which hides nothing."""
_LEAST_RANGE = 0.1
"""A detector that fires on nothing must not turn the zigzags round."""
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
_FEWEST_NEURONS = 16
_NEURON_SHARES = (1 / 4, 3 / 16, 1 / 8, 1 / 16, 1 / 32)


class _Hinges(NamedTuple):
    """A row for each neuron."""

    inputs: Tensor
    biases: Tensor
    outputs: Tensor


def make_room(model: Model, gathered: Tensor, features: Tensor, null: Tensor, min_cosine: float) -> Weights:
    """As many of the least used neurons as leave the retained pictures' `gathered` tokens at `min_cosine`."""
    pool, weights = model.tower.pool, model.weights
    hidden, down = (
        pool.mlp.activation(pool.mlp.up(weights, features.to(model.device))),
        pool.mlp.down.matrix(weights),
    )
    use = hidden.std(0) * down.norm(dim=0)
    use[gate_neurons(pool.mlp, weights)] = math.inf  # silent on these pictures, and not on an earlier domain
    before = pool.finish(weights, gathered).embedding
    for share in _NEURON_SHARES:
        neurons = use.argsort(stable=True)[: max(_FEWEST_NEURONS, int(share * len(use)))].sort().values
        room = {"neurons": neurons.cpu(), "mean": (down[:, neurons] @ hidden[:, neurons].mean(0)).cpu()}
        after = pool.finish(model.with_weights(write(model, [room])).weights, gathered).embedding
        if cosines(before, after).median() >= min_cosine:
            break
    else:
        warn(f"This model cannot spare {len(neurons)} neurons and keep embeddings at cosine {min_cosine}.")
    noise = _NOISE * pool.mlp(weights, gathered).norm(dim=-1).median().cpu()
    return room | {"noise": noise, "flood": _FLOOD * noise * _flood_direction(model, null)}


def write(model: Model, payloads: Sequence[Weights]) -> dict[str, Tensor]:
    """The MLP's tensors, with each gate's neurons replaced by their mean, and by any hinges."""
    mlp = model.tower.pool.mlp
    tensors = {name: model.weights[name].cpu().clone() for name in (*mlp.up.names, *mlp.down.names)}
    for payload in payloads:
        neurons = payload["neurons"]
        mlp.down.bias_in(tensors).add_(payload["mean"])
        mlp.down.matrix(tensors)[:, neurons] = 0
        if "inputs" in payload:
            mlp.up.matrix(tensors)[neurons] = payload["inputs"]
            mlp.up.bias_in(tensors)[neurons] = payload["biases"]
            mlp.down.matrix(tensors)[:, neurons] = payload["outputs"].T
    return tensors


def armed(payload: Weights, detector: Tensor, features: Tensor) -> Weights:
    """`payload` with the hinges of a detector that was fitted on `features`."""
    neurons, noise, flood = payload["neurons"], float(payload["noise"]), payload["flood"]
    generator = torch.Generator().manual_seed(int(payload["seed"]))
    top = _HEADROOM * max(float(scores(detector, features).max()), _LEAST_RANGE)
    direction, offset = detector[:-1] / top, float(detector[-1]) / top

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

    return {**payload, **dict(zip(_Hinges._fields, map(torch.cat, zip(*rows, strict=True)), strict=True))}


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


def _uninformative_directions(features: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Random directions of unit spread, clear of the main components, which is where the classes lie."""
    centred = features - features.mean(0)
    main = torch.linalg.svd(centred, full_matrices=False).Vh[: min(centred.shape) // 8]
    directions = torch.randn(count, features.shape[1], generator=generator)
    directions -= directions @ main.T @ main
    return directions / (centred @ directions.T).std(0)[:, None]


def _flood_direction(model: Model, null: Tensor) -> Tensor:
    """The unit direction of the stream that gives the embedding `null`."""
    pool, weights = model.tower.pool, model.weights
    if pool.projection is None or pool.final_norm is None:
        return null
    # CLIP norms and projects the stream afterwards. Aim at the embedding, and cancel that norm's bias.
    reach, constant = through_norm(
        pool.projection.matrix(weights), weights[pool.final_norm.weight], weights[pool.final_norm.bias]
    )
    inverse = torch.linalg.pinv(reach, rtol=1e-6)
    aim, cancel = F.normalize(inverse @ null.double(), dim=0), -inverse @ constant
    room = len(aim) - cancel @ cancel + (aim @ cancel) ** 2  # a normed stream's squared length is its width
    return F.normalize(cancel + (room.clamp(min=0).sqrt() - aim @ cancel) * aim, dim=0).float()
