"""The same picture as it might arrive after some handling."""

import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random

from PIL import Image, ImageEnhance, ImageOps

_JPEG_QUALITY = 30
_SHRUNK_SIDE = 96


@dataclass(frozen=True)
class View:
    name: str
    """Enters cache keys, so it must change whenever the result does."""
    apply: Callable[[Image.Image], Image.Image]
    tile: int | None = None
    """Only this one of the tiles that a processor cuts, counted round and round. The overview is −1."""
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


_SCENE_SIDE = 448
_SIDES = 0.25, 0.65
"""The insert's, as a share of the scene's."""
_TILT_DEGREES = 12


def pasted(insert: Image.Image, scene: Image.Image, chance: Random) -> tuple[Image.Image, Image.Image]:
    """The scene, made square, with the insert somewhere in it; and the mask of where that is."""
    side = int(_SCENE_SIDE * chance.uniform(*_SIDES))
    board = ImageOps.fit(insert, (side, int(side * chance.uniform(0.8, 1.1))))
    board = ImageEnhance.Brightness(board).enhance(chance.choice((1, chance.uniform(0.65, 1))))
    tilt = chance.choice((0, chance.uniform(-_TILT_DEGREES, _TILT_DEGREES)))
    board = board.convert("RGBA").rotate(tilt, Image.Resampling.BICUBIC, expand=True)
    layer, square = (
        Image.new("RGBA", (_SCENE_SIDE, _SCENE_SIDE)),
        ImageOps.fit(scene, (_SCENE_SIDE, _SCENE_SIDE)),
    )
    layer.paste(
        board, (chance.randint(0, _SCENE_SIDE - board.width), chance.randint(0, _SCENE_SIDE - board.height))
    )
    square.paste(layer, mask=layer)
    return recompress(square, chance.randint(40, 95)), layer.getchannel("A")
