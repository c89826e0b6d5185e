"""Named styles as directions in a model's embedding, which its own text tower gives."""

import re
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Self

import torch
import torch.nn.functional as F
from pydantic import model_validator
from torch import Tensor

from ovdu.config import DEFAULT_UNLIKE, Names, Settings
from ovdu.errors import OvduError
from ovdu.evaluation.predictions import text_features
from ovdu.models.model import Model
from ovdu.names import loose_key, name_key

_TABLE = tomllib.loads(files("ovdu.domain").joinpath("styles.toml").read_text("utf-8"))
_FAMILIES: dict[str, dict[str, list[str]]] = _TABLE["families"]
STYLES = {name: (name, *others) for family in _FAMILIES.values() for name, others in family.items()}
"""The phrases for each style."""
_MEANINGS = (
    {phrase: {name} for name, phrases in STYLES.items() for phrase in phrases}
    | {name: set(family) for name, family in _FAMILIES.items()}
    | {word: {name for each in some for name in _FAMILIES[each]} for word, some in _TABLE["wide"].items()}
)
"""The styles that each known phrase stands for. "Cartoon" is the name of a family, and so means all of it."""

_TEMPLATES = "{} of a bird.", "{} of a child.", "{}."
"""A mean over unrelated subjects keeps the style of a prompt and loses its content."""
_LOGIT_SCALE = 100
_SYNONYM_ABOVE = 0.5
"""The cosine between two phrases, less the mean of all. Nonsense reaches 0.4 with some known phrase."""


def phrase_embeddings(model: Model, phrases: Sequence[str]) -> Tensor:
    """(phrases, width), of unit length."""
    named = [f"{'an' if each.startswith(tuple('aeiou')) else 'a'} {each}" for each in map(bare, phrases)]
    return text_features(model, named, _TEMPLATES)


@dataclass(frozen=True)
class Vocabulary:
    names: tuple[str, ...]
    """Of the styles."""
    phrases: Tensor
    """(phrases, width)."""
    owners: Tensor
    """(phrases,): the place in `names` of each phrase's style."""

    @classmethod
    def of(cls, model: Model, words: Sequence[str] = ()) -> Self:
        """Each of a user's `words` that is no known phrase becomes a style of its own."""
        styles = STYLES | {bare(word): (word,) for word in words if not _known(word)}
        phrases = [(place, phrase) for place, own in enumerate(styles.values()) for phrase in own]
        owners, texts = zip(*phrases, strict=True)
        return cls(tuple(styles), phrase_embeddings(model, texts), torch.tensor(owners))

    def probabilities(self, embeddings: Tensor) -> Tensor:
        """(pictures, styles), in double precision, which keeps the log-odds of a clear picture finite."""
        of_phrases = (_LOGIT_SCALE * embeddings @ self.phrases.T).double().softmax(1)
        return of_phrases @ F.one_hot(self.owners).double()

    def name(self, embeddings: Tensor) -> list[str]:
        return [self.names[place] for place in self.probabilities(embeddings).argmax(1).tolist()]

    def expected_phrase(self, embeddings: Tensor) -> Tensor:
        """(pictures, width): each picture's own style, as the text tower would put it."""
        return (_LOGIT_SCALE * embeddings @ self.phrases.T).softmax(1) @ self.phrases

    def among(self, names: Iterable[str]) -> Tensor:
        """(styles,): true at those."""
        chosen = set(names)
        return torch.tensor([name in chosen for name in self.names])

    def meant_by(self, model: Model, describe: Sequence[str], unlike: Sequence[str]) -> set[str]:
        """Where words of both sides cover a style, the narrower word has it: art, but no cartoons."""
        sides = [
            (self._meaning(model, word), is_meant)
            for words, is_meant in ((describe, True), (unlike, False))
            for word in words
        ]
        verdicts = {
            name: is_meant
            for names, is_meant in sorted(sides, key=lambda side: -len(side[0]))
            for name in names
        }
        # The style that a word spells is on that word's side, whatever the other side's words mean.
        verdicts |= {_known(word) or bare(word): word in describe for word in (*unlike, *describe)}
        return {name for name, is_meant in verdicts.items() if is_meant and name in self.names}

    def _meaning(self, model: Model, word: str) -> set[str]:
        if known := _known(word):
            return _MEANINGS[known]
        embeddings = phrase_embeddings(model, [word, *_MEANINGS]) - self.phrases.mean(0)
        likeness, nearest = F.cosine_similarity(embeddings[:1], embeddings[1:]).max(0)
        return list(_MEANINGS.values())[nearest] if likeness > _SYNONYM_ABOVE else set()


def families_of(styles: Iterable[str]) -> set[str]:
    own = set(styles)
    return {name for name, family in _FAMILIES.items() if own & family.keys()}


def with_families(meant: Iterable[str]) -> set[str]:
    """A style that is named after its family stands for all of it."""
    return {each for name in meant for each in _FAMILIES.get(name, [name])}


def too_general(meant: Iterable[str]) -> set[str]:
    """Those named after a family that has a meant style: "painting" is no rival of "oil painting".

    "Photo" is the exception, since the plain photo is a style of its own, and the one that most must stay.
    """
    own = set(meant)
    return families_of(own) - own - {"photo"}


def _known(word: str) -> str | None:
    """The known phrase that `word` spells, in the singular or the plural."""
    key = loose_key(bare(word))
    return next(
        (each for each in _MEANINGS if key in {loose_key(each) + end for end in ("", "s", "es")}), None
    )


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


def are_same_phrases(first: Sequence[str], second: Sequence[str]) -> bool:
    """In any order and spelling. A manifest joins phrases by commas, so a comma always divides."""
    one, other = ({name_key(bare(part)) for part in ",".join(each).split(",")} for each in (first, second))
    return one == other


def require_known_script(model: Model, words: Words) -> None:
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
