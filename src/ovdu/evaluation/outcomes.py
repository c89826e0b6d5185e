"""The one rule for whether a picture is forgotten or kept. It reads the output, and so fits any method.

An output is one embedding, or a vector for each token where a language model or a detector reads them all.
What is left of a vector is (cosine − floor) / (1 − floor), clamped between 0 and 1. The cosine is to the base
model's vector, and the floor is the cosine that unrelated pictures have.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.data.builtin import held_out_pictures
from ovdu.data.catalogue import Sample
from ovdu.data.pictures import is_transparent
from ovdu.data.views import ORIGINAL, WITHOUT_ALPHA, View
from ovdu.errors import OvduError
from ovdu.evaluation.embedding import Output, overview, read_outputs
from ovdu.evaluation.evidence import Side
from ovdu.evaluation.metrics import ErrorRates, Figures, cosines, upper_bound
from ovdu.models.model import Model

FORGOTTEN_UP_TO, KEPT_FROM = 1 / 3, 3 / 4
"""Thresholds on what is left. A picture between them is an error, whichever side it belongs on."""
_LOWEST_FLOOR = 0.2
"""With this floor, a picture whose cosine is under 0.8 is never kept, however unusual it is."""
_UNRELATED_PICTURES = 16
_CONSTANT_BELOW = 1e-3
"""A tile counts as constant if its vectors spread less than this share of the base model's."""


def renderings(sample: Sample) -> tuple[View, ...]:
    """The picture as a person sees it and, if it is transparent, as the libraries read it."""
    return (ORIGINAL, WITHOUT_ALPHA) if is_transparent(sample) else (ORIGINAL,)


def _vectors(output: Output) -> Tensor:
    """The output as unit vectors, in the shape (tiles, vectors, width)."""
    return F.normalize(output.get("features", output["embedding"][None, None]).float(), dim=-1)


