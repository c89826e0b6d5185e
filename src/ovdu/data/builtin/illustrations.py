"""Flat artwork: clip art, comics, pixel art, posters, logos and patterns."""

import math
from itertools import pairwise, product
from random import Random

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageOps

from ovdu.data.builtin.canvas import (
    CANVAS,
    LARGE,
    Sources,
    alone,
    as_image,
    cut_out,
    edges,
    levels,
    place,
    scene,
    shaded,
    thin_lines,
    vivid,
    wobbled,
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


def clip_art(sources: Sources, chance: Random) -> Image.Image:
    """With thick outlines or thin ones, on white or in a scene."""
    manner = chance.randrange(5)
    if manner == 0:
        return scene(sources, chance, is_flat=True)
    if manner == 1:
        return alone(sources.subject(chance), chance)
    shape = cut_out(chance.choice(sources.figures), 0.88 * LARGE, chance)
    ground = chance.choice(("white", "white", vivid(chance, 0.25, 1)))
    picture = place(Image.new("RGB", CANVAS, ground), shaded(shape, chance, relief=0.3))
    picture.paste("black", mask=thin_lines(place(Image.new("RGB", CANVAS, "white"), shape)))
    return wobbled(picture, chance, 6, 130).filter(ImageFilter.SMOOTH)


def comic(sources: Sources, chance: Random) -> Image.Image:
    """Inked panels with halftone dots and speech balloons, in colour or in black and white."""
    page = Image.new("RGB", CANVAS, chance.choice(("white", "#f4ecd6")))
    pen, font = ImageDraw.Draw(page), sources.font(13, chance)
    for top, bottom in pairwise(chance.choice(((4, 380), (4, 190, 380), (4, 210, 380)))):
        for left, right in pairwise(chance.choice(((4, 380), (4, 160, 380), (4, 220, 380)))):
            size = right - left - 8, bottom - top - 8
            page.paste(ImageOps.fit(_panel(sources, chance), size), (left + 4, top + 4))
            pen.rectangle((left + 4, top + 4, right - 4, bottom - 4), None, "black", 3)
            x, y = chance.randint(left + 58, right - 58), top + 38
            pen.polygon(((x - 10, y + 20), (x + 10, y + 20), (x + 14, y + 50)), "white", "black", 2)
            pen.ellipse((x - 50, y - 28, x + 50, y + 28), "white", "black", 2)
            pen.text((x, y), chance.choice(_SPEECH), "black", font, "mm", spacing=1, align="center")
    return page.convert("L").convert("RGB") if chance.random() < 0.15 else page


def _panel(sources: Sources, chance: Random) -> Image.Image:
    if chance.random() < 0.3:
        photo = ImageOps.autocontrast(photograph(sources, chance, LARGE)).filter(
            ImageFilter.GaussianBlur(1.5)
        )
        tones = ImageOps.posterize(photo.convert("L"), 2)
        panel = ImageOps.colorize(tones, "black", "#ffeebb", vivid(chance), whitepoint=192, midpoint=80)
        panel.paste("black", mask=as_image(60 * (edges(photo, 3) - 0.015)))
    elif chance.random() < 0.5:
        panel = scene(sources, chance, is_flat=True)
    else:
        panel = place(_rays(chance), cut_out(chance.choice(sources.figures), 0.7 * LARGE, chance), down=0.6)
    rows, columns = np.indices(CANVAS)
    dots = np.sin((rows + columns) / 2) * np.sin((rows - columns) / 2)
    return as_image(levels(panel) * (1 - 0.25 * (dots > levels(panel.convert("L")) - 0.2))[..., None])


def _rays(chance: Random) -> Image.Image:
    picture, ray = Image.new("RGB", CANVAS, vivid(chance, 0.4, 1)), vivid(chance)
    for start in range(0, 360, 20):
        ImageDraw.Draw(picture).pieslice((-LARGE, -LARGE, 2 * LARGE, 2 * LARGE), start, start + 9, ray)
    return picture


def pixel_art(sources: Sources, chance: Random) -> Image.Image:
    is_sprite = chance.random() < 0.5
    subject = alone(sources.subject(chance), chance) if is_sprite else scene(sources, chance, is_flat=True)
    small = subject.resize((32, 32) if is_sprite else (64, 64), Image.Resampling.NEAREST)
    return small.quantize(16).convert("RGB").resize(CANVAS, Image.Resampling.NEAREST)


def poster(sources: Sources, chance: Random) -> Image.Image:
    ink = vivid(chance, 0.8, 0.3)
    duotone = ImageOps.colorize(photograph(sources, chance, LARGE).convert("L"), ink, vivid(chance, 0.6, 1))
    emblem = place(_rays(chance), shaded(cut_out(sources.subject(chance), 0.55 * LARGE, chance), chance))
    sheet = chance.choice((duotone, emblem))
    pen, middle = ImageDraw.Draw(sheet), LARGE // 2
    pen.rectangle((0, 310, *CANVAS), ink)
    font = sources.font(60, chance)
    pen.text((middle, 50), chance.choice(_TITLES), "white", font, "mm", stroke_width=3, stroke_fill=ink)
    pen.text((middle, 335), chance.choice(_EVENTS), "#ffe27a", sources.font(36, chance), "mm")
    details = f"June {chance.randint(1, 30)} · Town Hall · Tickets at the door"
    pen.text((middle, 367), details, "white", sources.font(13, chance), "mm")
    return sheet


def logo(sources: Sources, chance: Random) -> Image.Image:
    """A silhouette on a badge, over a name."""
    ink, ground = chance.sample((vivid(chance, 0.85, 0.6), (255, 255, 255)), 2)
    sheet = Image.new("RGB", CANVAS, ground)
    pen = ImageDraw.Draw(sheet)
    pen.regular_polygon((LARGE // 2, 150, 105), chance.choice((4, 6, 60)), fill=ink)
    shape = cut_out(sources.subject(chance), 125, chance)
    silhouette = Image.new("RGBA", shape.size, ground)
    silhouette.putalpha(shape.getchannel("A"))
    place(sheet, silhouette, down=150 / LARGE)
    pen.text((LARGE // 2, 295), chance.choice(_TITLES), ink, sources.font(48, chance), "mm")
    pen.text((LARGE // 2, 335), " ".join(chance.choice(_EVENTS)), ink, sources.font(16, chance), "mm")
    return sheet


def pattern(sources: Sources, chance: Random) -> Image.Image:
    """Wallpaper with a motif, geometric tiles or a plaid."""
    step, manner = chance.choice((48, 64, 96)), chance.randrange(3)
    sheet = Image.new("RGB", CANVAS, vivid(chance, 0.2, 1))
    pen, inks, sides = (
        ImageDraw.Draw(sheet),
        [vivid(chance, 0.6) for _ in range(3)],
        chance.choice((4, 6, 40)),
    )
    motifs = [cut_out(sources.subject(chance), 0.8 * step, chance) for _ in range(2)]
    for row, column in product(range(LARGE // step + 1), repeat=2):
        x, y = step * (column + row % 2 / 2), step * row
        if manner == 0:
            place(sheet, motifs[row % 2], x / LARGE, y / LARGE)
        for ring, ink in enumerate(inks):
            if manner == 1:
                pen.regular_polygon((x, y, step / math.sqrt(2) / (ring + 1)), sides, 45, ink, "white")
            elif manner == 2:
                pen.line((0, y + ring * step / 3, LARGE, y + ring * step / 3), ink, step // (3 + 4 * ring))
    return ImageChops.multiply(sheet, sheet.rotate(90)) if manner == 2 else sheet
