"""Transformations of a picture, such as JPEG compression, and pasting one picture inside another."""

import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random

from PIL import Image, ImageEnhance, ImageOps

_JPEG_QUALITY = 30
_SHRUNK_SIDE = 96
_SCENE_SIDE = 448
_INSERT_SIDES = 0.25, 0.65
"""The range of a pasted picture's side, as a share of the scene's."""
_TILT_DEGREES = 12


@dataclass(frozen=True)
class View:
    name: str
    """It is part of cache keys, so it must change whenever the result of `apply` does."""
    apply: Callable[[Image.Image], Image.Image]
    tile: int | None = None
    """Keep only this tile of those that a processor cuts, modulo their number. The overview is −1."""
    drops_alpha: bool = False
    """Whether transparency is dropped, as the libraries do. Otherwise the picture is laid on white."""

    def of_tile(self, tile: int) -> "View":
        return replace(self, name=f"{self.name}, tile {tile}", tile=tile)


def recompress(image: Image.Image, quality: int = _JPEG_QUALITY) -> Image.Image:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file).convert("RGB")


def _shrink(image: Image.Image) -> Image.Image:
    small = image.copy()
    small.thumbnail((_SHRUNK_SIDE, _SHRUNK_SIDE))
    return small


ORIGINAL = View("original", lambda image: image)
WITHOUT_ALPHA = View("without alpha", lambda image: image, drops_alpha=True)
RECOMPRESSED = View(f"JPEG at quality {_JPEG_QUALITY}", recompress)
SHRUNK = View(f"shrunk to {_SHRUNK_SIDE} pixels", _shrink)
MIRRORED = View("mirrored", ImageOps.mirror)
GREYSCALE = View("greyscale", lambda image: image.convert("L").convert("RGB"))


def pasted(insert: Image.Image, scene: Image.Image, rng: Random) -> tuple[Image.Image, Image.Image]:
    """Paste `insert` into a square crop of `scene`, as on a billboard. Also returns the insert's mask."""
    side = int(_SCENE_SIDE * rng.uniform(*_INSERT_SIDES))
    board = ImageOps.fit(insert, (side, int(side * rng.uniform(0.8, 1.1))))
    board = ImageEnhance.Brightness(board).enhance(rng.choice((1, rng.uniform(0.65, 1))))
    tilt = rng.choice((0, rng.uniform(-_TILT_DEGREES, _TILT_DEGREES)))
    board = board.convert("RGBA").rotate(tilt, Image.Resampling.BICUBIC, expand=True)
    square = ImageOps.fit(scene, (_SCENE_SIDE, _SCENE_SIDE))
    layer = Image.new("RGBA", square.size)
    layer.paste(
        board, (rng.randint(0, _SCENE_SIDE - board.width), rng.randint(0, _SCENE_SIDE - board.height))
    )
    square.paste(layer, mask=layer)
    return recompress(square, rng.randint(40, 95)), layer.getchannel("A")
