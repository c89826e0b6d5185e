"""Paintings of photographs and of made-up scenes: in oil and in watercolour."""

from functools import partial
from random import Random

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter
from scipy import ndimage

from ovdu.data.ordinary.canvas import (
    CANVAS,
    LARGE,
    as_image,
    cut_out,
    edges,
    levels,
    noise,
    paper,
    place,
    portrait,
    scene,
    shaded,
    wobbled,
)
from ovdu.data.ordinary.photographed import photograph
from ovdu.data.ordinary.sources import Sources

_photograph = partial(photograph, size=LARGE)
_scene = partial(scene, is_flat=False)


def oil_painting(sources: Sources, chance: Random) -> Image.Image:
    """Broad strokes first, then finer ones where the canvas is still unlike the subject."""
    subject = chance.choice((_photograph, _photograph, _scene, _scene, portrait))(sources, chance)
    subject = ImageEnhance.Color(subject).enhance(chance.uniform(0.8, 1.4))
    generator, wanted = np.random.default_rng(chance.getrandbits(32)), np.asarray(subject, np.float32)
    canvas, relief = subject.filter(ImageFilter.GaussianBlur(6)), Image.new("L", CANVAS, 128)
    brush, knife = ImageDraw.Draw(canvas), ImageDraw.Draw(relief)
    boldness, drift = chance.uniform(5, 15), 0.8 * noise(chance, 120)
    for width, count in ((12, 900), (6, 1600), (3, 1600)):
        # Strokes follow the edges, and drift where there are none.
        down, across = np.gradient(ndimage.gaussian_filter(wanted.mean(-1), width / 2 + 1))
        angles = np.arctan2(across + 0.4 * np.sin(drift), 0.4 * np.cos(drift) - down)
        error = np.abs(np.asarray(canvas) - wanted).mean(-1).ravel().astype(float) + width**2 / 6
        rows, columns = np.divmod(generator.choice(error.size, count, p=error / error.sum()), LARGE)
        turned = angles[rows, columns] + generator.normal(0, 0.2, count)
        reach = width * generator.uniform(0.7, 2, (count, 1)) * np.c_[np.cos(turned), np.sin(turned)]
        ends = np.c_[np.c_[columns, rows] - reach, np.c_[columns, rows] + reach]
        mixing = generator.normal(0, boldness, (count, 1)) + generator.normal(0, boldness / 2, (count, 3))
        paints = (wanted[rows, columns] + mixing).clip(0, 255).astype(int)
        for line, paint in zip(ends.tolist(), paints.tolist(), strict=True):
            brush.line(line, tuple(paint), width)
            knife.line(line, chance.randrange(256), width)
    ridges = np.gradient(levels(wobbled(relief, chance, 1, 5).filter(ImageFilter.GaussianBlur(0.8))), axis=0)
    paint = levels(wobbled(canvas, chance, 1, 5).filter(ImageFilter.GaussianBlur(0.6)))
    varnish = np.array((1, 0.97, chance.uniform(0.8, 0.97)))
    return as_image(paint * varnish + (0.2 * ridges + 0.012 * noise(chance, 2))[..., None])


def watercolour(sources: Sources, chance: Random) -> Image.Image:
    """Thin washes that bleed, dry darker at their edges and leave the paper's margin bare."""
    subject = chance.choice((_photograph, _scene, _study))(sources, chance)
    subject = ImageEnhance.Color(subject).enhance(1.3).reduce(2).filter(ImageFilter.MedianFilter(3))
    subject = subject.resize(CANVAS)
    margin = levels(Image.radial_gradient("L").resize(CANVAS)) + 0.05 * noise(chance, 50, 15, 5)
    subject.paste("white", mask=as_image(30 * (margin - chance.uniform(0.68, 0.85))))
    density = np.zeros((*CANVAS, 3))
    for bleeding in (1, 2, 5):
        wash = wobbled(
            subject.quantize(10, Image.Quantize.FASTOCTREE).convert("RGB"), chance, bleeding, 22, 6
        )
        pooling = 1 + 0.35 * noise(chance, 60, 25, 8) + 5 * edges(wash, 2) + 0.1 * noise(chance, 2)
        density += 0.33 * (1 - levels(wash)) * pooling.clip(0.1)[..., None]
    return as_image(paper(chance) * np.exp(-1.25 * density))


def _study(sources: Sources, chance: Random) -> Image.Image:
    """One subject on bare paper, before a pale splash."""
    sheet = Image.new("RGB", CANVAS, "white")
    splash = chance.choice(("#bfe0f0", "#f6d5c0", "#d3e8bf"))
    sheet.paste(splash, mask=as_image(9 * noise(chance, 130, 30)))
    return place(sheet, shaded(cut_out(sources.subject(chance), 0.8 * LARGE, chance), chance))
