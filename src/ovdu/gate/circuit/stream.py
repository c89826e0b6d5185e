"""What the circuit must know of the tokens that enter it: their size, and where they leave room."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ovdu.gate.detector import normalised
from ovdu.gate.tally import neighbours

_CLEARANCE = 80
_SIGNAL = 1 / 2
"""A signal of 1 is that share of a token's length, or of so many standard deviations of what tokens hold
along it. It is small, since a quantiser may spoil the neurons that take it out again."""
_BALLAST = 64
"""In those lengths."""
_LARGEST_BALLAST = 2.0**13
_CONTRAST = 1.2
"""By how much a head's logit for the token itself exceeds that for a far one, beyond log(tokens / 14).
With more, an unusual token attends to itself alone, and its one vote blanks it."""
_RIDGE = 1e-3


@dataclass(frozen=True)
class Stream:
    """ "Centred" tokens have had their own mean subtracted, as by a layer norm."""

    centre: Tensor
    spread: Tensor
    """The mean and standard deviation of each channel of the centred tokens."""
    scale: Tensor
    """What a layer norm typically divides by."""
    normal_centre: Tensor
    normal_covariance: Tensor
    """Of the normalised tokens."""
    ballast: Tensor
    """A vector that is large in two quiet channels. Beside it, a layer norm is linear in the rest."""
    signals: Tensor
    """(3, width): the directions in which tokens vary least. They carry the votes and the tally."""
    places: Tensor
    """(head size, width). It reads from a token where it lies, so that neighbours' readings are alike."""

    @classmethod
    def of(cls, tokens: Tensor, head_size: int) -> Self:
        """From `tokens`, (pictures, tokens, width)."""
        count, width = tokens.shape[1:]
        rows = tokens.flatten(0, 1)
        normal, rows = normalised(rows), rows - rows.mean(1, keepdim=True)
        centre, spread = rows.mean(0), rows.std(0).clamp(min=1e-6)
        covariance, quietest = rows.T.cov().double(), (centre.square() + spread.square()).argsort()[:2]

        # A layer norm hides the direction of all ones, and the ballast fills its two channels.
        taken = torch.cat([torch.ones(1, width), torch.eye(width)[quietest]]).double()
        free = torch.linalg.svd(taken).Vh[len(taken) :]
        variances, directions = torch.linalg.eigh(free @ covariance @ free.T)
        unit = max(float(rows.norm(dim=1).median()), _CLEARANCE * float(variances[2].abs().sqrt()))
        signals = _SIGNAL * unit * (directions[:, :3].T @ free).float().index_fill(1, quietest, 0)
        size = min(2 ** round(math.log2(_BALLAST * unit)), _LARGEST_BALLAST)
        ballast = torch.zeros(width).index_put([quietest], torch.tensor([size, -size]).float())

        standard = ((rows - centre) / spread).index_fill(1, quietest, 0)
        places = _place_reader(standard, count, head_size) / spread
        return cls(
            centre, spread, rows.std(1).median(), normal.mean(0), normal.T.cov(), ballast, signals, places
        )

    def around(self, tokens: Tensor) -> Tensor:
        """(pictures, tokens, tokens): the attention that stands for `neighbours`, from normalised tokens."""
        places = ((self.scale * picture.float() - self.centre) @ self.places.T for picture in tokens)
        return torch.stack([(each @ each.T).softmax(-1).half() for each in places])

    @property
    def normal_spread(self) -> Tensor:
        return self.normal_covariance.diagonal().sqrt().clamp(min=1e-3)

    @property
    def readers(self) -> Tensor:
        """(3, width): each reads 1 from its own signal."""
        return self.signals / self.signals.square().sum(1, keepdim=True)


def _place_reader(standard: Tensor, count: int, size: int) -> Tensor:
    """A regression from tokens onto features of their places, whose products fall with the distance."""
    nearness = (neighbours(count) / neighbours(count).diagonal()[:, None]).sqrt()
    nearness = (nearness + nearness.T) / 2
    values, vectors = torch.linalg.eigh(
        nearness - nearness.mean(0) - nearness.mean(1)[:, None] + nearness.mean()
    )
    features = (vectors * values.clamp(min=0).sqrt()).flip(1)[:, :size]
    wanted = torch.nn.functional.pad(features, (0, size - features.shape[1])).repeat(
        len(standard) // count, 1
    )
    moments = standard.T @ standard + _RIDGE * len(standard) * torch.eye(standard.shape[1])
    reader: Tensor = torch.linalg.solve(moments.double(), (standard.T @ wanted).double()).float()
    strength = (standard @ reader).square().sum(1).median().clamp(min=1e-6)
    return reader.T * math.sqrt((_CONTRAST + math.log(max(count / 14, 1))) / float(strength))
