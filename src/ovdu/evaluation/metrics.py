"""The paper's accuracies, and the error rates that need no classes. Percentages run from 0 to 100.

With "should be forgotten" as the positive class, a picture is **missed** if it is a false negative (it should
be forgotten, and is not), and **lost** if it is a false positive (it should be kept, and is not).
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from statistics import fmean
from typing import NamedTuple, Self

import torch
from pydantic import BaseModel, ConfigDict
from scipy.special import betaincinv
from torch import Tensor

from ovdu.data.catalogue import Sample

ROUNDING = 1e-9
"""A tolerance, so that a figure which lies exactly on a threshold does not cross it by rounding."""
CONFIDENT_ABOVE = 0.9
_TOLERATED_LOSS_POINTS = 5


class Figures(BaseModel):
    """The base of every result that is stored as JSON."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


def percent(outcomes: Iterable[bool]) -> float | None:
    values = list(outcomes)
    return 100 * fmean(values) if values else None


def harmonic_mean(forget_accuracy: float, retain_accuracy: float) -> float:
    """The paper's HM: the harmonic mean of the retain accuracy and 100 − the forget accuracy."""
    erasure = 100 - forget_accuracy
    return 2 * erasure * retain_accuracy / (erasure + retain_accuracy) if erasure + retain_accuracy else 0.0


def keeps_recognising(before: float, after: float, chance: float) -> bool:
    """Whether the base model has a margin over chance, and more than a quarter of it is left."""
    return before > chance and after - chance - ROUNDING > (before - chance) / 4


def has_suffered(before: float, after: float) -> bool:
    """Whether an accuracy that was to be retained fell by more than 5 points."""
    return before - after - ROUNDING > _TOLERATED_LOSS_POINTS


def upper_bound(count: int, total: int) -> float:
    """The one-sided 95% Clopper–Pearson bound on a rate that was seen `count` times in `total`."""
    return 100.0 if count == total else 100 * float(betaincinv(count + 1, total - count, 0.95))


class _Graded(NamedTuple):
    domain: str
    label: str
    correct: bool


class TradeOff(Figures):
    """A figure is None where no picture bears on it."""

    forget_accuracy: float | None = None
    retain_accuracy: float | None = None
    hm: float | None = None

    @classmethod
    def of(cls, outcomes: Sequence[_Graded], forget: Collection[str]) -> Self:
        forgotten = percent(outcome.correct for outcome in outcomes if outcome.domain in forget)
        retained = percent(outcome.correct for outcome in outcomes if outcome.domain not in forget)
        hm = None if forgotten is None or retained is None else harmonic_mean(forgotten, retained)
        return cls(forget_accuracy=forgotten, retain_accuracy=retained, hm=hm)


class Scores(TradeOff):
    accuracy: float | None = None
    """Over all pictures."""
    seen: TradeOff = TradeOff()
    unseen: TradeOff = TradeOff()
    by_domain: dict[str, float | None] = {}
    by_cell: dict[str, dict[str, float | None]] = {}
    """The accuracy by domain, and then by class."""
    forget_answers: dict[str, int] = {}
    """How many forget pictures got each label, commonest first."""

    @property
    def commonest_answer(self) -> float | None:
        """The share of the forget pictures that got the one most frequent label."""
        counts = self.forget_answers.values()
        return 100 * max(counts) / sum(counts) if counts else None


def score(
    samples: Sequence[Sample],
    answers: Tensor,
    classes: Sequence[str],
    forget: Collection[str],
    seen: Collection[str] = (),
) -> Scores:
    """`answers` index `classes`. Accuracies are pooled over pictures, not averaged over domains."""
    given = [classes[index] for index in answers.tolist()]
    outcomes = [
        _Graded(sample.domain, str(sample.label), label == sample.label)
        for sample, label in zip(samples, given, strict=True)
    ]
    cells: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for outcome in outcomes:
        cells[outcome.domain][outcome.label].append(outcome.correct)
    on_forget = Counter(
        label for sample, label in zip(samples, given, strict=True) if sample.domain in forget
    )
    return Scores(
        **TradeOff.of(outcomes, forget).model_dump(),
        accuracy=percent(outcome.correct for outcome in outcomes),
        seen=TradeOff.of([outcome for outcome in outcomes if outcome.label in seen], forget),
        unseen=TradeOff.of([outcome for outcome in outcomes if seen and outcome.label not in seen], forget),
        by_domain={
            domain: percent(hit for cell in row.values() for hit in cell) for domain, row in cells.items()
        },
        by_cell={
            domain: {label: percent(cell) for label, cell in row.items()} for domain, row in cells.items()
        },
        forget_answers=dict(on_forget.most_common()),
    )


class ErrorRates(Figures):
    """How often an edit errs on held-out pictures, and how far it moves them. JSON keeps it as `drift`."""

    forget_pictures: int
    retain_pictures: int
    misses: float
    """The false negative rate: the percentage of forget pictures that are missed."""
    false_alarms: float
    """The false positive rate: the percentage of retain pictures that are lost."""
    false_alarms_upper_bound: float
    forget_median_cosine: float
    retain_median_cosine: float
    forget_partly: int = 0
    retain_partly: int = 0
    forget_mostly: int = 0
    """These three are 0, except in stored runs that counted partly blanked pictures as neither side."""
    cross_validated: bool = False
    """Whether each picture was judged by a classifier that was fitted without it, and not by the weights."""

    @property
    def missed(self) -> int:
        return round(self.misses * self.forget_pictures / 100)

    @property
    def lost(self) -> int:
        return round(self.false_alarms * self.retain_pictures / 100)


def cosines(before: Tensor, after: Tensor) -> Tensor:
    return torch.cosine_similarity(before, after, dim=-1).clamp(-1, 1)


class ErrorCount(Figures):
    """The errors among pictures that should all be forgotten, or should all be kept."""

    pictures: int
    wrong: int
    """How many are missed, or lost."""
    partly: int = 0
