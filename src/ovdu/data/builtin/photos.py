"""Built-in photographs, and the sketches and paintings that are made from photographs and emoji."""

from functools import partial
from random import Random

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from scipy import ndimage

from ovdu.data.builtin.canvas import (
    CANVAS,
    LARGE,
    SIDE,
    Assets,
    Pixels,
    as_array,
    as_image,
    colour,
    edges,
    emoji,
    emoji_on_white,
    noise,
    opened,
    paper,
    place,
    portrait,
    scene,
    shaded,
    thin_lines,
    warped,
)
from ovdu.data.demo import emoji_outline

_SQUARE = SIDE, SIDE


def product_shot(assets: Assets, rng: Random) -> Image.Image:
    """One thing on a white ground, or on a floor. A photograph gives it reflections."""
    floor = ImageOps.colorize(as_image(0.6 + 0.1 * noise(rng, 120, 8, 3, side=SIDE)), "#432", "#fff4e4")
    picture = rng.choice((Image.new("RGB", _SQUARE, "white"), floor))
    shape = shaded(emoji(rng.choice(assets.things), SIDE * rng.uniform(0.65, 0.9), rng), rng)
    thing = place(Image.new("RGBA", _SQUARE), shape)
    outline = thing.getchannel("A")
    shadow = ImageChops.offset(outline, 3, 6).filter(ImageFilter.GaussianBlur(6))
    picture.paste((60, 60, 60), mask=shadow.point(lambda level: level // 2))
    muted = ImageEnhance.Color(thing.convert("RGB")).enhance(rng.uniform(0.1, 0.7))
    picture.paste(
        ImageChops.multiply(muted, photograph(assets, rng).point(lambda v: 110 + v // 2)), mask=outline
    )
    return picture


def dark(assets: Assets, rng: Random) -> Image.Image:
    return ImageEnhance.Brightness(photograph(assets, rng)).enhance(rng.uniform(0.08, 0.3))


def blurred(assets: Assets, rng: Random) -> Image.Image:
    return photograph(assets, rng).filter(ImageFilter.GaussianBlur(rng.uniform(2, 8)))


def greyscale(assets: Assets, rng: Random) -> Image.Image:
    """Through a colour filter, with the contrast and the grain of film."""
    grey = as_array(ImageOps.autocontrast(rng.choice(photograph(assets, rng).split()), 1))
    grain = rng.uniform(0, 0.03) * noise(rng, 1, side=SIDE)
    return as_image(grey ** rng.uniform(0.7, 1.6) + grain).convert("RGB")


def sepia(assets: Assets, rng: Random) -> Image.Image:
    """An old print: soft, stained, darker at its corners, and perhaps on a mount."""
    grey = as_array(greyscale(assets, rng).convert("L").filter(ImageFilter.GaussianBlur(0.6)))
    corners = as_array(Image.radial_gradient("L").resize(_SQUARE)) ** 2
    aged = grey * (1 - rng.uniform(0.1, 0.6) * corners) + 0.03 * noise(rng, 60, 10, side=SIDE)
    middle = rng.choice(("#9a7248", "#8c7355", "#a67c52"))
    toned = ImageOps.colorize(as_image(aged), "#24160c", "#f5e8cd", middle)
    return ImageOps.expand(toned, rng.choice((0, 0, 10)), "#e9dcc0")


def photograph(assets: Assets, rng: Random, size: int = SIDE) -> Image.Image:
    source = opened(rng.choice(assets.scenes))
    if source.mode == "L":
        source = _tinted(source, rng)
    side = min(source.size) * rng.uniform(0.33, 1)
    left, top = (rng.uniform(0, length - side) for length in source.size)
    part = source.resize((size, size), box=(left, top, left + side, top + side))
    part = ImageEnhance.Color(part).enhance(rng.uniform(0.7, 1.3))
    part = ImageEnhance.Brightness(part).enhance(rng.uniform(0.85, 1.25))
    return ImageOps.mirror(part) if rng.random() < 0.5 else part


def _tinted(grey: Image.Image, rng: Random) -> Image.Image:
    """A grey photograph in plausible colours: the sky's above, the ground's below, and any in the shadows."""
    shadows = colour(rng, 0, 35)
    above, below = (
        ImageOps.colorize(grey, shadows, "white", rng.choice(middles), midpoint=140)
        for middles in (("#6496d2", "#7d9cc0", "#8fa3b8"), ("#87965f", "#a58e6e", "#969173"))
    )
    height = np.linspace(-2, 3, grey.height)[:, None].repeat(grey.width, 1)
    return Image.composite(below, above, as_image(height))


def line_drawing(assets: Assets, rng: Random) -> Image.Image:
    """One subject, or a page of a colouring book."""
    if rng.random() < 0.3:
        return emoji_outline(emoji_on_white(assets.subject(rng), rng))
    page = Image.new("RGB", CANVAS, "white")
    for across in rng.sample((0.2, 0.8), rng.randint(0, 2)):
        place(page, emoji(rng.choice(assets.scenery), 0.42 * LARGE, rng), across, 0.27)
    place(page, emoji(assets.subject(rng), 0.75 * LARGE, rng), down=0.57)
    return ImageOps.invert(thin_lines(page).filter(ImageFilter.GaussianBlur(0.6))).convert("RGB")


def sketch(assets: Assets, rng: Random) -> Image.Image:
    """An unsteady pen, which leaves gaps and may go over its lines again."""
    lines = warped(thin_lines(emoji_on_white(assets.subject(rng), rng)), rng, rng.uniform(5, 10), 90)
    ink = Image.new("L", CANVAS)
    for _ in range(rng.choice((1, 1, 2, 3))):
        stroke = warped(lines, rng, 2.5, 35, 12)
        ink = ImageChops.lighter(ink, ImageChops.multiply(stroke, as_image(4 * (noise(rng, 16) + 1.9))))
    return ImageOps.invert(ink.filter(ImageFilter.GaussianBlur(0.6))).convert("RGB")


def pencil(assets: Assets, rng: Random) -> Image.Image:
    """Soft outlines, and hatching that crosses where the subject is dark."""
    if rng.random() < 0.4:
        subject = ImageOps.autocontrast(photograph(assets, rng, LARGE), 2)
        lines = 5 * edges(subject.filter(ImageFilter.GaussianBlur(1)), 2)
        fading = (2.6 - 3.2 * as_array(Image.radial_gradient("L").resize(CANVAS))).clip(0, 1)
    else:
        shape = emoji(assets.subject(rng), 0.88 * LARGE, rng)
        subject = place(Image.new("RGB", CANVAS, "white"), shaded(shape, rng))
        outline = thin_lines(place(Image.new("RGB", CANVAS, "white"), shape))
        lines = np.sum([0.25 * as_array(warped(outline, rng, 1.6, 40)) for _ in range(3)], 0)
        fading = np.ones_like(lines)
    darkness = 1 - as_array(subject.convert("L").filter(ImageFilter.GaussianBlur(2)))
    angle = rng.uniform(30, 60)
    shading = darkness * (0.12 + 0.45 * _hatching(angle, rng))
    shading += (darkness - 0.45).clip(0) * _hatching(angle + 70, rng)
    graphite = (fading * (lines + shading) * (1 + 0.25 * noise(rng, 1))).clip(0, 0.85)
    return as_image(paper(rng) * (1 - graphite[..., None]))


def _hatching(angle: float, rng: Random) -> Pixels:
    """Noise that is stretched along one direction looks like short parallel strokes."""
    grains = np.random.default_rng(rng.getrandbits(32)).random((LARGE, 20)) ** 2
    strokes = as_image(grains).resize((2 * LARGE, 2 * LARGE)).rotate(angle, Image.Resampling.BILINEAR)
    return as_array(ImageOps.crop(strokes, LARGE // 2))


_photograph = partial(photograph, size=LARGE)
_scene = partial(scene, is_flat=False)


def oil_painting(assets: Assets, rng: Random) -> Image.Image:
    """Broad strokes first, then finer ones where the canvas is still unlike the subject."""
    subject = rng.choice((_photograph, _photograph, _scene, _scene, portrait))(assets, rng)
    subject = ImageEnhance.Color(subject).enhance(rng.uniform(0.8, 1.4))
    generator, wanted = np.random.default_rng(rng.getrandbits(32)), np.asarray(subject, np.float32)
    canvas, relief = subject.filter(ImageFilter.GaussianBlur(6)), Image.new("L", CANVAS, 128)
    brush, knife = ImageDraw.Draw(canvas), ImageDraw.Draw(relief)
    boldness, drift = rng.uniform(5, 15), 0.8 * noise(rng, 120)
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
            knife.line(line, rng.randrange(256), width)
    ridges = np.gradient(as_array(warped(relief, rng, 1, 5).filter(ImageFilter.GaussianBlur(0.8))), axis=0)
    paint = as_array(warped(canvas, rng, 1, 5).filter(ImageFilter.GaussianBlur(0.6)))
    varnish = np.array((1, 0.97, rng.uniform(0.8, 0.97)))
    return as_image(paint * varnish + (0.2 * ridges + 0.012 * noise(rng, 2))[..., None])


def watercolour(assets: Assets, rng: Random) -> Image.Image:
    """Thin washes that bleed, dry darker at their edges and leave the paper's margin empty."""
    subject = rng.choice((_photograph, _scene, _study))(assets, rng)
    subject = ImageEnhance.Color(subject).enhance(1.3).reduce(2).filter(ImageFilter.MedianFilter(3))
    subject = subject.resize(CANVAS)
    margin = as_array(Image.radial_gradient("L").resize(CANVAS)) + 0.05 * noise(rng, 50, 15, 5)
    subject.paste("white", mask=as_image(30 * (margin - rng.uniform(0.68, 0.85))))
    density = np.zeros((*CANVAS, 3))
    for bleeding in (1, 2, 5):
        wash = warped(subject.quantize(10, Image.Quantize.FASTOCTREE).convert("RGB"), rng, bleeding, 22, 6)
        pooling = 1 + 0.35 * noise(rng, 60, 25, 8) + 5 * edges(wash, 2) + 0.1 * noise(rng, 2)
        density += 0.33 * (1 - as_array(wash)) * pooling.clip(0.1)[..., None]
    return as_image(paper(rng) * np.exp(-1.25 * density))


def _study(assets: Assets, rng: Random) -> Image.Image:
    """One subject on blank paper, before a pale splash."""
    sheet = Image.new("RGB", CANVAS, "white")
    splash = rng.choice(("#bfe0f0", "#f6d5c0", "#d3e8bf"))
    sheet.paste(splash, mask=as_image(9 * noise(rng, 130, 30)))
    return place(sheet, shaded(emoji(assets.subject(rng), 0.8 * LARGE, rng), rng))
