"""What a takedown says in words."""

import re
from collections.abc import Sequence
from typing import Self

from pydantic import model_validator

from ovdu.config import DEFAULT_UNLIKE, Names, Settings
from ovdu.errors import OvduError
from ovdu.models.model import Model
from ovdu.names import name_key

_MOST_PHRASES = 32
_TOKENS_PER_BYTE = 0.4
"""A known Chinese character is one token of 3 bytes, and a Cyrillic letter that is spelt out one of 2."""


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
        unlike = set(map(name_key, map(bare, self.unlike)))
        if both := [word for word in self.describe if name_key(bare(word)) in unlike]:
            raise OvduError(
                f"'{both[0]}' stands for both sides: --unlike is {', '.join(self.unlike)}. "
                "Say with --unlike what the pictures to retain are."
            )
        return self


def say_the_same(first: Sequence[str], second: Sequence[str]) -> bool:
    """In any order and spelling. A manifest joins phrases by commas, so a comma always divides."""
    one, other = ({name_key(bare(part)) for part in ",".join(each).split(",")} for each in (first, second))
    return one == other


def require_legible(model: Model, words: Words) -> None:
    """A tokenizer that was never trained on a script spells it out byte by byte, or maps it all to one token.

    The tower then gives an embedding that means nothing, and it would sort by that.
    """
    for word in (*words.describe, *words.unlike):
        if 2 * len(foreign := re.findall(r"[^\W\x00-\u024f]", word)) <= len(word.replace(" ", "")):
            continue
        other = "".join(chr(ord(letter) ^ 1) if letter in foreign else letter for letter in word)
        none, ours, theirs = model.text.tokenize(["", word, other], ["{}"])[:, 0]
        if ours.equal(theirs) or (ours != none).sum() > _TOKENS_PER_BYTE * len(word.encode()):
            raise OvduError(
                f"'{model.name}' cannot read '{word}': its text tower was not trained on that language. "
                "Give the words in English, or use a multilingual model such as SigLIP 2."
            )


def bare(phrase: str) -> str:
    return re.sub(r"^(an?|the) ", "", " ".join(phrase.replace("_", " ").lower().split()))
