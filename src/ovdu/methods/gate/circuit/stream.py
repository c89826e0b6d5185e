"""What the circuit must know of the tokens that enter it: their size, and where they leave room."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.methods.gate.detector import normalised
from ovdu.methods.gate.tally import REGION, neighbours

_CLEARANCE = 80
_SIGNAL = 1 / 2
"""A signal of 1 is that share of a token's length, or of so many standard deviations of what tokens hold
along it. It is small, since a quantiser may spoil the neurons that take it out again."""
_LOGIT = 1 / 8
"""A logit of 1 is that share of a token's length, about six times what a token holds along its direction."""
_OFFSET = 16
"""The least length of the layer-norm offset, in those lengths. A norm beside it is then linear to 0.2%."""
_OFFSET_ENTRY = 192
"""Some runtimes square a layer norm's input in fp16, which overflows from 256."""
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
    offset: Tensor
    """A vector that is large in a few quiet channels. Beside it, a layer norm is linear in the rest."""
    signals: Tensor
    """(3, width): directions that tokens hardly use. They carry the two votes and the tally."""
    spare: Tensor
    """(head size − 1, width): the next such directions, of unit length. They carry further gates' logits."""
    places: Tensor
    """(head size, width). It reads from a token where it lies, so that neighbours' readings are alike."""

    @classmethod
    def of(cls, tokens: Tensor, sensitivity: Tensor, head_size: int) -> Self:
        """From `tokens`, (pictures, tokens, width), and the second moments of the output's gradient."""
        count, width = tokens.shape[1:]
        rows = tokens.flatten(0, 1)
        normal, rows = normalised(rows), rows - rows.mean(1, keepdim=True)
        centre, spread = rows.mean(0), rows.std(0).clamp(min=1e-6)
        covariance, length = rows.T.cov(), float(rows.norm(dim=1).median())
        if count > math.isqrt(count) ** 2:  # a class token is unlike the others, and matters as much as all
            firsts = rows[::count] - centre
            covariance = covariance + firsts.T @ firsts / len(firsts)
        pairs = min(math.ceil((_OFFSET * length / _OFFSET_ENTRY) ** 2 / 2), width // 8)
        quietest = (centre.square() + spread.square()).argsort()[: 2 * pairs]
        # Where a tower's tokens are too long for both, the gate must at least work in fp32.
        size = _OFFSET_ENTRY * 2 ** max(
            0, round(math.log2(_OFFSET * length / _OFFSET_ENTRY / math.sqrt(2 * pairs)))
        )
        offset = torch.zeros(width).index_put([quietest], size * torch.tensor([1.0, -1.0]).repeat(pairs))

        # A layer norm hides the direction of all ones, and the offset fills its channels.
        taken = torch.cat([torch.ones(1, width), torch.eye(width)[quietest]]).double()
        free = torch.linalg.svd(taken).Vh[len(taken) :]
        # Tokens lose what they hold along the signals. The very quietest directions are those that later
        # layers amplify most, so both must be low.
        varying, felt = (_relative(free @ each.double() @ free.T) for each in (covariance, sensitivity))
        directions = torch.linalg.eigh(varying + _SENSITIVITY * felt).eigenvectors[:, : 2 + head_size]
        quiet, spare = (directions.T @ free).float().index_fill(1, quietest, 0).tensor_split([3])
        quiet = quiet.flip(0)  # every gate uses the last two signals, so they get the best directions
        signals = _SIGNAL * max(length, _CLEARANCE * float((rows @ quiet.T).std(0).max())) * quiet

        # Blind to the signals. Otherwise tokens that vote attend to each other, and stray ones are blanked.
        blind = torch.eye(width) - quiet.T @ quiet
        standard = ((rows - centre) @ blind / spread).index_fill(1, quietest, 0)
        places = _place_reader(standard, count, head_size) / spread @ blind
        moments = centre, spread, rows.std(1).median(), normal.mean(0), normal.T.cov()
        return cls(*moments, offset, signals, spare, places)

    def around(self, tokens: Tensor) -> Tensor:
        """(pictures, tokens, tokens): the attention that stands for `neighbours`, from normalised tokens."""
        places = ((self.scale * picture.float() - self.centre) @ self.places.T for picture in tokens)
        return torch.stack([(each @ each.T).softmax(-1).half() for each in places])

    @property
    def normal_spread(self) -> Tensor:
        return self.normal_covariance.diagonal().sqrt().clamp(min=1e-3)

    @property
    def length(self) -> float:
        """Of a typical token."""
        return float(self.scale) * math.sqrt(len(self.centre))

    @property
    def overflows_fp16(self) -> bool:
        return bool(self.offset.half().square().isinf().any())

    @property
    def divisor(self) -> Tensor:
        """What a layer norm divides by beside the offset."""
        return (self.offset.square().mean() + self.scale.square()).sqrt()

    def rescaled(self, tokens: Tensor) -> Tensor:
        """What such a norm makes of tokens, on the scale of normalised ones."""
        return (tokens - tokens.mean(-1, keepdim=True)) / self.scale

    def for_pooled(self, count: int) -> Self:
        """With only the signals that `count` pooled classifiers need, since tokens lose a little along each.

        There is no region vote, and the first logit travels where the tally will, once it has been read.
        """
        others = self.signals.index_fill(0, torch.tensor(REGION), 0)
        return replace(self, signals=torch.cat([others, self.signals[-1].norm() * self.spare[: count - 1]]))

    @property
    def logit_signals(self) -> Tensor:
        """(classifiers, width), of a stream `for_pooled`."""
        return _LOGIT * self.length * F.normalize(self.signals[2:])

    @property
    def readers(self) -> Tensor:
        """(signals, width): each reads 1 from its own signal."""
        return self.signals / self.signals.square().sum(1, keepdim=True).clamp(min=1e-12)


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
    wanted = F.pad(features, (0, size - features.shape[1])).repeat(len(standard) // count, 1)
    moments = standard.T @ standard + _RIDGE * len(standard) * torch.eye(standard.shape[1])
    reader: Tensor = torch.linalg.solve(moments.double(), (standard.T @ wanted).double()).float()
    strength = (standard @ reader).square().sum(1).median().clamp(min=1e-6)
    return reader.T * math.sqrt((_CONTRAST + math.log(max(count / 14, 1))) / float(strength))
