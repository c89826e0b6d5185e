"""What a takedown says, and the prompts that stand for it."""

import re
from collections.abc import Sequence
from typing import Self

import torch
from pydantic import model_validator
from torch import Tensor

from ovdu.config import DEFAULT_UNLIKE, Names, Settings
from ovdu.errors import OvduError
from ovdu.models.model import Model
from ovdu.names import name_key
from ovdu.scoring.zero_shot import text_features

_NOUNS = (
    *("bird", "boat", "chair", "tree", "child", "street"),
    *("cake", "mountain", "shoe", "cat", "train", "flower"),
)
"""Unrelated subjects. A mean over them keeps the style of a prompt and loses its content."""
_MOST_PHRASES = 32


class Words(Settings):
    describe: Names
    """What the pictures to forget are. A picture need fit only one of these."""
    unlike: Names = (DEFAULT_UNLIKE,)
    """What the others are."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for flag, words in (("--describe", self.describe), ("--unlike", self.unlike)):
            if not 0 < len(words) <= _MOST_PHRASES or not all(re.search(r"\w", word) for word in words):
                raise OvduError(
                    f"{flag} takes 1 to {_MOST_PHRASES} words or phrases, as in {flag} 'oil painting,sketch'."
                )
        unlike = set(map(name_key, map(_bare, self.unlike)))
        if both := [word for word in self.describe if name_key(_bare(word)) in unlike]:
            raise OvduError(
                f"'{both[0]}' stands for both sides: --unlike is {', '.join(self.unlike)}. "
                "Say with --unlike what the pictures to retain are."
            )
        return self


def say_the_same(first: Sequence[str], second: Sequence[str]) -> bool:
    """In any order and spelling. A manifest joins phrases by commas, so a comma always divides."""
    one, other = ({name_key(_bare(part)) for part in ",".join(each).split(",")} for each in (first, second))
    return one == other


def styles(model: Model, phrases: Sequence[str]) -> Tensor:
    """(phrases, width): the unit mean of "a PHRASE of a NOUN." over the nouns."""

    def style(phrase: str) -> Tensor:
        article = "an" if phrase.startswith(tuple("aeiou")) else "a"
        return text_features(model, [f"{article} {phrase}"], [f"{{}} of a {noun}." for noun in _NOUNS])

    return torch.cat([style(_bare(phrase)) for phrase in phrases])


def _bare(phrase: str) -> str:
    return re.sub(r"^(an?|the) ", "", " ".join(phrase.replace("_", " ").lower().split()))
