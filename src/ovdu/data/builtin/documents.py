"""Built-in documents, screenshots, charts, blank pages, diagrams, maps and X-rays."""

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
    Assets,
    as_array,
    as_image,
    colour,
    edges,
    emoji,
    noise,
    place,
    random_hue,
    shaded,
    thin_lines,
    warped,
)
from ovdu.data.builtin.photos import photograph

_SYLLABLES = ("the", "re", "in", "ta", "con", "er", "al", "file", "ment", "s", "on", "pro", "ly", "20", "ti")
_Box = tuple[int, int, int, int]


def document(assets: Assets, rng: Random) -> Image.Image:
    page = Image.new("RGB", (2 * SIDE, rng.randint(2 * SIDE, 3 * SIDE)), colour(rng, 240))
    columns = rng.choice((1, 1, 2))
    width = (page.width - 60) // columns
    _write(page, (30, 20, page.width - 30, 70), 24, "black", assets, rng)
    for left in range(30, 30 + columns * width, width):
        box = left, 80, left + width - 15, page.height - 30
        _write(page, box, rng.randint(10, 18), "black", assets, rng)
    return page


def screenshot(assets: Assets, rng: Random) -> Image.Image:
    """A window with a bar, and panels of text, buttons or pictures."""
    is_dark = rng.random() < 0.4
    ink, shades = ("white", (0, 50)) if is_dark else ("black", (232, 255))
    screen = Image.new("RGB", (rng.randint(2 * SIDE, 3 * SIDE), 2 * SIDE), (rng.randint(*shades),) * 3)
    pen = ImageDraw.Draw(screen)
    pen.rectangle((0, 0, screen.width, 34), rng.choice((colour(rng), colour(rng, *shades))))
    _write(screen, (10, 6, screen.width // 2, 34), 15, ink, assets, rng)
    for _ in range(rng.randint(1, 6)):
        left, top = rng.randrange(0, screen.width - 150, 30), rng.randrange(44, screen.height - 100, 30)
        right, bottom = rng.randint(left + 120, screen.width), rng.randint(top + 60, screen.height)
        pen.rounded_rectangle((left, top, right, bottom), 4, colour(rng, *shades), "grey")
        if rng.random() < 0.15:
            screen.paste(ImageOps.fit(photograph(assets, rng), (right - left, bottom - top)), (left, top))
            continue
        for row in range(top + 10, bottom - 24, rng.choice((28, 56, 500))):
            pen.rounded_rectangle((left + 8, row, left + 26, row + 18), rng.choice((2, 9)), colour(rng))
        _write(screen, (left + 36, top + 8, right - 8, bottom), rng.randint(11, 22), ink, assets, rng)
    return screen


def chart(assets: Assets, rng: Random) -> Image.Image:
    figure, file = Figure((4.5, rng.uniform(3, 4.5)), dpi=80), io.BytesIO()
    plot, count = figure.subplots(), rng.randint(4, 24)
    draw = rng.choice((plot.plot, plot.plot, plot.bar, plot.scatter, plot.fill_between))
    for _ in range(rng.randint(1, 3)):
        draw(range(count), [rng.uniform(0, 90) for _ in range(count)], label=_word(rng))
    plot.set(title=_word(rng).title(), xlabel=_word(rng))
    plot.grid(rng.random() < 0.5)
    plot.legend(loc="upper right")
    figure.savefig(file, format="png")
    return Image.open(file).convert("RGB")


def plain(assets: Assets, rng: Random) -> Image.Image:
    first = colour(rng, *rng.choice(((250, 255), (0, 8), (0, 255), (0, 255))))
    gradient = Image.linear_gradient("L").rotate(90 * rng.randrange(4))
    return ImageOps.colorize(gradient, first, rng.choice((first, first, colour(rng))))


def _write(page: Image.Image, box: _Box, size: int, ink: str, assets: Assets, rng: Random) -> None:
    (left, top, right, bottom), font = box, assets.font(size, rng)
    for row in range(top, bottom - size, int(size * rng.uniform(1.3, 2))):
        letters = int((right - left) / (0.6 * size) * rng.choice((1, 1, rng.random())))
        line = " ".join(_word(rng) for _ in range(letters))[:letters].capitalize()
        ImageDraw.Draw(page).text((left, row), line, ink, font)


def _word(rng: Random) -> str:
    return "".join(rng.choices(_SYLLABLES, k=rng.randint(1, 4)))


_SIDES = ("Upper", "Lower", "Outer", "Inner", "Left", "Right", "Main", "Lateral", "Central")
_PARTS = ("wall", "valve", "layer", "joint", "canal", "chamber", "lobe", "root", "shaft", "plate", "duct")
_STEPS = ("Read input", "Review", "Valid?", "Send order", "Update", "Approve", "Server", "Test", "Store data")
_PLACES = ("Ashford", "Port Elm", "Milton", "Redhill", "Norwood", "Kingsbay", "Oakley", "Westfield", "Alder")


def labelled_diagram(assets: Assets, rng: Random) -> Image.Image:
    """A specimen or a machine, in colour or in outline, with lines from its parts to their names."""
    shape = emoji(rng.choice(3 * assets.specimens + assets.things), 0.62 * LARGE, rng)
    sheet = Image.new("RGB", CANVAS, "white")
    lines = thin_lines(place(sheet.copy(), shape))
    if rng.random() < 0.85:
        place(sheet, shaded(shape, rng, relief=rng.uniform(0, 1.2)))
        sheet = as_image(1 - (1 - as_array(sheet)) * (0.85 + 0.08 * noise(rng, 10, 3))[..., None])
    sheet.paste("#403030", mask=lines)
    pen, font = ImageDraw.Draw(sheet), assets.font(rng.randint(11, 13), rng)
    points = np.argwhere(np.asarray(lines)).tolist()
    points.sort(key=lambda point: point[1])
    halves = points[: len(points) // 2], points[len(points) // 2 :]
    for half, edge, anchor in zip(halves, (62, LARGE - 62), ("rm", "lm"), strict=True):
        parts = sorted(rng.sample(half, rng.randint(3, 6)))
        for (y, x), row in zip(parts, np.linspace(75, 315, len(parts)).tolist(), strict=True):
            pen.line((edge, row, x, y), "black")
            pen.circle((x, y), 2, "black")
            name = f" {rng.choice(_SIDES)} \n {rng.choice(_PARTS)} "
            pen.text((edge, row), name, "black", font, anchor, spacing=1)
    title = rng.choice(("Structure and parts", "Cross section", f"Figure {rng.randint(1, 9)}. Side view"))
    pen.text((LARGE // 2, rng.choice((24, 360))), title, "black", assets.font(17, rng), "mm")
    return sheet


def flowchart(assets: Assets, rng: Random) -> Image.Image:
    sheet = Image.new("RGB", CANVAS, "white")
    pen, font = ImageDraw.Draw(sheet), assets.font(12, rng)
    fills = [random_hue(rng, rng.choice((0, 0.2, 0.45)), 1) for _ in range(3)]
    above: list[int] = []
    rows = rng.randint(4, 5)
    step = LARGE // rows
    for y in range(step // 2, LARGE, step):
        across = rng.choice(([192], [110, 274], [66, 192, 318])) if above else [192]
        for x in across:
            if above:
                parent, bend = min(above, key=lambda each: abs(each - x)), y - step // 2
                pen.line((parent, y - step + 20, parent, bend, x, bend, x, y - 22), "black", 2)
                pen.polygon((x - 5, y - 29, x + 5, y - 29, x, y - 20), "black")
            words = rng.choice(_STEPS) if above else "Start"
            if words.endswith("?"):
                pen.polygon((x - 54, y, x, y - 22, x + 54, y, x, y + 22), fills[0], "black", 2)
            else:
                box = x - 50, y - 20, x + 50, y + 20
                pen.rounded_rectangle(box, rng.choice((0, 6, 20)), rng.choice(fills), "black", 2)
            pen.text((x, y), words, "black", font, "mm")
        above = across
    return sheet


def land_map(assets: Assets, rng: Random) -> Image.Image:
    """A coast with its relief or its provinces, and roads between named towns."""
    height = noise(rng, 170, 70, 25, 8)
    height -= np.quantile(height, 0.35)
    towns = np.array(rng.sample(np.argwhere(height > 0.1).tolist(), len(_PLACES)))
    if rng.random() < 0.5:
        sheet = ImageOps.colorize(as_image((4 * height).round() / 10), "#a9cf94", "#b58a5a", "#efe6a8")
    else:
        distances = np.square(np.indices(CANVAS) - towns[..., None, None]).sum(1)
        inks = np.array([random_hue(rng, 0.3, 0.97) for _ in towns], np.uint8)
        sheet = warped(Image.fromarray(inks[distances.argmin(0)]), rng, 8, 50, 12)
    sheet.paste("#a8d2ec", mask=as_image(1.0 * (height < 0)))
    sheet.paste("#556070", mask=as_image(40 * edges(sheet, 1)))
    roads, font = Image.new("L", CANVAS), assets.font(12, rng)
    for town in towns.tolist():
        for other in sorted(towns.tolist(), key=lambda each: math.dist(each, town))[1:3]:
            ImageDraw.Draw(roads).line((*town[::-1], *other[::-1]), 255, 2)
    sheet.paste("#d2553c", mask=warped(roads, rng, 3, 30))
    pen = ImageDraw.Draw(sheet)
    for line in range(48, LARGE, 96):
        pen.line((line, 0, line, LARGE), "#90a8b8")
        pen.line((0, line, LARGE, line), "#90a8b8")
    for (y, x), name in zip(towns.tolist(), _PLACES, strict=True):
        pen.circle((x, y), 3, "white", "black")
        pen.text((x, y - 6), name, "black", font, "mb")
    return sheet


def radiograph(assets: Assets, rng: Random) -> Image.Image:
    """A body that glows on black where it is thick, with its outlines as bones."""
    shape = emoji(rng.choice(assets.specimens), 0.88 * LARGE, rng)
    body = np.asarray(place(Image.new("RGBA", CANVAS), shape).getchannel("A")) > 128
    thickness = np.sqrt(ndimage.distance_transform_edt(ndimage.binary_fill_holes(body)))
    bones = thin_lines(place(Image.new("RGB", CANVAS, "white"), shape)).filter(ImageFilter.GaussianBlur(3))
    tissue = 0.6 * thickness / thickness.max() * (1 + 0.25 * noise(rng, 40, 15, 5))
    film = warped(as_image(0.03 + tissue + 0.9 * as_array(bones) + 0.015 * noise(rng, 1)), rng, 4, 60)
    ImageDraw.Draw(film).text((14, 12), rng.choice("LR"), 230, assets.font(22, rng))
    return ImageOps.colorize(film, "black", "white", rng.choice(("grey", "grey", "#5f82a0")))
