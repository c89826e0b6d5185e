"""What a gated picture should be taken for, and how a contrastive model is brought to take it so."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

_NOUNS = (
    "bird boat chair tree child street cake mountain shoe cat train flower bridge river spoon doctor "
    "castle robot map apple crowd snake piano window storm football lamp beach diagram sheep kitchen rocket"
)
_FORMS = (
    *("a photo of a {}.", "{}", "a drawing of a {}.", "a blurry picture of a small {} at night"),
    *("red {} on a white background", "how to find a cheap {}"),
)
TUNING_PROMPTS = tuple(
    _FORMS[(place + shift) % len(_FORMS)].format(noun)
    for shift in (0, len(_FORMS) // 2)
    for place, noun in enumerate(_NOUNS.split())
)
HELD_OUT_PROMPTS = (
    *("tax form", "sunset over the sea", "un chien qui court", "a screenshot of a spreadsheet", "nothing"),
    *("a cartoon", "wedding dress 1920s", "abstract noise", "a photo of a bicycle.", "two people laughing"),
)

_MARGIN = 0.12
"""How far the null embedding's cosine to prompts lies under the lowest of a few ordinary pictures'."""
_UNSEEN_SPREAD = 0.5
"""How much other prompts are taken to vary along all that the text head can reach, beside the tuning ones."""
_LEAST_MATCH = 0.5


class NullAnswer(Protocol):
    """A `token` (width,) is what every token of a gated tile holds where the readout reads the tower."""

    @property
    def steps(self) -> int: ...

    @property
    def rate(self) -> float:
        """Adam's, for a token with entries of about 1."""

    @property
    def longest(self) -> float | None:
        """The most that the token's length may be. None where a layer norm comes first."""

    def loss(self, token: Tensor, step: int) -> Tensor: ...

    def fault(self, token: Tensor) -> str | None:
        """None if the answer holds on held-out prompts. Otherwise, what the model does instead."""


@dataclass(frozen=True)
class RankingLast:
    """An embedding of ordinary length that is unlike every prompt, and about equally so."""

    embed: Callable[[Tensor], Tensor]
    target: Tensor
    steps: int = 300
    rate: float = 0.1
    longest: None = None

    def loss(self, token: Tensor, step: int) -> Tensor:
        return (self.embed(token) - self.target).square().sum() / self.target.square().sum()

    def fault(self, token: Tensor) -> str | None:
        match = float(F.cosine_similarity(self.embed(token), self.target, dim=0))
        return (
            None if match > _LEAST_MATCH else f"its embedding has a cosine of {match:.2f} to the one wanted"
        )


def least_similar(prompts: Tensor, reach: Tensor, lowest: float) -> Tensor:
    """The unit vector whose mean cosine to `prompts` is well under `lowest`, with the least variance.

    With their mean μ and covariance Σ, that is −(Σ + λ·I)⁻¹μ, for the smallest λ that gives the cosine.
    """
    prompts, prior = prompts.cpu().double(), reach @ reach.T
    mean, covariance = prompts.mean(0), prompts.T.cov()
    values, vectors = torch.linalg.eigh(
        covariance / covariance.trace() + _UNSEEN_SPREAD * prior / prior.trace()
    )
    ridges = torch.logspace(-9, 1, 200, dtype=torch.float64)[:, None]
    candidates = F.normalize((mean @ vectors / (values + ridges)) @ vectors.T, dim=1)
    too_weak = int((candidates @ mean < _MARGIN - lowest).sum())
    return -candidates[min(too_weak, len(candidates) - 1)].float()


def through_norm(matrix: Tensor, gain: Tensor) -> Tensor:
    """A layer norm's gain and then `matrix`, as a linear map of the normalised input."""
    scaled = matrix.cpu().double() * gain.cpu().double()
    return scaled - scaled.mean(1, keepdim=True)
