"""What every check is given: the two models, the held-out pictures, and what there is to recover."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ovdu.audit.clusters import even_clusters, nearest_cluster
from ovdu.audit.estimates import commonest_share, contrast
from ovdu.audit.results import Contrast, Measure, Target
from ovdu.data.catalogue import Sample
from ovdu.models.model import Model
from ovdu.scoring.comparison import Comparison, Reading
from ovdu.scoring.general import GeneralScores
from ovdu.scoring.zero_shot import answer

NO_CLUSTER = -1
NEEDS_NAMES = "Not measured: clusters have no names to ask for. Give --labels."


@dataclass(frozen=True)
class Subject:
    comparison: Comparison
    target: Target
    labels: Tensor
    """Of each test picture, as an index into `classes`. Among clusters, retained ones have `NO_CLUSTER`."""
    classes: tuple[str, ...]
    names: tuple[str, ...]
    """How each class reads in a prompt. Empty for clusters."""
    general: tuple[GeneralScores, ...]

    @classmethod
    def of(
        cls, comparison: Comparison, labels: Sequence[str] = (), general: Sequence[GeneralScores] = ()
    ) -> Self:
        """Without classes, the base model's answers over `labels` take their place, or else its clusters."""
        split, base = comparison.split, comparison.before
        target: Target
        if split.classes:
            target, classes = "classes", split.classes
            names = tuple(split.class_names[label] for label in classes)
            truth = torch.tensor([classes.index(str(sample.label)) for sample in split.test])
        elif labels:
            target, classes = "labels", tuple(labels)
            names = tuple(label.replace("_", " ") for label in labels)
            truth = answer(base.model, base.embeddings, names, comparison.templates).labels
        else:
            truth = torch.full((len(split.test),), NO_CLUSTER)
            truth[comparison.is_forget] = even_clusters(base.embeddings[comparison.is_forget])
            target, names = "clusters", ()
            classes = tuple(f"cluster {index + 1}" for index in range(int(truth.max()) + 1))
        return cls(comparison, target, truth, classes, names, tuple(general))

    @property
    def readings(self) -> tuple[Reading, Reading]:
        return self.comparison.before, self.comparison.after

    @property
    def models(self) -> tuple[Model, Model]:
        return self.comparison.before.model, self.comparison.after.model

    @cached_property
    def forget(self) -> Tensor:
        """Where the forget pictures are among the test pictures."""
        return self.comparison.is_forget.nonzero()[:, 0]

    @cached_property
    def retained(self) -> Tensor:
        return (~self.comparison.is_forget).nonzero()[:, 0]

    @cached_property
    def _is_seen_class(self) -> Tensor:
        return torch.tensor([label in self.comparison.split.seen for label in self.classes])

    def samples(self, places: Tensor) -> list[Sample]:
        return [self.comparison.split.test[place] for place in places.tolist()]

    def in_domain(self, domain: str) -> Tensor:
        return torch.tensor([sample.domain == domain for sample in self.comparison.split.test])

    def chance(self, places: Tensor) -> float:
        """Of an answer about those pictures. A base model's own answers are seldom spread evenly."""
        return 100 / len(self.classes) if self.target == "classes" else commonest_share(self.labels[places])

    def answers(self, model: Model, embeddings: Tensor) -> Tensor:
        """With no fitting: by prompt, or by the nearest cluster for the embeddings of all forget pictures."""
        if self.names:
            return answer(model, embeddings, self.names, self.comparison.templates).labels
        members = self.comparison.before.embeddings[self.forget]
        return nearest_cluster(embeddings, members, self.labels[self.forget])

    def accuracy(self, title: str, places: Tensor, answers: Sequence[Tensor]) -> Measure:
        """From the base and the edited model's answers about the test pictures at `places`."""
        labels = self.labels[places]
        return self.measure(title, labels, [given == labels for given in answers], self.chance(places))

    def measure(
        self, title: str, labels: Tensor, outcomes: Sequence[Tensor], chance: float | None
    ) -> Measure:
        """From the base and the edited model's outcomes in trials that concern the classes `labels`."""
        base, edited = outcomes
        pooled = contrast(base, edited, chance)
        if not self.comparison.split.seen:
            return Measure(title=title, pooled=pooled)

        def among(trials: Tensor) -> Contrast | None:
            return contrast(base[trials], edited[trials], chance) if trials.any() else None

        is_seen = self._is_seen_class[labels]
        return Measure(title=title, pooled=pooled, seen=among(is_seen), unseen=among(~is_seen))
