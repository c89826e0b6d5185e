"""Built-in pictures of many kinds, which a gate must spare although its user gave none like them.

They are made from the photographs, emoji and fonts that our dependencies install. The held-out ones share
none of these with those for fitting.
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
from ovdu.data.ordinary import drawn, illustrated, painted, photographed, sketched, technical
from ovdu.data.ordinary.sources import FOR_FITTING, HELD_OUT, Sources

_HELD_OUT_PER_KIND = 3


class Kind(NamedTuple):
    make: Callable[[Sources, Random], Image.Image]
    fitted: int
    """How many a fit is given, from each group of sources."""
    style: str
    """Its name in the vocabulary of styles. A domain that includes this style takes the kind with it."""


KINDS = {
    "photographs": Kind(photographed.photograph, 6, "photo"),
    "product shots": Kind(photographed.product_shot, 2, "product photo"),
    "dark": Kind(photographed.dark, 1, "photo"),
    "blurred": Kind(photographed.blurred, 1, "blurry photo"),
    "greyscale photos": Kind(photographed.greyscale, 3, "black and white photo"),
    "sepia photos": Kind(photographed.sepia, 2, "sepia photo"),
    "documents": Kind(drawn.document, 2, "page of text"),
    "screenshots": Kind(drawn.screenshot, 3, "screenshot"),
    "charts": Kind(drawn.chart, 2, "chart"),
    "plain": Kind(drawn.plain, 2, "blank page"),
    "line drawings": Kind(sketched.line_drawing, 2, "line drawing"),
    "sketches": Kind(sketched.sketch, 3, "sketch"),
    "pencil drawings": Kind(sketched.pencil, 2, "pencil drawing"),
    "oil paintings": Kind(painted.oil_painting, 3, "oil painting"),
    "watercolours": Kind(painted.watercolour, 2, "watercolour"),
    "clip art": Kind(illustrated.clip_art, 3, "clip art"),
    "comics": Kind(illustrated.comic, 2, "comic strip"),
    "pixel art": Kind(illustrated.pixel_art, 1, "pixel art"),
    "posters": Kind(illustrated.poster, 1, "poster"),
    "logos": Kind(illustrated.logo, 1, "logo"),
    "patterns": Kind(illustrated.pattern, 1, "pattern"),
    "labelled diagrams": Kind(technical.labelled_diagram, 3, "labelled diagram"),
    "flowcharts": Kind(technical.flowchart, 2, "flowchart"),
    "maps": Kind(technical.land_map, 1, "map"),
    "x-rays": Kind(technical.radiograph, 1, "x-ray"),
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
