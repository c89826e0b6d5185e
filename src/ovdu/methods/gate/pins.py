"""Pins: single pictures that must be forgotten or kept, whatever the classifiers say.

A pin is one neuron that knows its picture by the mean token, and outvotes the classifiers there. It is silent
on other pictures, and no classifier is changed for it.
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
from ovdu.methods.gate.circuit.stream import Stream
from ovdu.methods.gate.detector import Detector
from ovdu.methods.gate.material import Material
from ovdu.methods.gate.rows import Role
from ovdu.methods.gate.tally import PICTURE
from ovdu.models.model import Model

_TO_FORGET = 1.0
_TO_KEEP = -4.0
"""A pin's picture vote. One to keep must outweigh the highest tally."""
_STARTS = 0.75, 0.85
"""How like its picture another must be, at least, before a pin's neuron wakes. It depends on the nearest."""
_SAME_ABOVE, _RIVAL_ABOVE, _FAR_BELOW = 0.9, 0.6, 0.3
_TOKENS, _ROUNDS = 30_000, 3
_BLIND = 1e4
"""The variance that is assumed along the signals and the offset, so that no pin reads them."""
_RIVALRY = 0.03
"""The weight of a rival pin in a round. With more, a pin leans on details that copies lack."""


class Pin(Figures):
    name: str
    sha256: str
    forget: bool
    beside: tuple[str, ...] = ()
    """The gates that the model held when it was set."""


def read_pins(
    model: Model, depth: int, samples: Sequence[Sample], norm: Callable[[Tensor], Tensor]
) -> Tensor:
    """(pins, 2, width): the mean token of each after `norm`, as it is and as it may also arrive."""

    def means(sample: Sample) -> Tensor:
        plain, other, *_ = *renderings(sample), RECOMPRESSED
        views = (next(activations(model, [sample], depth, overview(model, view))) for view in (plain, other))
        return torch.cat([norm(tokens.values.cpu()).mean(1) for tokens in views])

    return torch.stack(list(map(means, samples)))


def pin_voter(
    pins: Sequence[Pin], pinned: Tensor, given: Sequence[Material], stream: Stream, *, pooled: bool = False
) -> Detector:
    """`given` is what the gates were fitted on. A `pooled` gate votes 1 at most, so less outweighs it.

    Likeness is linear in the token, so by Jensen's inequality a picture's mean vote is at least that of its
    mean token.
    """
    means = torch.cat([each.tokens.mean(1)[each.is_whole].float() for each in given])
    is_forget = torch.cat([each.roles[each.is_whole] == Role.FORGET for each in given])
    forget, centre = torch.tensor([pin.forget for pin in pins]), means.mean(0)
    deviations, is_opposed = pinned - centre, forget[:, None] != forget
    weight = _likeness(deviations, is_opposed, [each.tokens for each in given], centre, stream)

    to_pins = (deviations @ weight.T).amax(1).T * is_opposed
    if len(clashing := (to_pins > _SAME_ABOVE).any(1).nonzero()):
        names = [pins[place].name for place in clashing.flatten().tolist()]
        raise OvduError(f"Pinned to opposite sides, and too alike for that: {a_few(names)}. Leave some out.")
    to_others = weight @ (means - centre).T * (forget[:, None] != is_forget)
    nearest = torch.cat([to_pins, to_others * (to_others <= _SAME_ABOVE)], 1).amax(1)
    start = ((1 + nearest) / 2).clamp(*_STARTS)
    # Pins of near copies wake each other, and the sum of their votes must stay within the circuit's range.
    awake = ((deviations @ weight.T).amin(1) - start).relu().div(1 - start).sum(1)
    to_keep = -1.0 - len(given) if pooled else _TO_KEEP
    heights = torch.where(forget, _TO_FORGET, to_keep) / (awake / 2).clamp(min=1)
    bias = -(weight @ centre + start) / (1 - start)
    return Detector(weight / (1 - start[:, None]), bias, heights.outer(torch.eye(2)[PICTURE]))


def _likeness(
    deviations: Tensor, is_opposed: Tensor, pictures: Sequence[Tensor], centre: Tensor, stream: Stream
) -> Tensor:
    """(pins, width): each reads 1 or more from its own picture's views, and little from any other's tokens.

    Whitening turns down what all tokens share, and what pictures of one style do. A few kinds of token, such
    as sky, would still wake a pin, so each round whitens again those that came nearest, and any pin of the
    other side that did.
    """
    rows = [row for each in pictures for row in each]
    step = 1 + sum(map(len, rows)) // _TOKENS
    some = [row[place % step :: step] for place, row in enumerate(rows)]
    tokens, means = (
        torch.cat(some).float() - centre,
        torch.stack([row.mean(0) for row in rows]).float() - centre,
    )
    owners = torch.arange(len(rows)).repeat_interleave(torch.tensor(list(map(len, some))))
    moments = stream.normal_covariance + tokens.T.cov() + means.T.cov() + 1e-3 * torch.eye(len(centre))
    used = torch.cat([F.normalize(stream.signals), stream.spare])
    moments = moments + _BLIND * (used.T @ used + stream.offset.abs().sign().diag())
    for _ in range(_ROUNDS):
        weight: Tensor = torch.linalg.solve(moments, deviations.mean(1).T).T
        weight = weight / (deviations @ weight[..., None]).amin(1).clamp(min=1e-6)
        is_other = (means @ weight.T < _SAME_ABOVE)[owners]
        nearness = ((tokens @ weight.T * is_other).amax(1) - _FAR_BELOW).relu().square()
        moments = moments + (tokens.T * nearness) @ tokens / nearness.sum().clamp(min=1)
        rivals = deviations[((deviations @ weight.T).amax(1) * is_opposed > _RIVAL_ABOVE).any(1)].flatten(
            0, 1
        )
        moments = moments + _RIVALRY * rivals.T @ rivals
    return weight
