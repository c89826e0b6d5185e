"""The same picture as it might arrive after some handling."""

import io
from collections.abc import Callable
from dataclasses import dataclass, replace

from PIL import Image, ImageOps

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
