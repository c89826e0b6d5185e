"""A sweep's plots: F, R and HM against the seen fraction and the shots, or as bars where neither varies."""

import io
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from typing import NamedTuple

from markupsafe import Markup
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ovdu.report.drawing import FORGET_COLOURS, INK, MUTED, RETAIN_COLOURS, drawing, inline_svg
from ovdu.report.means import Mean, Place
from ovdu.report.results import BASE_MODEL
from ovdu.report.table_layout import AXIS_TITLES, axis_values, describe
from ovdu.report.tables import TRADE_OFF

_TITLES = ("Forget accuracy (%) ↓", "Retain accuracy (%) ↑", "HM (%) ↑")
_COLOURS = [colour for pair in zip(RETAIN_COLOURS, FORGET_COLOURS, strict=False) for colour in pair]
_MARKERS = "osD^vP*"
_NAME_WIDTH = 32


class Plot(NamedTuple):
    name: str
    caption: str
    svg: Markup
    png: bytes


class _Style(NamedTuple):
    colour: str
    marker: str


def sweep_plots(found: Sequence[Mean]) -> Iterator[Plot]:
    found = [mean for mean in found if "hm" in mean.figures]
    variants = [variant for variant in axis_values(found, "variant") if variant != BASE_MODEL]
    styles = dict(zip(variants, map(_Style, cycle(_COLOURS), cycle(_MARKERS)), strict=False))
    styles[BASE_MODEL] = _Style(MUTED, ".")
    drawn: set[Place] = set()
    for axis in ("seen_fraction", "shots"):
        panels = [each for each in _panels(found, axis) if len(axis_values(each[1], axis)) > 1]
        for number, (caption, members) in enumerate(panels, 1):
            drawn |= {mean.place for mean in members}
            with drawing(10, 3.3) as figure:
                _draw_lines(figure, members, axis, styles)
                plot = _finish(figure, f"{axis.replace('_', '-')}-{number}", caption)
            yield plot
    rest = [mean for mean in found if mean.place not in drawn]
    for number, (caption, members) in enumerate(_panels(rest, "variant"), 1):
        with drawing(10, 1.3 + 0.3 * len(members)) as figure:
            _draw_bars(figure, members, styles)
            plot = _finish(figure, f"methods-{number}", caption)
        yield plot


def _panels(found: Sequence[Mean], axis: str) -> list[tuple[str, list[Mean]]]:
    """The means that differ only in `axis` and the variant, with what they share."""
    panels = defaultdict(list)
    for mean in found:
        shared = {key: value for key, value in mean.place._asdict().items() if key not in (axis, "variant")}
        panels[describe(shared)].append(mean)
    return list(panels.items())


def _three_plots(figure: Figure, *, share_names: bool = False) -> Iterator[tuple[Axes, str]]:
    for plot, metric, title in zip(
        figure.subplots(1, 3, sharey=share_names), TRADE_OFF, _TITLES, strict=True
    ):
        plot.set_title(title, loc="left", fontsize=9)
        plot.set_axisbelow(True)
        yield plot, metric.key


def _draw_lines(figure: Figure, members: Sequence[Mean], axis: str, styles: Mapping[str, _Style]) -> None:
    ticks = axis_values(members, axis)
    legend: dict[str, Artist] = {}
    for plot, key in _three_plots(figure):
        for variant in axis_values(members, "variant"):
            colour, marker = styles[variant]
            at = {
                ticks.index(getattr(each.place, axis)): each
                for each in members
                if each.place.variant == variant
            }
            places = sorted(at)
            heights, spreads = zip(*(at[place].figures[key] for place in places), strict=True)
            (legend[variant],) = plot.plot(places, heights, color=colour, marker=marker, ms=4, clip_on=False)
            plot.errorbar(places, heights, [spread or 0 for spread in spreads], fmt="none", ecolor=colour)
            if quoted := [place for place in places if key in at[place].printed]:
                printed = [at[place].printed[key] for place in quoted]
                plot.plot(quoted, printed, ":", color=colour, marker=marker, ms=5, mfc="white")
        plot.set_xticks(range(len(ticks)), ticks)
        plot.set(xlabel=AXIS_TITLES[axis], ylim=(0, 100))
        plot.grid(axis="y")
    if any(mean.printed for mean in members):
        legend["printed, not measured"] = Line2D([], [], ls=":", color=INK, marker="o", ms=5, mfc="white")
    figure.legend(list(legend.values()), list(map(_wrapped, legend)), loc="outside right center")


def _draw_bars(figure: Figure, members: Sequence[Mean], styles: Mapping[str, _Style]) -> None:
    legend: list[Line2D] = []
    for plot, key in _three_plots(figure, share_names=True):
        for place, mean in enumerate(members):
            height, spread = mean.figures[key]
            plot.barh(place, height, 0.65, xerr=spread, color=styles[mean.place.variant].colour, ecolor=INK)
            if key in mean.printed:
                legend = plot.plot(mean.printed[key], place, "o", color=INK, ms=5, mfc="white")
        plot.set_yticks(range(len(members)), [_wrapped(mean.place.variant) for mean in members])
        plot.set(xlim=(0, 100), ylim=(len(members) - 0.5, -0.5))
        plot.grid(axis="x")
    if legend:
        figure.legend(legend, ["printed, not measured"], loc="outside right center")


def _wrapped(name: str) -> str:
    return textwrap.fill(name, _NAME_WIDTH, max_lines=2)


def _finish(figure: Figure, name: str, caption: str) -> Plot:
    """The page gives the caption in HTML. The file must say by itself what it shows."""
    svg = inline_svg(figure, caption)
    figure.suptitle(caption, x=0.005, ha="left", fontsize=9, color=MUTED, wrap=True)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=180)
    return Plot(name, caption, svg, png.getvalue())
