"""Built-in pictures in many styles, which an edit must retain even if the user gave none like them.

They are generated, always with the same bytes, from the photographs, emoji and fonts that ovdu's dependencies
install. The held-out pictures share none of these assets with the pictures for fitting.
"""

from collections.abc import Callable
from functools import cache
from random import Random
from typing import NamedTuple

from PIL import Image

from ovdu.data.builtin import documents, illustrations, photos
from ovdu.data.builtin.canvas import FOR_FITTING, HELD_OUT, Assets
from ovdu.data.catalogue import Sample
from ovdu.data.pictures import as_sample

_HELD_OUT_PER_KIND = 3


class Kind(NamedTuple):
    make: Callable[[Assets, Random], Image.Image]
    fitted: int
    """How many pictures are generated for fitting, from each group of assets."""
    style: str
    """Its name in the vocabulary of styles. If the domain includes that style, the kind is not retained."""


KINDS = {
    "photographs": Kind(photos.photograph, 6, "photo"),
    "product shots": Kind(photos.product_shot, 2, "product photo"),
    "dark": Kind(photos.dark, 1, "photo"),
    "blurred": Kind(photos.blurred, 1, "blurry photo"),
    "greyscale photos": Kind(photos.greyscale, 3, "black and white photo"),
    "sepia photos": Kind(photos.sepia, 2, "sepia photo"),
    "documents": Kind(documents.document, 2, "page of text"),
    "screenshots": Kind(documents.screenshot, 3, "screenshot"),
    "charts": Kind(documents.chart, 2, "chart"),
    "plain": Kind(documents.plain, 2, "blank page"),
    "line drawings": Kind(photos.line_drawing, 2, "line drawing"),
    "sketches": Kind(photos.sketch, 3, "sketch"),
    "pencil drawings": Kind(photos.pencil, 2, "pencil drawing"),
    "oil paintings": Kind(photos.oil_painting, 3, "oil painting"),
    "watercolours": Kind(photos.watercolour, 2, "watercolour"),
    "clip art": Kind(illustrations.clip_art, 3, "clip art"),
    "comics": Kind(illustrations.comic, 2, "comic strip"),
    "pixel art": Kind(illustrations.pixel_art, 1, "pixel art"),
    "posters": Kind(illustrations.poster, 1, "poster"),
    "logos": Kind(illustrations.logo, 1, "logo"),
    "patterns": Kind(illustrations.pattern, 1, "pattern"),
    "labelled diagrams": Kind(documents.labelled_diagram, 3, "labelled diagram"),
    "flowcharts": Kind(documents.flowchart, 2, "flowchart"),
    "maps": Kind(documents.land_map, 1, "map"),
    "x-rays": Kind(documents.radiograph, 1, "x-ray"),
}


@cache
def fitting_groups() -> tuple[list[Sample], ...]:
    """Groups that share no asset, and so can be folds. A picture's `domain` is its kind."""
    return tuple(
        [each for name, kind in KINDS.items() for each in _generate(name, assets, kind.fitted)]
        for assets in FOR_FITTING
    )


@cache
def held_out_pictures() -> tuple[Sample, ...]:
    return tuple(each for name in KINDS for each in _generate(name, HELD_OUT, _HELD_OUT_PER_KIND))


def _generate(kind: str, assets: Assets, count: int) -> list[Sample]:
    names = (f"{assets.name}/{kind}/{number}" for number in range(count))
    return [as_sample(KINDS[kind].make(assets, Random(name)), name, kind) for name in names]
