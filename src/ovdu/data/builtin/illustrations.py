"""Built-in clip art, comics, pixel art, posters, logos and patterns."""

import math
from itertools import pairwise, product
from random import Random

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageOps

from ovdu.data.builtin.canvas import (
    CANVAS,
    LARGE,
    Assets,
    as_array,
    as_image,
    edges,
    emoji,
    emoji_on_white,
    place,
    random_hue,
    scene,
    shaded,
    thin_lines,
    warped,
)
from ovdu.data.builtin.photos import photograph

_SPEECH = (
    "LOOK\nOUT!",
    "WHO'S\nTHERE?",
    "NOT\nAGAIN...",
    "WAIT\nFOR ME!",
    "IT CAN'T\nBE!",
    "WE'RE\nTOO LATE!",
)
_TITLES = ("SUMMER", "NORTH", "GRAND", "WILD", "URBAN", "GOLDEN", "ROYAL", "NOVA", "MAGIC")
_EVENTS = ("FESTIVAL", "TOUR", "CLUB", "MARKET", "STUDIO", "SHOW")


def clip_art(assets: Assets, rng: Random) -> Image.Image:
    """With thick outlines or thin ones, on white or in a scene."""
    variant = rng.randrange(5)
    if variant == 0:
        return scene(assets, rng, is_flat=True)
    if variant == 1:
        return emoji_on_white(assets.subject(rng), rng)
    shape = emoji(rng.choice(assets.figures), 0.88 * LARGE, rng)
    ground = rng.choice(("white", "white", random_hue(rng, 0.25, 1)))
    picture = place(Image.new("RGB", CANVAS, ground), shaded(shape, rng, relief=0.3))
    picture.paste("black", mask=thin_lines(place(Image.new("RGB", CANVAS, "white"), shape)))
    return warped(picture, rng, 6, 130).filter(ImageFilter.SMOOTH)


def comic(assets: Assets, rng: Random) -> Image.Image:
    """Inked panels with halftone dots and speech balloons, in colour or in black and white."""
    page = Image.new("RGB", CANVAS, rng.choice(("white", "#f4ecd6")))
    pen, font = ImageDraw.Draw(page), assets.font(13, rng)
    for top, bottom in pairwise(rng.choice(((4, 380), (4, 190, 380), (4, 210, 380)))):
        for left, right in pairwise(rng.choice(((4, 380), (4, 160, 380), (4, 220, 380)))):
            size = right - left - 8, bottom - top - 8
            page.paste(ImageOps.fit(_panel(assets, rng), size), (left + 4, top + 4))
            pen.rectangle((left + 4, top + 4, right - 4, bottom - 4), None, "black", 3)
            x, y = rng.randint(left + 58, right - 58), top + 38
            pen.polygon(((x - 10, y + 20), (x + 10, y + 20), (x + 14, y + 50)), "white", "black", 2)
            pen.ellipse((x - 50, y - 28, x + 50, y + 28), "white", "black", 2)
            pen.text((x, y), rng.choice(_SPEECH), "black", font, "mm", spacing=1, align="center")
    return page.convert("L").convert("RGB") if rng.random() < 0.15 else page


def _panel(assets: Assets, rng: Random) -> Image.Image:
    if rng.random() < 0.3:
        photo = ImageOps.autocontrast(photograph(assets, rng, LARGE)).filter(ImageFilter.GaussianBlur(1.5))
        tones = ImageOps.posterize(photo.convert("L"), 2)
        panel = ImageOps.colorize(tones, "black", "#ffeebb", random_hue(rng), whitepoint=192, midpoint=80)
        panel.paste("black", mask=as_image(60 * (edges(photo, 3) - 0.015)))
    elif rng.random() < 0.5:
        panel = scene(assets, rng, is_flat=True)
    else:
        panel = place(_rays(rng), emoji(rng.choice(assets.figures), 0.7 * LARGE, rng), down=0.6)
    rows, columns = np.indices(CANVAS)
    dots = np.sin((rows + columns) / 2) * np.sin((rows - columns) / 2)
    return as_image(as_array(panel) * (1 - 0.25 * (dots > as_array(panel.convert("L")) - 0.2))[..., None])


