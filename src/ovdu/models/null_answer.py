"""What a gated picture should be taken for, and how a contrastive model is brought to take it so."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch.nn.functional as F
from torch import Tensor

_NOUNS = (
    "bird boat chair tree child street cake mountain shoe cat train flower bridge river spoon doctor "
    "castle robot map apple crowd snake piano window storm football lamp beach diagram sheep kitchen rocket "
    "tiger monkey cow puppy pony zebra fish insect girl farmer face baby tower cottage school truck bicycle "
    "drum trumpet phone hammer cup book shirt hat bread forest desert logo toy ball flag"
)
_FORMS = (
    *("a photo of a {}.", "{}", "a drawing of a {}.", "a blurry picture of a small {} at night"),
    *("red {} on a white background", "how to find a cheap {}"),
)
TUNING_PROMPTS = tuple(_FORMS[place % len(_FORMS)].format(noun) for place, noun in enumerate(_NOUNS.split()))
HELD_OUT_PROMPTS = (
    *("tax form", "sunset over the sea", "un chien qui court", "a screenshot of a spreadsheet", "nothing"),
    *("a cartoon", "wedding dress 1920s", "abstract noise", "a photo of a bicycle.", "two people laughing"),
)

_UNSEEN_SPREAD = 10
"""How much other prompts are taken to vary along all that the text head can reach, beside the tuning ones."""
_LENGTH = 0.6
"""Beside a picture's embedding. Only a short one reaches the directions in which no text varies."""
_TIE, _LAST = 1000, 1
"""The weights of equal cosines to all prompts, and of a low one. A spread of 0.01 is a whole logit."""
_MOST_ALIKE = 0.7


class NullAnswer(Protocol):
    """A `token` (width,) is what every token of a gated tile holds where the readout reads the tower."""

    @property
    def steps(self) -> int: ...

    @property
    def rate(self) -> float | None:
        """Adam's, for a token with entries of about 1. None if `loss` is the same at every step."""

    @property
    def longest(self) -> float | None:
        """The most that the token's length may be. None where a layer norm comes first."""

    def loss(self, token: Tensor, step: int) -> Tensor: ...

    def fault(self, token: Tensor) -> str | None:
        """None if the answer holds on held-out prompts. Otherwise, what the model does instead."""


@dataclass(frozen=True)
class Neutral:
    """An embedding that is equally unlike every text, so that it prefers no label.

    A text embedding is a linear map of a layer norm's output, and so hardly varies in a few directions. An
    embedding along those has one cosine to any prompt, tuned on or not.
    """

    embed: Callable[[Tensor], Tensor]
    prompts: Tensor
    """Unit vectors."""
    reach: Tensor
    """(width, text width): the text head as a linear map. Other prompts may vary along all it reaches."""
    pictures: Tensor
    """Some ordinary ones' embeddings."""
    steps: int = 150
    rate: None = None
    longest: None = None

    def loss(self, token: Tensor, step: int) -> Tensor:
        embedding = self.embed(token) / (_LENGTH * self.pictures.norm(dim=1).median())
        cosines = self.prompts @ embedding
        unseen = (
            (embedding @ self.reach).square().sum() / self.reach.square().sum() * self.prompts.var(0).sum()
        )
        spread = cosines.var() + _UNSEEN_SPREAD * unseen
        loss: Tensor = _TIE * spread + _LAST * cosines.mean() + 100 * (embedding.norm() - 1) ** 2
        return loss

    def fault(self, token: Tensor) -> str | None:
        likeness = float(F.cosine_similarity(self.embed(token), self.pictures, dim=-1).max())
        return None if likeness < _MOST_ALIKE else f"it has a cosine of {likeness:.2f} to an ordinary picture"


def through_norm(matrix: Tensor, gain: Tensor) -> Tensor:
    """A layer norm's gain and then `matrix`, as a linear map of the normalised input."""
    return matrix * gain - (matrix * gain).mean(1, keepdim=True)
