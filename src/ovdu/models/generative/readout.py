"""The readout of a generative VLM: a connector, and a language model that reads its output."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Self

from torch import Tensor, nn

from ovdu.models.families import Tap
from ovdu.models.generative.language_model import LanguageModel
from ovdu.models.generative.prompter import Prompter, Size
from ovdu.models.parts import Weights
from ovdu.models.readout import Pictures
from ovdu.models.tokens import Tokens
from ovdu.models.tower import Tower

NAMING_QUESTION = "What is in this picture?"


@dataclass(frozen=True, eq=False)
class LanguageReadout:
    pipeline: ClassVar[str] = "image-text-to-text"
    reader: ClassVar[str] = "language model"
    manner: ClassVar[str] = "answers in words"
    has_one_embedding: ClassVar[bool] = False
    question: ClassVar[str | None] = NAMING_QUESTION

    language_model: LanguageModel
    connector: nn.Module
    tap: Tap

    @property
    def prompter(self) -> Prompter:
        return self.language_model.prompter

    @property
    def architecture(self) -> str:
        return repr((self.prompter.key, self.connector, self.tap))

    def depth(self, tower: Tower) -> int:
        return self.tap.depth

    def consumed(self, tower: Tower, weights: Weights, tokens: Tokens) -> Tokens:
        values = tokens.values[:, self.tap.first_token :]
        return tokens.holding(tower.final_norm(weights, values) if self.tap.is_normed else values)

    def features(self, tower: Tower, weights: Weights, tokens: Tokens) -> Tensor:
        """(tiles, tokens, language width): the input embeddings of the tiles in a prompt."""
        features: Tensor = self.connector(self.consumed(tower, weights, tokens).values)
        return features

    def read(self, tower: Tower, weights: Weights, tokens: Tokens) -> list[dict[str, Tensor]]:
        """The embedding is the mean of the features that the language model reads."""
        pictures = (self.features(tower, weights, picture) for picture in tokens.split())
        return [{"embedding": each.mean((0, 1)), "features": each} for each in pictures]

    def logits(
        self, features: Tensor, size: Size | None, names: Sequence[str], templates: Sequence[str]
    ) -> Tensor:
        """For each name, the log-likelihood of an answer that holds it, averaged over the templates."""
        question = self.prompter.asking(NAMING_QUESTION, size)
        answers = [template.replace("{}", name) for template in templates for name in names]
        exchanges = [
            question.answered(self.prompter.answer_tokens(text[:1].upper() + text[1:])) for text in answers
        ]
        return self.language_model.log_likelihoods(features, exchanges).view(len(templates), -1).mean(0)

    def probabilities(self, pictures: Pictures, names: Sequence[str], templates: Sequence[str]) -> Tensor:
        ask = partial(self.logits, names=names, templates=templates)
        return pictures.each((names, templates), ask).softmax(-1)

    def reads_like(self, other: Self, text: str) -> bool:
        return self.prompter.asking(text) == other.prompter.asking(text)
