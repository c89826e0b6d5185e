"""Random resized crops and flips, from a generator of the caller's own."""

import math
import random

from PIL import Image, ImageOps

_AREA_SHARES = (0.08, 1.0)
_WIDEST_RATIO = 4 / 3
_TRIES = 10


def random_box(width: int, height: int, generator: random.Random) -> tuple[float, float, float, float]:
    """(left, top, right, bottom). A picture too narrow for the draws gives its centre."""
    for _ in range(_TRIES):
        area = width * height * generator.uniform(*_AREA_SHARES)
        ratio = _WIDEST_RATIO ** generator.uniform(-1, 1)
        across, down = math.sqrt(area * ratio), math.sqrt(area / ratio)
        if across <= width and down <= height:
            left, top = generator.uniform(0, width - across), generator.uniform(0, height - down)
            return left, top, min(width, left + across), min(height, top + down)
    across, down = min(width, height * _WIDEST_RATIO), min(height, width * _WIDEST_RATIO)
    return (width - across) / 2, (height - down) / 2, (width + across) / 2, (height + down) / 2


def crop_and_flip(image: Image.Image, size: tuple[int, int], generator: random.Random) -> Image.Image:
    cropped = image.resize(size, Image.Resampling.BICUBIC, random_box(*image.size, generator))
    return ImageOps.mirror(cropped) if generator.random() < 0.5 else cropped
