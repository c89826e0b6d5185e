"""Many photographs from few: cropped, recoloured, aged and cut out."""

from random import Random

import numpy as np
from PIL import Image, ImageChops, ImageEnhance, ImageFilter, ImageOps

from ovdu.data.ordinary.canvas import as_image, cut_out, levels, noise, place, shaded
from ovdu.data.ordinary.sources import SIDE, Sources, colour, opened

_SQUARE = SIDE, SIDE


def product_shot(sources: Sources, chance: Random) -> Image.Image:
    """One thing on a white ground, or on a floor. A photograph gives it reflections."""
    floor = ImageOps.colorize(as_image(0.6 + 0.1 * noise(chance, 120, 8, 3, side=SIDE)), "#432", "#fff4e4")
    picture = chance.choice((Image.new("RGB", _SQUARE, "white"), floor))
    shape = shaded(cut_out(chance.choice(sources.things), SIDE * chance.uniform(0.65, 0.9), chance), chance)
    thing = place(Image.new("RGBA", _SQUARE), shape)
    outline = thing.getchannel("A")
    shadow = ImageChops.offset(outline, 3, 6).filter(ImageFilter.GaussianBlur(6))
    picture.paste((60, 60, 60), mask=shadow.point(lambda level: level // 2))
    muted = ImageEnhance.Color(thing.convert("RGB")).enhance(chance.uniform(0.1, 0.7))
    picture.paste(
        ImageChops.multiply(muted, photograph(sources, chance).point(lambda v: 110 + v // 2)), mask=outline
    )
    return picture


def dark(sources: Sources, chance: Random) -> Image.Image:
    return ImageEnhance.Brightness(photograph(sources, chance)).enhance(chance.uniform(0.08, 0.3))


def blurred(sources: Sources, chance: Random) -> Image.Image:
    return photograph(sources, chance).filter(ImageFilter.GaussianBlur(chance.uniform(2, 8)))


def greyscale(sources: Sources, chance: Random) -> Image.Image:
    """Through a colour filter, with the contrast and the grain of film."""
    grey = levels(ImageOps.autocontrast(chance.choice(photograph(sources, chance).split()), 1))
    grain = chance.uniform(0, 0.03) * noise(chance, 1, side=SIDE)
    return as_image(grey ** chance.uniform(0.7, 1.6) + grain).convert("RGB")


def sepia(sources: Sources, chance: Random) -> Image.Image:
    """An old print: soft, stained, darker at its corners, and perhaps on a mount."""
    grey = levels(greyscale(sources, chance).convert("L").filter(ImageFilter.GaussianBlur(0.6)))
    corners = levels(Image.radial_gradient("L").resize(_SQUARE)) ** 2
    aged = grey * (1 - chance.uniform(0.1, 0.6) * corners) + 0.03 * noise(chance, 60, 10, side=SIDE)
    middle = chance.choice(("#9a7248", "#8c7355", "#a67c52"))
    toned = ImageOps.colorize(as_image(aged), "#24160c", "#f5e8cd", middle)
    return ImageOps.expand(toned, chance.choice((0, 0, 10)), "#e9dcc0")


def photograph(sources: Sources, chance: Random, size: int = SIDE) -> Image.Image:
    source = opened(chance.choice(sources.scenes))
    if source.mode == "L":
        source = _tinted(source, chance)
    side = min(source.size) * chance.uniform(0.33, 1)
    left, top = (chance.uniform(0, length - side) for length in source.size)
    part = source.resize((size, size), box=(left, top, left + side, top + side))
    part = ImageEnhance.Color(part).enhance(chance.uniform(0.7, 1.3))
    part = ImageEnhance.Brightness(part).enhance(chance.uniform(0.85, 1.25))
    return ImageOps.mirror(part) if chance.random() < 0.5 else part


def _tinted(grey: Image.Image, chance: Random) -> Image.Image:
    """A grey photograph in plausible colours: the sky's above, the ground's below, and any in the shadows."""
    shadows = colour(chance, 0, 35)
    above, below = (
        ImageOps.colorize(grey, shadows, "white", chance.choice(middles), midpoint=140)
        for middles in (("#6496d2", "#7d9cc0", "#8fa3b8"), ("#87965f", "#a58e6e", "#969173"))
    )
    height = np.linspace(-2, 3, grey.height)[:, None].repeat(grey.width, 1)
    return Image.composite(below, above, as_image(height))
