"""A base model and its edit, side by side on a split's test pictures."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.data.split.drawing import Split
from ovdu.evaluation.outcomes import Outcomes
from ovdu.models.model import Model
from ovdu.scoring.embedding import outputs
from ovdu.scoring.metrics import CONFIDENT_ABOVE, Drift, Scores, score
from ovdu.scoring.zero_shot import Answers, Seen, answer


@dataclass(frozen=True)
class Reading:
    """What one model makes of the test pictures."""

    model: Model
    embeddings: Tensor
    """Unit vectors."""
    lengths: Tensor
    """Of the embeddings as the model gives them."""
    answers: Answers | None
    """Indices into the split's classes. None for data without classes."""
    scores: Scores

    @classmethod
    def of(cls, model: Model, embeddings: Tensor, split: Split, templates: Sequence[str]) -> Self:
        names = [split.class_names[label] for label in split.classes]
        answers = answer(Seen(model, split.test, embeddings), names, templates) if names else None
        return cls.scored(model, embeddings, answers, split)

    @classmethod
    def scored(cls, model: Model, embeddings: Tensor, answers: Answers | None, split: Split) -> Self:
        scores = (
            score(split.test, answers.labels, split.classes, split.forget, split.seen)
            if answers
            else Scores()
        )
        return cls(model, F.normalize(embeddings, dim=-1), embeddings.norm(dim=-1), answers, scores)


@dataclass(frozen=True)
class Comparison:
    split: Split
    templates: tuple[str, ...]
    before: Reading
    after: Reading

    @classmethod
    def of(cls, base: Model, edited: Model, split: Split, templates: Sequence[str]) -> Self:
        before, after = outputs("embedding", [base, edited], split.test)
        return cls(
            split,
            tuple(templates),
            Reading.of(base, before, split, templates),
            Reading.of(edited, after, split, templates),
        )

    @property
    def is_forget(self) -> Tensor:
        return torch.tensor([sample.domain in self.split.forget for sample in self.split.test])

    @cached_property
    def outcomes(self) -> Outcomes:
        return Outcomes.as_served(self.before.model, self.after.model, self.split.test, self.is_forget)

    @property
    def misled(self) -> list[int]:
        """The places of the pictures to forget that now get a wrong class with confidence."""
        if not self.after.answers:
            return []
        rows = zip(self.split.test, *(each.tolist() for each in self.after.answers), strict=True)
        return [
            place
            for place, (sample, label, confidence) in enumerate(rows)
            if sample.domain in self.split.forget
            and self.split.classes[label] != sample.label
            and confidence > CONFIDENT_ABOVE
        ]

    @property
    def drift(self) -> Drift:
        return self.outcomes.drift(self.is_forget)