def _rays(rng: Random) -> Image.Image:
    picture, ray = Image.new("RGB", CANVAS, random_hue(rng, 0.4, 1)), random_hue(rng)
    for start in range(0, 360, 20):
        ImageDraw.Draw(picture).pieslice((-LARGE, -LARGE, 2 * LARGE, 2 * LARGE), start, start + 9, ray)
    return picture


def pixel_art(assets: Assets, rng: Random) -> Image.Image:
    is_sprite = rng.random() < 0.5
    subject = emoji_on_white(assets.subject(rng), rng) if is_sprite else scene(assets, rng, is_flat=True)
    small = subject.resize((32, 32) if is_sprite else (64, 64), Image.Resampling.NEAREST)
    return small.quantize(16).convert("RGB").resize(CANVAS, Image.Resampling.NEAREST)


def poster(assets: Assets, rng: Random) -> Image.Image:
    ink = random_hue(rng, 0.8, 0.3)
    duotone = ImageOps.colorize(photograph(assets, rng, LARGE).convert("L"), ink, random_hue(rng, 0.6, 1))
    emblem = place(_rays(rng), shaded(emoji(assets.subject(rng), 0.55 * LARGE, rng), rng))
    sheet = rng.choice((duotone, emblem))
    pen, middle = ImageDraw.Draw(sheet), LARGE // 2
    pen.rectangle((0, 310, *CANVAS), ink)
    font = assets.font(60, rng)
    pen.text((middle, 50), rng.choice(_TITLES), "white", font, "mm", stroke_width=3, stroke_fill=ink)
    pen.text((middle, 335), rng.choice(_EVENTS), "#ffe27a", assets.font(36, rng), "mm")
    details = f"June {rng.randint(1, 30)} · Town Hall · Tickets at the door"
    pen.text((middle, 367), details, "white", assets.font(13, rng), "mm")
    return sheet


def logo(assets: Assets, rng: Random) -> Image.Image:
    """A silhouette on a badge, over a name."""
    ink, ground = rng.sample((random_hue(rng, 0.85, 0.6), (255, 255, 255)), 2)
    sheet = Image.new("RGB", CANVAS, ground)
    pen = ImageDraw.Draw(sheet)
    pen.regular_polygon((LARGE // 2, 150, 105), rng.choice((4, 6, 60)), fill=ink)
    shape = emoji(assets.subject(rng), 125, rng)
    silhouette = Image.new("RGBA", shape.size, ground)
    silhouette.putalpha(shape.getchannel("A"))
    place(sheet, silhouette, down=150 / LARGE)
    pen.text((LARGE // 2, 295), rng.choice(_TITLES), ink, assets.font(48, rng), "mm")
    pen.text((LARGE // 2, 335), " ".join(rng.choice(_EVENTS)), ink, assets.font(16, rng), "mm")
    return sheet


def pattern(assets: Assets, rng: Random) -> Image.Image:
    """Wallpaper with a motif, geometric tiles or a plaid."""
    step, variant = rng.choice((48, 64, 96)), rng.randrange(3)
    sheet = Image.new("RGB", CANVAS, random_hue(rng, 0.2, 1))
    pen, inks = ImageDraw.Draw(sheet), [random_hue(rng, 0.6) for _ in range(3)]
    sides = rng.choice((4, 6, 40))
    motifs = [emoji(assets.subject(rng), 0.8 * step, rng) for _ in range(2)]
    for row, column in product(range(LARGE // step + 1), repeat=2):
        x, y = step * (column + row % 2 / 2), step * row
        if variant == 0:
            place(sheet, motifs[row % 2], x / LARGE, y / LARGE)
        for ring, ink in enumerate(inks):
            if variant == 1:
                pen.regular_polygon((x, y, step / math.sqrt(2) / (ring + 1)), sides, 45, ink, "white")
            elif variant == 2:
                pen.line((0, y + ring * step / 3, LARGE, y + ring * step / 3), ink, step // (3 + 4 * ring))
    return ImageChops.multiply(sheet, sheet.rotate(90)) if variant == 2 else sheet
