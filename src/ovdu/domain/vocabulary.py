"""A vocabulary of styles for zero-shot classification, and the user's description of a domain in words."""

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
"""Averaging a phrase's prompts over unrelated subjects keeps the style and cancels the subject."""
_MOST_PHRASES = 32
_MAX_TOKENS_PER_BYTE = 0.4
"""A known Chinese character takes one token for 3 bytes, and unknown Cyrillic one for each 2-byte letter."""
_LOGIT_SCALE = 100
_SYNONYM_ABOVE = 0.5
"""The cosine of two centred phrase embeddings above which they are synonyms. Nonsense reaches 0.4."""


def phrase_embeddings(model: Model, phrases: Sequence[str]) -> Tensor:
    """(phrases, width), of unit length."""
    named = [
        f"{'an' if each.startswith(tuple('aeiou')) else 'a'} {each}" for each in map(_normalised, phrases)
    ]
    return text_features(model, named, _TEMPLATES)


@dataclass(frozen=True)
class Vocabulary:
    names: tuple[str, ...]
    """The names of the styles."""
    phrases: Tensor
    """(phrases, width): the text embeddings. A style may have several phrases."""
    style_indices: Tensor
    """(phrases,): the index in `names` of each phrase's style."""

    @classmethod
    def of(cls, model: Model, words: Sequence[str] = ()) -> Self:
        """Each of a user's `words` that is no known phrase becomes a style of its own."""
        styles = STYLES | {_normalised(word): (word,) for word in words if not _known(word)}
        phrases = [(index, phrase) for index, own in enumerate(styles.values()) for phrase in own]
        style_indices, texts = zip(*phrases, strict=True)
        return cls(tuple(styles), phrase_embeddings(model, texts), torch.tensor(style_indices))

    def probabilities(self, embeddings: Tensor) -> Tensor:
        """(pictures, styles), in double precision, which keeps the log-odds of a clear picture finite."""
        of_phrases = (_LOGIT_SCALE * embeddings @ self.phrases.T).double().softmax(1)
        return of_phrases @ F.one_hot(self.style_indices).double()

    def name(self, embeddings: Tensor) -> list[str]:
        """The likeliest style of each picture."""
        return [self.names[index] for index in self.probabilities(embeddings).argmax(1).tolist()]

    def expected_phrase(self, embeddings: Tensor) -> Tensor:
        """(pictures, width): the mean of the phrase embeddings, weighted by each picture's probabilities."""
        return (_LOGIT_SCALE * embeddings @ self.phrases.T).softmax(1) @ self.phrases

    def mask_of(self, names: Iterable[str]) -> Tensor:
        """(styles,): true for the given styles."""
        chosen = set(names)
        return torch.tensor([name in chosen for name in self.names])

    def meant_by(self, model: Model, describe: Sequence[str], unlike: Sequence[str]) -> set[str]:
        """The styles that a description means. The narrower word wins, as in "art, unlike cartoons"."""
        meanings = {word: self._meaning(model, word) for word in (*describe, *unlike)}
        widest_first = sorted(meanings, key=lambda word: -len(meanings[word]))
        is_meant = {name: word in describe for word in widest_first for name in meanings[word]}
        # The style that a word names directly is on that word's side, whatever the other words mean.
        is_meant |= {_known(word) or _normalised(word): word in describe for word in (*unlike, *describe)}
        return {name for name in self.names if is_meant.get(name)}

    def _meaning(self, model: Model, word: str) -> set[str]:
        if known := _known(word):
            return _MEANINGS[known]
        embeddings = phrase_embeddings(model, [word, *_MEANINGS]) - self.phrases.mean(0)
        cosine, nearest = F.cosine_similarity(embeddings[:1], embeddings[1:]).max(0)
        return list(_MEANINGS.values())[nearest] if cosine > _SYNONYM_ABOVE else set()


def families_of(styles: Iterable[str]) -> set[str]:
    own = set(styles)
    return {name for name, family in _FAMILIES.items() if own & family.keys()}


def with_families(meant: Iterable[str]) -> set[str]:
    """A style that is named after its family stands for all of it."""
    return {each for name in meant for each in _FAMILIES.get(name, [name])}


def parent_styles(meant: Iterable[str]) -> set[str]:
    """The family names of the meant styles. "Painting" includes "oil painting", so it is no negative for it.

    "Photo" is an exception, since the plain photo is a style of its own, and it matters most that it stays.
    """
    own = set(meant)
    return families_of(own) - own - {"photo"}


def _known(word: str) -> str | None:
    """The known phrase that `word` matches, in the singular or the plural."""
    key = loose_key(_normalised(word))
    return next(
        (each for each in _MEANINGS if key in {loose_key(each) + end for end in ("", "s", "es")}), None
    )


class Words(Settings):
    """A domain as the user describes it."""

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
        unlike = set(map(name_key, map(_normalised, self.unlike)))
        if both := [word for word in self.describe if name_key(_normalised(word)) in unlike]:
            raise OvduError(
                f"'{both[0]}' stands for both sides: --unlike is {', '.join(self.unlike)}. "
                "Say with --unlike what the pictures to retain are."
            )
        return self


def are_same_phrases(first: Sequence[str], second: Sequence[str]) -> bool:
    """Order and spelling are ignored. A comma always separates phrases, as it does in a manifest."""
    one, other = (
        {name_key(_normalised(part)) for part in ",".join(each).split(",")} for each in (first, second)
    )
    return one == other


def require_known_script(model: Model, words: Words) -> None:
    """Refuse words in a script that the tokenizer was not trained on, since their embedding means nothing.

    Such a tokenizer either splits them into bytes, or gives the same tokens for other letters of the script.
    """
    for word in (*words.describe, *words.unlike):
        if 2 * len(foreign := re.findall(r"[^\W\x00-\u024f]", word)) <= len(word.replace(" ", "")):
            continue
        other = "".join(chr(ord(letter) ^ 1) if letter in foreign else letter for letter in word)
        empty, tokens, other_tokens = model.text.tokenize(["", word, other], ["{}"])[:, 0]
        if tokens.equal(other_tokens) or (tokens != empty).sum() > _MAX_TOKENS_PER_BYTE * len(word.encode()):
            raise OvduError(
                f"'{model.name}' cannot read '{word}': its text tower was not trained on that language. "
                "Give the words in English, or use a multilingual model such as SigLIP 2."
            )


def _normalised(phrase: str) -> str:
    return re.sub(r"^(an?|the) ", "", " ".join(phrase.replace("_", " ").lower().split()))
