"""A base model and its edit, side by side: on a split's test pictures, and on general data."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.data.catalogue import Catalogue, Sample
from ovdu.data.source import Source, read_catalogue
from ovdu.data.split import Split, draw_test, require_two_classes
from ovdu.errors import OvduError
from ovdu.evaluation.embedding import embed_with_each, outputs
from ovdu.evaluation.metrics import CONFIDENT_ABOVE, ErrorRates, Figures, Scores, cosines, score
from ovdu.evaluation.outcomes import Outcomes
from ovdu.evaluation.predictions import Answers, Encoded, answer
from ovdu.models.model import Model


@dataclass(frozen=True)
class Reading:
    """One model's embeddings, answers and scores on the test pictures."""

    model: Model
    embeddings: Tensor
    """Unit vectors."""
    lengths: Tensor
    """The lengths of the embeddings before they were normalised."""
    answers: Answers | None
    """Indices into the split's classes. None for data without classes."""
    scores: Scores

    @classmethod
    def of(cls, model: Model, embeddings: Tensor, split: Split, templates: Sequence[str]) -> Self:
        names = [split.class_names[label] for label in split.classes]
        answers = answer(Encoded(model, split.test, embeddings), names, templates) if names else None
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
        """The indices of the forget pictures that now get a wrong class with high confidence."""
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
    def drift(self) -> ErrorRates:
        return self.outcomes.error_rates(self.is_forget)


@dataclass(frozen=True)
class GeneralSet:
    """Labelled data that has nothing to do with the edit, as in the paper's Table 4."""

    location: str
    samples: tuple[Sample, ...]
    classes: tuple[str, ...]
    class_names: tuple[str, ...]


class GeneralScores(Figures):
    data: str
    pictures: int
    before: float
    after: float
    median_cosine: float
    chance: float | None = None


def draw_general(
    location: str,
    most: int,
    trained_on: Collection[str] = (),
    read: Callable[..., Catalogue] = read_catalogue,
) -> GeneralSet:
    """Draw the same pictures for every run and seed, less those whose hashes are in `trained_on`."""
    catalogue = read(Source.of(location), class_folders=True)
    if not catalogue.classes:
        raise OvduError(
            f"--general {location} has no classes to score. Give <class>/ folders or a labelled set."
        )
    require_two_classes(catalogue.classes)
    drawn, _ = draw_test(catalogue, per_cell="all", limit=most)
    samples = tuple(sample for sample in drawn if sample.sha256 not in trained_on)
    if not samples:
        raise OvduError(f"The run trains on every picture of --general {location}. Give other pictures.")
    names = tuple(catalogue.class_names[label] for label in catalogue.classes)
    return GeneralSet(location, samples, catalogue.classes, names)


def score_general(general: GeneralSet, base: Model, edited: Model, templates: Sequence[str]) -> GeneralScores:
    embeddings = embed_with_each([base, edited], general.samples)
    seen = (
        Encoded(model, general.samples, found)
        for model, found in zip((base, edited), embeddings, strict=True)
    )
    answers = (answer(each, general.class_names, templates).labels for each in seen)
    before, after = (score(general.samples, labels, general.classes, ()).accuracy for labels in answers)
    return GeneralScores(
        data=general.location,
        pictures=len(general.samples),
        before=before,
        after=after,
        median_cosine=float(cosines(*embeddings).median()),
        chance=100 / len(general.classes),
    )
