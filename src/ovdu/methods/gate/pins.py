"""Pins: single pictures that must be forgotten or kept, whatever the classifiers say.

A pin is one ReLU unit that recognises its picture by the mean token m, and outweighs the classifiers there:

    picture score = ± relu((similarity(x) − start) / (1 − start))        similarity(x) = w · (x − centre)

w is a linear discriminant, scaled so that similarity(m) = 1. ReLU is convex, so the mean over a picture's
tokens is at least the value at m. The unit is silent on other pictures, and no classifier is changed for it.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.data.catalogue import Sample
from ovdu.data.views import RECOMPRESSED
from ovdu.errors import OvduError, a_few
from ovdu.evaluation.embedding import activations, overview
from ovdu.evaluation.metrics import Figures
from ovdu.evaluation.outcomes import renderings
from ovdu.methods.gate.residual_stream import ResidualStream
from ovdu.methods.gate.token_classifier import PICTURE, TokenClassifier
from ovdu.methods.gate.token_data import Role, TokenData
from ovdu.models.model import Model

_START_RANGE = 0.75, 0.85  # within it, a unit starts half-way to the nearest picture of the other side
_SAME_ABOVE = 0.9  # the similarity of a near copy, which a pin cannot tell from its own picture
_HARD_TOKEN_ABOVE, _HARD_PIN_ABOVE = 0.3, 0.6  # the similarities from which these are hard negatives
_HARD_PIN_WEIGHT = 0.03  # with more, a pin relies on details that copies of its picture lack
_MOST_TOKENS, _ROUNDS = 30_000, 3  # they limit the time, since every change fits the pins again
_BLIND = 1e4  # the variance that is assumed along the signals and the offset, so that no pin reads them


class Pin(Figures):
    name: str
    sha256: str
    forget: bool
    beside: tuple[str, ...] = ()
    """The gates that the model held when the pin was set."""


def read_pins(
    model: Model, depth: int, samples: Sequence[Sample], norm: Callable[[Tensor], Tensor]
) -> Tensor:
    """(pins, 2, width): each picture's mean token after `norm`, as it is and in a second view.

    That is the picture without its alpha channel if it has one, and otherwise a recompressed copy.
    """

    def means(sample: Sample) -> Tensor:
        plain, other, *_ = *renderings(sample), RECOMPRESSED
        views = (next(activations(model, [sample], depth, overview(model, view))) for view in (plain, other))
        return torch.cat([norm(tokens.values.cpu()).mean(1) for tokens in views])

    return torch.stack(list(map(means, samples)))


def pin_units(
    pins: Sequence[Pin], pinned: Tensor, given: Sequence[TokenData], stream: ResidualStream, keep_score: float
) -> TokenClassifier:
    """A unit for each pin, which scores 1 to forget and `keep_score` to keep. `given` is the gates' data."""
    means = torch.cat([each.tokens.mean(1)[each.is_whole].float() for each in given])
    is_forget = torch.cat([each.roles[each.is_whole] == Role.FORGET for each in given])
    forget, centre = torch.tensor([pin.forget for pin in pins]), means.mean(0)
    deviations, is_opposed = pinned - centre, forget[:, None] != forget
    weight = _discriminants(deviations, is_opposed, [each.tokens for each in given], centre, stream)

    similarities = deviations @ weight.T  # (pictures of pins, views, units)
    to_pins = similarities.amax(1).T * is_opposed
    if len(clashing := (to_pins > _SAME_ABOVE).any(1).nonzero()):
        names = [pins[index].name for index in clashing.flatten().tolist()]
        raise OvduError(f"Pinned to opposite sides, and too alike for that: {a_few(names)}. Leave some out.")
    to_others = weight @ (means - centre).T * (forget[:, None] != is_forget)
    nearest = torch.cat([to_pins, to_others * (to_others <= _SAME_ABOVE)], 1).amax(1)
    start = ((1 + nearest) / 2).clamp(*_START_RANGE)
    # Pins of near copies fire together, and the sum of their scores must stay within the circuit's range.
    firing = (similarities.amin(1) - start).relu().div(1 - start).sum(1)
    scores = torch.where(forget, 1.0, keep_score) / (firing / 2).clamp(min=1)
    bias = -(weight @ centre + start) / (1 - start)
    return TokenClassifier(weight / (1 - start[:, None]), bias, scores.outer(torch.eye(2)[PICTURE]))


def _discriminants(
    deviations: Tensor, is_opposed: Tensor, pictures: Sequence[Tensor], centre: Tensor, stream: ResidualStream
) -> Tensor:
    """(pins, width): w ∝ Σ⁻¹ (m − centre), which reads at least 1 from both views of its own picture.

    Σ starts as the covariance of tokens and of pictures' means, which turns down what they all share. A few
    kinds of token, such as sky, would still fire a pin. So each round adds the hard negatives to Σ: the
    tokens of other pictures, and the pins of the other side, that are most similar.
    """
    rows = [row for each in pictures for row in each]
    stride = 1 + sum(map(len, rows)) // _MOST_TOKENS
    some = [row[index % stride :: stride] for index, row in enumerate(rows)]
    tokens = torch.cat(some).float() - centre
    means = torch.stack([row.mean(0) for row in rows]).float() - centre
    owners = torch.arange(len(rows)).repeat_interleave(torch.tensor(list(map(len, some))))
    moments = stream.normal_covariance + tokens.T.cov() + means.T.cov() + 1e-3 * torch.eye(len(centre))
    used = torch.cat([F.normalize(stream.signals), stream.spare])
    moments = moments + _BLIND * (used.T @ used + stream.offset.abs().sign().diag())
    for _ in range(_ROUNDS):
        weight: Tensor = torch.linalg.solve(moments, deviations.mean(1).T).T
        weight = weight / (deviations @ weight[..., None]).amin(1).clamp(min=1e-6)
        is_other = (means @ weight.T < _SAME_ABOVE)[owners]
        hardness = ((tokens @ weight.T * is_other).amax(1) - _HARD_TOKEN_ABOVE).relu().square()
        moments = moments + (tokens.T * hardness) @ tokens / hardness.sum().clamp(min=1)
        is_hard = ((deviations @ weight.T).amax(1) * is_opposed > _HARD_PIN_ABOVE).any(1)
        hard_pins = deviations[is_hard].flatten(0, 1)
        moments = moments + _HARD_PIN_WEIGHT * hard_pins.T @ hard_pins
    return weight
