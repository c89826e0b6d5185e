"""Many photographs from few: cropped, recoloured, cut out and put together."""

from random import Random

from PIL import Image, ImageChops, ImageEnhance, ImageFilter, ImageOps

from ovdu.data.demo import draw_emoji
from ovdu.data.ordinary.sources import SIDE, Sources, colour, opened

_OUTLINES = "👕👖👗🧥👟👜🎒🪑🍶📷🧸🎸🧢🩳⌚🚗🐕🏺"
_SQUARE = SIDE, SIDE


def photograph(sources: Sources, chance: Random) -> Image.Image:
    picture = _crop(sources, chance)
    for _ in range(chance.choice((0, 0, 0, 1))):
        picture.paste(_crop(sources, chance), mask=_outline(chance))
    if chance.random() < 0.2:  # a mosaic has the fine detail of a cluttered scene
        for corner in ((0, 0), (0, 1), (1, 0), (1, 1)):
            picture.paste(_crop(sources, chance).reduce(2), (corner[0] * SIDE // 2, corner[1] * SIDE // 2))
    return picture


def product_shot(sources: Sources, chance: Random) -> Image.Image:
    """One thing on a white ground, or on a floor."""
    white = Image.new("RGB", _SQUARE, (chance.choice((255, 255, 235)),) * 3)
    floor = Image.blend(
        _crop(sources, chance, textures=1), Image.new("RGB", _SQUARE, colour(chance, 140)), 0.7
    )
    picture, outline = chance.choice((white, floor)), _outline(chance)
    shadow = ImageChops.offset(outline, 3, 5).filter(ImageFilter.GaussianBlur(5))
    picture.paste((60, 60, 60), mask=shadow.point(lambda level: level // 3))
    dyed = Image.blend(
        _crop(sources, chance), Image.new("RGB", _SQUARE, colour(chance)), 0.4 * chance.random()
    )
    picture.paste(dyed, mask=outline)
    return picture


def dark(sources: Sources, chance: Random) -> Image.Image:
    return ImageEnhance.Brightness(_crop(sources, chance)).enhance(chance.uniform(0.08, 0.3))


def blurred(sources: Sources, chance: Random) -> Image.Image:
    return _crop(sources, chance).filter(ImageFilter.GaussianBlur(chance.uniform(2, 8)))


def _crop(sources: Sources, chance: Random, textures: float = 0.2) -> Image.Image:
    """`textures` is the chance of a grey source, which is then tinted."""
    is_texture = chance.random() < textures
    source = opened(chance.choice(sources.textures if is_texture else sources.scenes))
    side = min(source.size) * chance.uniform(0.35, 1)
    left, top = (chance.uniform(0, length - side) for length in source.size)
    crop = source.resize(_SQUARE, box=(left, top, left + side, top + side))
    if is_texture:
        crop = ImageOps.colorize(crop.convert("L"), "black", "white", colour(chance, 70, 180))
    elif chance.random() < 0.25:
        crop = Image.merge("RGB", chance.sample(crop.split(), 3))
    crop = ImageEnhance.Color(crop).enhance(chance.uniform(0.4, 1.2))
    crop = ImageEnhance.Brightness(crop).enhance(chance.uniform(0.8, 1.4))
    return ImageOps.mirror(crop) if chance.random() < 0.5 else crop


def _outline(chance: Random) -> Image.Image:
    """The mask of an everyday thing."""
    shape = draw_emoji(chance.choice(_OUTLINES)).convert("L").point(lambda level: 255 * (level < 250))
    shape = ImageOps.scale(shape.rotate(chance.uniform(-15, 15)), chance.uniform(0.9, 1.6))
    return (
        ImageOps.crop(shape, (shape.width - SIDE) // 2).resize(_SQUARE).filter(ImageFilter.GaussianBlur(0.7))
    )
