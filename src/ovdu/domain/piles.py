"""The three piles, and what is known of each picture in a heap."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from ovdu.data.catalogue import Catalogue, Sample, Skipped
from ovdu.data.readers.sorted_manifest import PILES
from ovdu.domain.classifier import Styles
from ovdu.domain.words import Words

FORGET, UNSURE, RETAIN = PILES
UNSURE_WITHIN = 0.25
"""Under the threshold alone, since a picture that is left out may well be kept."""
SIDES = {FORGET: 1, UNSURE: 0, RETAIN: -1}


def pile_of(score: float) -> str:
    return FORGET if score >= 0 else RETAIN if score <= -UNSURE_WITHIN else UNSURE


@dataclass(frozen=True, slots=True)
class Place:
    pile: str
    score: float
    """By the words. A typical picture to forget has 1, and a typical one to retain −1."""
    sorted_by: Literal["words", "label", "user"] = "words"
    style: str = ""
    """What the picture looks like, such as "x-ray". Empty if that has no name."""


@dataclass(frozen=True)
class Heap:
    places: dict[Sample, Place]
    words: Words | None
    is_from_manifest: bool = False
    styles: Styles | None = None
    """Known where the words have just sorted it."""

    @property
    def samples(self) -> list[Sample]:
        return list(self.places)

    @property
    def counts(self) -> dict[str, int]:
        found = Counter(place.pile for place in self.places.values())
        return {pile: found[pile] for pile in PILES}

    def side(self, sample: Sample) -> int:
        return SIDES[self.places[sample].pile]

    def corrected(self) -> tuple[list[Sample], list[Sample]]:
        """Those that a reviewer put to forget, and to retain."""
        reviewed = [sample for sample, place in self.places.items() if place.sorted_by == "user"]
        return [each for each in reviewed if self.side(each) > 0], [
            each for each in reviewed if self.side(each) < 0
        ]

    def most_doubtful_first(self) -> list[Sample]:
        """Labels that the words contradict, then by distance from the cut."""

        def certainty(sample: Sample) -> tuple[bool, float]:
            place = self.places[sample]
            return pile_of(place.score) in (place.pile, UNSURE), abs(place.score)

        return sorted(self.places, key=certainty)

    def as_domains(self, forget: str, skipped: Iterable[Skipped]) -> Catalogue:
        """The two piles that have a side, without classes, for a split. The third is listed as left out."""
        sided = {
            replace(each.picture, domain=forget if self.side(each) > 0 else RETAIN, label=None): each.sha256
            for each in self.places
            if self.side(each)
        }
        examined = {picture: Sample(picture, sha256) for picture, sha256 in sided.items()}
        unsure = (
            Skipped(each.picture.location, "unsure, so left out of both sides")
            for each in self.places
            if not self.side(each)
        )
        return replace(Catalogue.of(list(sided), (*skipped, *unsure)), examined=dict(examined))