def unrelated(base: Model) -> Tensor:
    """The mean unit output of some built-in pictures. A dot product with it is a mean cosine to them."""
    pictures = held_out_pictures()
    some = pictures[:: len(pictures) // _UNRELATED_PICTURES][:_UNRELATED_PICTURES]
    found = {
        place: _vectors(each).mean((0, 1)) for place, (each,) in read_outputs([base], some, overview(base))
    }
    return torch.stack([found[place] for place in sorted(found)]).mean(0)


def what_is_left(cosine: Tensor, floor: Tensor) -> Tensor:
    floor = floor.clamp(_LOWEST_FLOOR, 1 - 1e-4)
    return ((cosine - floor) / (1 - floor)).clamp(0, 1)


@dataclass(frozen=True)
class Outcome:
    most: float
    """The most that is left of any vector, since one readable tile or patch gives a picture away."""
    mean: float
    cosine: float
    """Between the two embeddings."""
    blank: Tensor
    """Which tokens are blank, as (tiles, tokens). Pages draw it, and it decides nothing."""

    @classmethod
    def of(cls, before: Output, after: Output, others: Tensor) -> Self:
        """`others` is `unrelated` of the model that gave `before`."""
        old, new = _vectors(before), _vectors(after)
        if old.shape != new.shape:
            raise OvduError(
                "The model and its base cut pictures into different tiles. Give both one processor."
            )
        # The output for a grey picture is somewhat like any picture's, so the higher floor counts.
        left = what_is_left((old * new).sum(-1), torch.maximum(old @ others, new @ others))
        # A constant may resemble a picture by chance, but a tile that gives one everywhere says nothing.
        spreads = [(each - each[:, :1]).norm(dim=-1).amax(1, keepdim=True) for each in (old, new)]
        left = left * (spreads[1] >= _CONSTANT_BELOW * spreads[0])
        cosine = cosines(before["embedding"], after["embedding"])
        return cls(float(left.max()), float(left.mean()), float(cosine), after["blank"])

    @property
    def forgotten(self) -> bool:
        return self.most <= FORGOTTEN_UP_TO

    @property
    def kept(self) -> bool:
        return self.mean >= KEPT_FROM

    def error(self, is_forget: bool) -> float:
        """How far it is from what was wanted, from 0 to 1."""
        return self.most if is_forget else 1 - self.mean

    def is_wrong(self, is_forget: bool) -> bool:
        """Whether the picture is missed, or lost."""
        return not (self.forgotten if is_forget else self.kept)


@dataclass(frozen=True)
class Outcomes:
    each: tuple[Outcome, ...]

    @classmethod
    def of(cls, base: Model, edited: Model, samples: Sequence[Sample], view: View = ORIGINAL) -> Self:
        if not samples:
            return cls(())
        others, pairs = unrelated(base), read_outputs([base, edited], samples, view)
        found = {place: Outcome.of(before, after, others) for place, (before, after) in pairs}
        return cls(tuple(found[place] for place in range(len(samples))))

    @classmethod
    def as_served(cls, base: Model, edited: Model, samples: Sequence[Sample], is_forget: Tensor) -> Self:
        """A transparent picture counts by its worse rendering: on white, or without its alpha channel."""
        places = [place for place, sample in enumerate(samples) if is_transparent(sample)]
        opaque = cls.of(base, edited, [samples[place] for place in places], WITHOUT_ALPHA)
        return cls.of(base, edited, samples).or_worse(dict(zip(places, opaque.each, strict=True)), is_forget)

    @classmethod
    def by_tokens(cls, blank: Iterable[Tensor]) -> Self:
        """Predict the outcomes from which tokens would be blank, for cross-validation without weights."""
        left = ((1 - tokens.float(), tokens) for tokens in blank)
        return cls(tuple(Outcome(float(each.max()), float(each.mean()), 1, tokens) for each, tokens in left))

    def or_worse(self, others: Mapping[int, Outcome], is_forget: Tensor) -> Self:
        """Take the outcome in `others`, by the picture's index, wherever that is the worse one."""
        found, sides = list(self.each), is_forget.tolist()
        for place, other in others.items():
            if other.error(sides[place]) > found[place].error(sides[place]):
                found[place] = other
        return type(self)(tuple(found))

    @property
    def cosines(self) -> Tensor:
        return torch.tensor([each.cosine for each in self.each])

    @property
    def forgotten(self) -> Tensor:
        return torch.tensor([each.forgotten for each in self.each], dtype=torch.bool)

    @property
    def kept(self) -> Tensor:
        return torch.tensor([each.kept for each in self.each], dtype=torch.bool)

    def wrong(self, is_forget: Tensor) -> Tensor:
        return ~torch.where(is_forget, self.forgotten, self.kept)

    def error_rates(self, is_forget: Tensor) -> ErrorRates:
        wrong = self.wrong(is_forget)
        forget, retain, lost = int(is_forget.sum()), int((~is_forget).sum()), int(wrong[~is_forget].sum())
        return ErrorRates(
            forget_pictures=forget,
            retain_pictures=retain,
            misses=100 * int(wrong[is_forget].sum()) / forget,
            false_alarms=100 * lost / retain,
            false_alarms_upper_bound=upper_bound(lost, retain),
            forget_median_cosine=float(self.cosines[is_forget].median()),
            retain_median_cosine=float(self.cosines[~is_forget].median()),
        )


class Mistake(Figures):
    """A picture that was missed or lost."""

    name: str
    sha256: str
    kind: str
    """Its domain, or what kind of built-in picture it is."""
    side: Side
    """Where it belongs."""
    partly: bool = False
    """Only in stored runs: it was blanked in part, and counted as neither right nor wrong."""
    built_in: bool = False
    blank: str = ""
    """Where some tokens are blank and some are not: a 1 or a 0 for each token of the whole picture's view."""

    @property
    def counts(self) -> bool:
        """Whether it is an error. A partly blanked picture can still be read, but may have changed little."""
        return self.side == "forget" or not self.partly


def mistakes_in(
    outcomes: Outcomes, samples: Sequence[Sample], is_forget: Tensor, *, built_in: bool = False
) -> tuple[Mistake, ...]:
    """The pictures that are missed or lost, worst first."""
    rows = zip(outcomes.each, is_forget.tolist(), samples, strict=True)
    wrong = sorted((row for row in rows if row[0].is_wrong(row[1])), key=lambda row: -row[0].error(row[1]))
    return tuple(
        Mistake(
            name=sample.name,
            sha256=sample.sha256,
            kind=sample.domain,
            side="forget" if forget else "retain",
            built_in=built_in,
            blank=region(outcome.blank),
        )
        for outcome, forget, sample in wrong
    )


def region(blank: Tensor) -> str:
    """`Mistake.blank` for a mask of (tiles, tokens). The last tile shows the whole picture."""
    return "".join("01"[each] for each in blank[-1].tolist()) if blank.any() and not blank.all() else ""
