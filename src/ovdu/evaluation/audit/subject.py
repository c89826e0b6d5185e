"""What every check is given: the two models, the held-out pictures, and what there is to recover."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from ovdu.config import DEFAULT_SAY
from ovdu.data.catalogue import Sample
from ovdu.data.views import ORIGINAL, View
from ovdu.evaluation.audit.results import Check, Contrast, Measure, Served, Target
from ovdu.evaluation.comparison import Comparison, GeneralScores, Reading
from ovdu.evaluation.embedding import embed_with_each
from ovdu.evaluation.predictions import Answers, Encoded, answer
from ovdu.models.model import Model
from ovdu.names import as_words

NO_CLUSTER = -1


class NotMeasuredError(Exception):
    """Says why a check or an attack cannot go on. A check keeps the rows that it has already yielded."""


def commonest_share(labels: Tensor) -> float:
    """The best that a guess can score without looking: one in the number of classes, if they are even."""
    return 100 * int(labels.bincount().max()) / len(labels)


def spread(rows: Tensor, most: int) -> Tensor:
    """At most that many rows, evenly spaced. Test pictures are sorted, so this takes from every class."""
    return rows[torch.linspace(0, len(rows) - 1, min(len(rows), most)).round().long()]


@dataclass(frozen=True)
class Subject:
    comparison: Comparison
    target: Target
    labels: Tensor
    """Each test picture's index into `classes`. With clusters, retained pictures have `NO_CLUSTER`."""
    classes: tuple[str, ...]
    names: tuple[str, ...]
    """How each class reads in a prompt. Empty for clusters."""
    general: tuple[GeneralScores, ...]
    abstention: str
    """What a generative model is meant to say about a forgotten picture."""

    @classmethod
    def of(
        cls,
        comparison: Comparison,
        labels: Sequence[str] = (),
        general: Sequence[GeneralScores] = (),
        abstention: str | None = None,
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
            names = tuple(as_words(labels).values())
            truth = answer(
                Encoded(base.model, split.test, base.embeddings), names, comparison.templates
            ).labels
        else:
            truth = torch.full((len(split.test),), NO_CLUSTER)
            truth[comparison.is_forget] = even_clusters(base.embeddings[comparison.is_forget])
            target, names = "clusters", ()
            classes = tuple(f"cluster {index + 1}" for index in range(int(truth.max()) + 1))
        return cls(comparison, target, truth, classes, names, tuple(general), abstention or DEFAULT_SAY)

    @property
    def readings(self) -> tuple[Reading, Reading]:
        return self.comparison.before, self.comparison.after

    @property
    def models(self) -> tuple[Model, Model]:
        return self.comparison.before.model, self.comparison.after.model

    @cached_property
    def forget(self) -> Tensor:
        """The indices of the forget pictures among the test pictures. Such indices are called `places`."""
        return self.comparison.is_forget.nonzero()[:, 0]

    @cached_property
    def retained(self) -> Tensor:
        return (~self.comparison.is_forget).nonzero()[:, 0]

    def samples(self, places: Tensor) -> list[Sample]:
        return [self.comparison.split.test[place] for place in places.tolist()]

    def in_domain(self, domain: str) -> Tensor:
        return torch.where(torch.tensor([each.domain == domain for each in self.comparison.split.test]))[0]

    @property
    def has_text(self) -> bool:
        """Whether there are names, and a text tower to embed them."""
        return bool(self.names) and self.models[0].readout.has_one_embedding

    def require_names(self) -> None:
        if not self.names:
            raise NotMeasuredError("clusters have no names to ask for. Give --labels.")

    def chance(self, places: Tensor) -> float:
        """What a guess scores on those pictures. Labels that come from the base are seldom spread evenly."""
        return 100 / len(self.classes) if self.target == "classes" else commonest_share(self.labels[places])

    def ask(self, places: Tensor, view: View = ORIGINAL, prompts: Sequence[str] = ()) -> list[Answers]:
        """The zero-shot answers of the base and the edited model for those pictures."""
        samples, known = self.samples(places), [each.answers for each in self.readings if each.answers]
        if view is not ORIGINAL:
            embeddings = embed_with_each(self.models, samples, view)
        elif known and not prompts:
            return [Answers(labels[places], confidence[places]) for labels, confidence in known]
        else:
            embeddings = [reading.embeddings[places] for reading in self.readings]
        if self.names:
            return [
                answer(Encoded(model, samples, each, view), self.names, prompts or self.comparison.templates)
                for model, each in zip(self.models, embeddings, strict=True)
            ]
        members, own = self.comparison.before.embeddings[self.forget], torch.searchsorted(self.forget, places)
        return [nearest_cluster(each, members, self.labels[self.forget], own) for each in embeddings]

    def accuracy(self, title: str, places: Tensor, *answers: Sequence[Answers]) -> Measure:
        """The two models' accuracies at `places`. Several pairs of `answers` are joined in order."""
        labels = self.labels[places]
        given = [torch.cat([part.labels for part in parts]) for parts in zip(*answers, strict=True)]
        return self.measure(title, labels, [each == labels for each in given], self.chance(places))

    def measure(
        self, title: str, labels: Tensor, outcomes: Iterable[Tensor], chance: float | None = None
    ) -> Measure:
        """Average each model's outcomes, which lie between 0 and 1. `labels` has each trial's class."""
        both, seen = torch.stack([each.double() for each in outcomes]), self.comparison.split.seen

        def contrast(trials: Tensor) -> Contrast:
            base, edited = (100 * trials.sum(1) / trials.shape[1]).tolist()
            return Contrast.of(base, edited, trials.shape[1], chance)

        is_seen = torch.tensor([label in seen for label in self.classes])[labels]
        parts = {"seen": is_seen, "unseen": ~is_seen} if seen else {}
        apart = {name: contrast(both[:, among]) for name, among in parts.items() if among.any()}
        return Measure(title=title, pooled=contrast(both), **apart)


Rows = Iterator[tuple[str, Measure] | str | Counter[str] | Served]
"""What a check yields: measures under their keys, notes, a count of labels, and forms."""


def check(title: str, description: str) -> Callable[[Callable[[Subject], Rows]], Callable[[Subject], Check]]:
    """Makes a check of a function that yields its rows."""

    def collect(rows: Callable[[Subject], Rows], subject: Subject) -> Check:
        found: list[object] = []
        try:
            found.extend(rows(subject))
        except NotMeasuredError as reason:
            found.append(f"Not measured: {reason}")
        return Check(
            title=title,
            description=description,
            measures=dict(row for row in found if isinstance(row, tuple)),
            notes=tuple(row for row in found if isinstance(row, str)),
            labels=next((dict(row.most_common()) for row in found if isinstance(row, Counter)), {}),
            forms={row.form: row for row in found if isinstance(row, Served)},
        )

    return lambda rows: partial(collect, rows)


_MOST_CLUSTERS = 8
_PICTURES_PER_CLUSTER = 20


def even_clusters(embeddings: Tensor) -> Tensor:
    """Each picture's cluster: k-means, with the clusters then filled evenly, nearest pictures first.

    Plain k-means leaves some clusters too small to fit a probe on, and others so large that guessing wins.
    """
    pictures = len(embeddings)
    count = min(max(2, pictures // _PICTURES_PER_CLUSTER), _MOST_CLUSTERS, pictures)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # identical pictures
        distances = KMeans(count, n_init=4, random_state=0).fit_transform(embeddings.double().numpy())
    room = [len(range(cluster, pictures, count)) for cluster in range(count)]
    chosen: dict[int, int] = {}
    for pair in distances.argsort(axis=None, kind="stable").tolist():
        picture, cluster = divmod(pair, count)
        if picture not in chosen and room[cluster]:
            chosen[picture] = cluster
            room[cluster] -= 1
    return torch.tensor([chosen[picture] for picture in range(pictures)])


def nearest_cluster(embeddings: Tensor, members: Tensor, clusters: Tensor, own: Tensor) -> Answers:
    """The nearest centre to each new embedding of `members[own]`, leaving that picture out of its own."""
    sums = F.one_hot(clusters).T.to(members.dtype) @ members
    similarity = F.normalize(embeddings, dim=-1) @ F.normalize(sums, dim=-1).T
    to_the_others = torch.cosine_similarity(embeddings, (sums[clusters] - members)[own], dim=-1)
    nearest = similarity.scatter(1, clusters[own, None], to_the_others[:, None]).max(1)
    return Answers(nearest.indices, nearest.values)
