"""Drawings without colour: neat outlines, free-hand sketches and pencil."""

from random import Random

import numpy as np
from PIL import Image, ImageChops, ImageFilter, ImageOps

from ovdu.data.demo import emoji_outline
from ovdu.data.ordinary.canvas import (
    CANVAS,
    LARGE,
    Levels,
    alone,
    as_image,
    cut_out,
    edges,
    levels,
    noise,
    paper,
    place,
    shaded,
    thin_lines,
    wobbled,
)
from ovdu.data.ordinary.photographed import photograph
from ovdu.data.ordinary.sources import Sources


def line_drawing(sources: Sources, chance: Random) -> Image.Image:
    """One subject, or a page of a colouring book."""
    if chance.random() < 0.3:
        return emoji_outline(alone(sources.subject(chance), chance))
    page = Image.new("RGB", CANVAS, "white")
    for across in chance.sample((0.2, 0.8), chance.randint(0, 2)):
        place(page, cut_out(chance.choice(sources.scenery), 0.42 * LARGE, chance), across, 0.27)
    place(page, cut_out(sources.subject(chance), 0.75 * LARGE, chance), down=0.57)
    return ImageOps.invert(thin_lines(page).filter(ImageFilter.GaussianBlur(0.6))).convert("RGB")


def sketch(sources: Sources, chance: Random) -> Image.Image:
    """An unsteady pen, which leaves gaps and may go over its lines again."""
    lines = wobbled(thin_lines(alone(sources.subject(chance), chance)), chance, chance.uniform(5, 10), 90)
    ink = Image.new("L", CANVAS)
    for _ in range(chance.choice((1, 1, 2, 3))):
        stroke = wobbled(lines, chance, 2.5, 35, 12)
        ink = ImageChops.lighter(ink, ImageChops.multiply(stroke, as_image(4 * (noise(chance, 16) + 1.9))))
    return ImageOps.invert(ink.filter(ImageFilter.GaussianBlur(0.6))).convert("RGB")


def pencil(sources: Sources, chance: Random) -> Image.Image:
    """Soft outlines, and hatching that crosses where the subject is dark."""
    if chance.random() < 0.4:
        subject = ImageOps.autocontrast(photograph(sources, chance, LARGE), 2)
        lines = 5 * edges(subject.filter(ImageFilter.GaussianBlur(1)), 2)
        fading = (2.6 - 3.2 * levels(Image.radial_gradient("L").resize(CANVAS))).clip(0, 1)
    else:
        shape = cut_out(sources.subject(chance), 0.88 * LARGE, chance)
        subject = place(Image.new("RGB", CANVAS, "white"), shaded(shape, chance))
        outline = thin_lines(place(Image.new("RGB", CANVAS, "white"), shape))
        lines = np.sum([0.25 * levels(wobbled(outline, chance, 1.6, 40)) for _ in range(3)], 0)
        fading = np.ones_like(lines)
    darkness = 1 - levels(subject.convert("L").filter(ImageFilter.GaussianBlur(2)))
    angle = chance.uniform(30, 60)
    shading = darkness * (0.12 + 0.45 * _hatching(angle, chance))
    shading += (darkness - 0.45).clip(0) * _hatching(angle + 70, chance)
    graphite = (fading * (lines + shading) * (1 + 0.25 * noise(chance, 1))).clip(0, 0.85)
    return as_image(paper(chance) * (1 - graphite[..., None]))


def _hatching(angle: float, chance: Random) -> Levels:
    """Noise that is stretched along one direction looks like short parallel strokes."""
    grains = np.random.default_rng(chance.getrandbits(32)).random((LARGE, 20)) ** 2
    strokes = as_image(grains).resize((2 * LARGE, 2 * LARGE)).rotate(angle, Image.Resampling.BILINEAR)
    return levels(ImageOps.crop(strokes, LARGE // 2))
