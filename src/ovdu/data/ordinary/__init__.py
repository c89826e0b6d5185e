"""Built-in pictures of many kinds, which a gate must spare although its user gave none like them.

They are made from the photographs and fonts that our dependencies install. The held-out ones share no
photograph and no font with those for fitting.
"""

import hashlib
import io
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from random import Random
from typing import NamedTuple

from PIL import Image

from ovdu.data.catalogue import Picture, Sample
from ovdu.data.ordinary import drawn, photographed
from ovdu.data.ordinary.sources import FOR_FITTING, HELD_OUT, Sources

_HELD_OUT_PER_KIND = 6


class Kind(NamedTuple):
    make: Callable[[Sources, Random], Image.Image]
    fitted: int
    """How many a fit is given, from each group of sources."""
    word: str
    """What such a picture is called. A domain to forget that goes by this word takes the kind with it.
    CLIP takes "a screenshot of a bird" for a photo, so screenshots have another."""


KINDS = {
    "photographs": Kind(photographed.photograph, 14, "photo"),
    "product shots": Kind(photographed.product_shot, 6, "photo"),
    "dark": Kind(photographed.dark, 1, "photo"),
    "blurred": Kind(photographed.blurred, 2, "photo"),
    "documents": Kind(drawn.document, 2, "page of text"),
    "screenshots": Kind(drawn.screenshot, 5, "user interface"),
    "charts": Kind(drawn.chart, 2, "chart"),
    "plain": Kind(drawn.plain, 2, "blank page"),
}


@dataclass(frozen=True)
class _InMemory:
    name: str
    data: bytes = field(repr=False)

    def read_bytes(self) -> bytes:
        return self.data

    def __str__(self) -> str:
        return self.name


def as_sample(image: Image.Image, name: str = "", domain: str = "") -> Sample:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=92)
    picture = Picture(name, domain, None, None, _InMemory(name, file.getvalue()))
    return Sample(picture, hashlib.sha256(file.getvalue()).hexdigest())


@cache
def fitting_groups() -> tuple[list[Sample], ...]:
    """Groups that share no source. A picture's domain is its kind."""
    return tuple(
        [each for name, kind in KINDS.items() for each in _made(name, sources, kind.fitted)]
        for sources in FOR_FITTING
    )


@cache
def held_out_pictures() -> tuple[Sample, ...]:
    return tuple(each for name in KINDS for each in _made(name, HELD_OUT, _HELD_OUT_PER_KIND))


def _made(kind: str, sources: Sources, count: int) -> list[Sample]:
    names = (f"{sources.name}/{kind}/{number}" for number in range(count))
    return [as_sample(KINDS[kind].make(sources, Random(name)), name, kind) for name in names]
