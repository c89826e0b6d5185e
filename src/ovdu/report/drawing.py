"""Matplotlib figures in the pages' style, drawn without pyplot and independent of the user's settings."""

import io
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

INK, MUTED, RULE = "#1c2330", "#5b6577", "#dfe3ea"
FORGET_COLOURS = ("#d9482b", "#e69f00", "#b5367f", "#8c4a1f")
RETAIN_COLOURS = ("#2563a8", "#2a9d8f", "#7b6fd0", "#6db5e3", "#54677d", "#7fae4e")

_STYLE = {
    "axes.edgecolor": RULE,
    "axes.labelcolor": MUTED,
    "axes.prop_cycle": cycler(color=RETAIN_COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "grid.color": RULE,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "ovdu",  # or the ids in the SVG would be random
    "text.color": INK,
    "text.parse_math": False,  # a class may be called "$5 or $10"
    "xtick.color": RULE,
    "xtick.labelcolor": MUTED,
    "ytick.color": RULE,
    "ytick.labelcolor": MUTED,
}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))
_settings_lock = threading.RLock()
"""matplotlib's settings and Python's warning filters belong to the whole process."""


@contextmanager
def drawing(width: float, height: float) -> Iterator[Figure]:
    """A figure of this size in inches. Draw and save it inside the block, which holds the style."""
    with _settings_lock, matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # the browser's fonts draw the text
        yield Figure(figsize=(width, height), layout="constrained")


def saved(figure: Figure, file_format: str, **options: Any) -> bytes:
    """The content of an image file. It has no date, so that the same figure gives the same bytes."""
    file = io.BytesIO()
    figure.savefig(file, format=file_format, metadata=_NO_METADATA, **options)
    return file.getvalue()


def inline_svg(figure: Figure, description: str) -> Markup:
    """An `<svg>` element that fills its container's width. Screen readers say `description`."""
    svg = saved(figure, "svg", transparent=True).decode()
    size, body = re.findall(r'<svg [^>]*viewBox="([^"]+)"[^>]*>(.*)', svg, re.DOTALL)[0]
    body = re.sub(r'<g id="[^"]*"', "<g", body)  # the ids would clash between the figures of one page
    return Markup('<svg class="plot" viewBox="{}" role="img" aria-label="{}">{}').format(
        size, description, Markup(body)
    )
