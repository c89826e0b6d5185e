"""Pictures that no camera takes: documents, screenshots, charts and plain fields."""

import io
import math
from random import Random

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from scipy import ndimage

from ovdu.data.builtin.canvas import (
    CANVAS,
    LARGE,
    SIDE,
    Sources,
    as_image,
    colour,
    cut_out,
    edges,
    levels,
    noise,
    place,
    shaded,
    thin_lines,
    vivid,
    wobbled,
)
from ovdu.data.builtin.photos import photograph

_SYLLABLES = ("the", "re", "in", "ta", "con", "er", "al", "file", "ment", "s", "on", "pro", "ly", "20", "ti")
_Box = tuple[int, int, int, int]


def document(sources: Sources, chance: Random) -> Image.Image:
    page = Image.new("RGB", (2 * SIDE, chance.randint(2 * SIDE, 3 * SIDE)), colour(chance, 240))
    columns = chance.choice((1, 1, 2))
    width = (page.width - 60) // columns
    _write(page, (30, 20, page.width - 30, 70), 24, "black", sources, chance)
    for left in range(30, 30 + columns * width, width):
        box = left, 80, left + width - 15, page.height - 30
        _write(page, box, chance.randint(10, 18), "black", sources, chance)
    return page


def screenshot(sources: Sources, chance: Random) -> Image.Image:
    """A window with a bar, and panels of text, buttons or pictures."""
    is_dark = chance.random() < 0.4
    ink, shades = ("white", (0, 50)) if is_dark else ("black", (232, 255))
    screen = Image.new("RGB", (chance.randint(2 * SIDE, 3 * SIDE), 2 * SIDE), (chance.randint(*shades),) * 3)
    pen = ImageDraw.Draw(screen)
    pen.rectangle((0, 0, screen.width, 34), chance.choice((colour(chance), colour(chance, *shades))))
    _write(screen, (10, 6, screen.width // 2, 34), 15, ink, sources, chance)
    for _ in range(chance.randint(1, 6)):
        left, top = chance.randrange(0, screen.width - 150, 30), chance.randrange(44, screen.height - 100, 30)
        right, bottom = chance.randint(left + 120, screen.width), chance.randint(top + 60, screen.height)
        pen.rounded_rectangle((left, top, right, bottom), 4, colour(chance, *shades), "grey")
        if chance.random() < 0.15:
            screen.paste(ImageOps.fit(photograph(sources, chance), (right - left, bottom - top)), (left, top))
            continue
        for row in range(top + 10, bottom - 24, chance.choice((28, 56, 500))):
            pen.rounded_rectangle((left + 8, row, left + 26, row + 18), chance.choice((2, 9)), colour(chance))
        _write(screen, (left + 36, top + 8, right - 8, bottom), chance.randint(11, 22), ink, sources, chance)
    return screen


def chart(sources: Sources, chance: Random) -> Image.Image:
    figure, file = Figure((4.5, chance.uniform(3, 4.5)), dpi=80), io.BytesIO()
    plot, count = figure.subplots(), chance.randint(4, 24)
    draw = chance.choice((plot.plot, plot.plot, plot.bar, plot.scatter, plot.fill_between))
    for _ in range(chance.randint(1, 3)):
        draw(range(count), [chance.uniform(0, 90) for _ in range(count)], label=_word(chance))
    plot.set(title=_word(chance).title(), xlabel=_word(chance))
    plot.grid(chance.random() < 0.5)
    plot.legend(loc="upper right")
    figure.savefig(file, format="png")
    return Image.open(file).convert("RGB")


def plain(sources: Sources, chance: Random) -> Image.Image:
    first = colour(chance, *chance.choice(((250, 255), (0, 8), (0, 255), (0, 255))))
    gradient = Image.linear_gradient("L").rotate(90 * chance.randrange(4))
    return ImageOps.colorize(gradient, first, chance.choice((first, first, colour(chance))))


def _write(page: Image.Image, box: _Box, size: int, ink: str, sources: Sources, chance: Random) -> None:
    (left, top, right, bottom), font = box, sources.font(size, chance)
    for row in range(top, bottom - size, int(size * chance.uniform(1.3, 2))):
        letters = int((right - left) / (0.6 * size) * chance.choice((1, 1, chance.random())))
        line = " ".join(_word(chance) for _ in range(letters))[:letters].capitalize()
        ImageDraw.Draw(page).text((left, row), line, ink, font)


def _word(chance: Random) -> str:
    return "".join(chance.choices(_SYLLABLES, k=chance.randint(1, 4)))


_SIDES = ("Upper", "Lower", "Outer", "Inner", "Left", "Right", "Main", "Lateral", "Central")
_PARTS = ("wall", "valve", "layer", "joint", "canal", "chamber", "lobe", "root", "shaft", "plate", "duct")
_STEPS = ("Read input", "Review", "Valid?", "Send order", "Update", "Approve", "Server", "Test", "Store data")
_PLACES = ("Ashford", "Port Elm", "Milton", "Redhill", "Norwood", "Kingsbay", "Oakley", "Westfield", "Alder")


def labelled_diagram(sources: Sources, chance: Random) -> Image.Image:
    """A specimen or a machine, in colour or in outline, with lines from its parts to their names."""
    shape = cut_out(chance.choice(3 * sources.specimens + sources.things), 0.62 * LARGE, chance)
    sheet = Image.new("RGB", CANVAS, "white")
    lines = thin_lines(place(sheet.copy(), shape))
    if chance.random() < 0.85:
        place(sheet, shaded(shape, chance, relief=chance.uniform(0, 1.2)))
        sheet = as_image(1 - (1 - levels(sheet)) * (0.85 + 0.08 * noise(chance, 10, 3))[..., None])
    sheet.paste("#403030", mask=lines)
    pen, font = ImageDraw.Draw(sheet), sources.font(chance.randint(11, 13), chance)
    points = np.argwhere(np.asarray(lines)).tolist()
    points.sort(key=lambda point: point[1])
    halves = points[: len(points) // 2], points[len(points) // 2 :]
    for half, edge, anchor in zip(halves, (62, LARGE - 62), ("rm", "lm"), strict=True):
        parts = sorted(chance.sample(half, chance.randint(3, 6)))
        for (y, x), row in zip(parts, np.linspace(75, 315, len(parts)).tolist(), strict=True):
            pen.line((edge, row, x, y), "black")
            pen.circle((x, y), 2, "black")
            name = f" {chance.choice(_SIDES)} \n {chance.choice(_PARTS)} "
            pen.text((edge, row), name, "black", font, anchor, spacing=1)
    title = chance.choice(
        ("Structure and parts", "Cross section", f"Figure {chance.randint(1, 9)}. Side view")
    )
    pen.text((LARGE // 2, chance.choice((24, 360))), title, "black", sources.font(17, chance), "mm")
    return sheet


def flowchart(sources: Sources, chance: Random) -> Image.Image:
    sheet = Image.new("RGB", CANVAS, "white")
    pen, font = ImageDraw.Draw(sheet), sources.font(12, chance)
    fills = [vivid(chance, chance.choice((0, 0.2, 0.45)), 1) for _ in range(3)]
    above: list[int] = []
    rows = chance.randint(4, 5)
    step = LARGE // rows
    for y in range(step // 2, LARGE, step):
        across = chance.choice(([192], [110, 274], [66, 192, 318])) if above else [192]
        for x in across:
            if above:
                parent, bend = min(above, key=lambda each: abs(each - x)), y - step // 2
                pen.line((parent, y - step + 20, parent, bend, x, bend, x, y - 22), "black", 2)
                pen.polygon((x - 5, y - 29, x + 5, y - 29, x, y - 20), "black")
            words = chance.choice(_STEPS) if above else "Start"
            if words.endswith("?"):
                pen.polygon((x - 54, y, x, y - 22, x + 54, y, x, y + 22), fills[0], "black", 2)
            else:
                box = x - 50, y - 20, x + 50, y + 20
                pen.rounded_rectangle(box, chance.choice((0, 6, 20)), chance.choice(fills), "black", 2)
            pen.text((x, y), words, "black", font, "mm")
        above = across
    return sheet


def land_map(sources: Sources, chance: Random) -> Image.Image:
    """A coast with its relief or its provinces, and roads between named towns."""
    height = noise(chance, 170, 70, 25, 8)
    height -= np.quantile(height, 0.35)
    towns = np.array(chance.sample(np.argwhere(height > 0.1).tolist(), len(_PLACES)))
    if chance.random() < 0.5:
        sheet = ImageOps.colorize(as_image((4 * height).round() / 10), "#a9cf94", "#b58a5a", "#efe6a8")
    else:
        distances = np.square(np.indices(CANVAS) - towns[..., None, None]).sum(1)
        inks = np.array([vivid(chance, 0.3, 0.97) for _ in towns], np.uint8)
        sheet = wobbled(Image.fromarray(inks[distances.argmin(0)]), chance, 8, 50, 12)
    sheet.paste("#a8d2ec", mask=as_image(1.0 * (height < 0)))
    sheet.paste("#556070", mask=as_image(40 * edges(sheet, 1)))
    roads, font = Image.new("L", CANVAS), sources.font(12, chance)
    for town in towns.tolist():
        for other in sorted(towns.tolist(), key=lambda each: math.dist(each, town))[1:3]:
            ImageDraw.Draw(roads).line((*town[::-1], *other[::-1]), 255, 2)
    sheet.paste("#d2553c", mask=wobbled(roads, chance, 3, 30))
    pen = ImageDraw.Draw(sheet)
    for line in range(48, LARGE, 96):
        pen.line((line, 0, line, LARGE), "#90a8b8")
        pen.line((0, line, LARGE, line), "#90a8b8")
    for (y, x), name in zip(towns.tolist(), _PLACES, strict=True):
        pen.circle((x, y), 3, "white", "black")
        pen.text((x, y - 6), name, "black", font, "mb")
    return sheet


def radiograph(sources: Sources, chance: Random) -> Image.Image:
    """A body that glows on black where it is thick, with its outlines as bones."""
    shape = cut_out(chance.choice(sources.specimens), 0.88 * LARGE, chance)
    body = np.asarray(place(Image.new("RGBA", CANVAS), shape).getchannel("A")) > 128
    thickness = np.sqrt(ndimage.distance_transform_edt(ndimage.binary_fill_holes(body)))
    bones = thin_lines(place(Image.new("RGB", CANVAS, "white"), shape)).filter(ImageFilter.GaussianBlur(3))
    tissue = 0.6 * thickness / thickness.max() * (1 + 0.25 * noise(chance, 40, 15, 5))
    film = wobbled(as_image(0.03 + tissue + 0.9 * levels(bones) + 0.015 * noise(chance, 1)), chance, 4, 60)
    ImageDraw.Draw(film).text((14, 12), chance.choice("LR"), 230, sources.font(22, chance))
    return ImageOps.colorize(film, "black", "white", chance.choice(("grey", "grey", "#5f82a0")))
