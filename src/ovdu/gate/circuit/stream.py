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
_CONTRAST = 0.5
"""By how much a head's logit for the token itself exceeds that for a far one, beyond log(tokens / 14).
With more, an unusual token attends to itself alone, and its one vote blanks it."""
_RIDGE = 1e-3
_SENSITIVITY = 1 / 3
"""Its weight beside the variance, in choosing the signals. More spares embeddings, and less spares tokens."""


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
    """(3, width): directions that tokens hardly use. They carry the two votes and the tally."""
    places: Tensor
    """(head size, width). It reads from a token where it lies, so that neighbours' readings are alike."""

    @classmethod
    def of(cls, tokens: Tensor, sensitivity: Tensor, head_size: int) -> Self:
        """From `tokens`, (pictures, tokens, width), and the second moments of the output's gradient."""
        count, width = tokens.shape[1:]
        rows = tokens.flatten(0, 1)
        normal, rows = normalised(rows), rows - rows.mean(1, keepdim=True)
        centre, spread = rows.mean(0), rows.std(0).clamp(min=1e-6)
        covariance, quietest = rows.T.cov(), (centre.square() + spread.square()).argsort()[:2]

        # A layer norm hides the direction of all ones, and the ballast fills its two channels.
        taken = torch.cat([torch.ones(1, width), torch.eye(width)[quietest]]).double()
        free = torch.linalg.svd(taken).Vh[len(taken) :]
        # Tokens lose what they hold along the signals. The very quietest directions are those that later
        # layers amplify most, so both must be low.
        varying, felt = (_relative(free @ each.double() @ free.T) for each in (covariance, sensitivity))
        directions = torch.linalg.eigh(varying + _SENSITIVITY * felt).eigenvectors[:, :3]
        quiet = (directions.T @ free).float().index_fill(1, quietest, 0)
        unit = max(float(rows.norm(dim=1).median()), _CLEARANCE * float((rows @ quiet.T).std(0).max()))
        signals = _SIGNAL * unit * quiet
        size = min(2 ** round(math.log2(_BALLAST * unit)), _LARGEST_BALLAST)
        ballast = torch.zeros(width).index_put([quietest], torch.tensor([size, -size]).float())

        # Blind to the signals. Otherwise tokens that vote attend to each other, and stray ones are blanked.
        blind = torch.eye(width) - quiet.T @ quiet
        standard = ((rows - centre) @ blind / spread).index_fill(1, quietest, 0)
        places = _place_reader(standard, count, head_size) / spread @ blind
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


def _relative(moments: Tensor) -> Tensor:
    """To one of its low eigenvalues."""
    low: Tensor = torch.linalg.eigvalsh(moments)[len(moments) // 16]
    return moments / low.clamp(min=1e-30)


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
