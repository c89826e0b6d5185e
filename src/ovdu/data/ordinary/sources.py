"""The photographs and fonts that built-in pictures are made from."""

from functools import cache
from importlib.metadata import distribution
from random import Random
from typing import NamedTuple

from PIL import Image, ImageFont

SIDE = 256

_SKIMAGE = "scikit-image", "skimage/data"
_SKLEARN = "scikit-learn", "sklearn/datasets/images"
_MATPLOTLIB = "matplotlib", "matplotlib/mpl-data/sample_data"
_FONTS = "matplotlib", "matplotlib/mpl-data/fonts/ttf"


def _files(package: tuple[str, str], names: str) -> tuple[str, ...]:
    return tuple(str(distribution(package[0]).locate_file(f"{package[1]}/{name}")) for name in names.split())


class Sources(NamedTuple):
    name: str
    scenes: tuple[str, ...]
    """In colour."""
    textures: tuple[str, ...]
    fonts: tuple[str, ...]

    def font(self, size: int, chance: Random) -> ImageFont.FreeTypeFont:
        return ImageFont.truetype(chance.choice(self.fonts), size)


FOR_FITTING = tuple(
    Sources(f"built-in {number}", _files(*scenes), _files(_SKIMAGE, textures), _files(_FONTS, font))
    for number, (scenes, textures, font) in enumerate(
        (
            ((_SKIMAGE, "astronaut.png"), "brick.png", "DejaVuSans.ttf"),
            ((_SKIMAGE, "chelsea.png coffee.png"), "camera.png", "DejaVuSans-Bold.ttf"),
            ((_SKIMAGE, "motorcycle_left.png"), "grass.png moon.png", "DejaVuSansMono.ttf"),
            ((_SKLEARN, "china.jpg flower.jpg"), "coins.png", "DejaVuSerif.ttf"),
        ),
        1,
    )
)
HELD_OUT = Sources(
    "held-out",
    _files(_SKIMAGE, "rocket.jpg") + _files(_MATPLOTLIB, "grace_hopper.jpg"),
    _files(_SKIMAGE, "clock_motion.png gravel.png"),
    _files(_FONTS, "STIXGeneral.ttf cmss10.ttf cmtt10.ttf"),
)


@cache
def opened(file: str) -> Image.Image:
    with Image.open(file) as image:
        return image.convert("RGB")


def colour(chance: Random, low: int = 0, high: int = 255) -> tuple[int, int, int]:
    return chance.randint(low, high), chance.randint(low, high), chance.randint(low, high)
