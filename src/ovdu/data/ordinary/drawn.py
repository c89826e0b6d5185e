"""Pictures that no camera takes: documents, screenshots, charts and plain fields."""

import io
from random import Random

from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageOps

from ovdu.data.ordinary.photographed import photograph
from ovdu.data.ordinary.sources import SIDE, Sources, colour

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
