"""The plots of a sweep, and those of `ovdu entanglement`."""

import math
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
from matplotlib.ticker import MaxNLocator

from ovdu.evaluation.audit.entanglement import Entanglement
from ovdu.report.drawing import FORGET_COLOURS, INK, MUTED, RETAIN_COLOURS, drawing, inline_svg, saved
from ovdu.report.means import BASE_MODEL, Mean, Place
from ovdu.report.tables import AXIS_TITLES, TRADE_OFF, axis_values, describe

_TITLES = ("Forget accuracy (%) ↓", "Retain accuracy (%) ↑", "HM (%) ↑")
_COLOURS = [colour for pair in zip(RETAIN_COLOURS, FORGET_COLOURS, strict=False) for colour in pair]
_MARKERS = "osD^vP*"
_Style = tuple[str, str]
"""A variant's colour and marker."""
_PANELS_ACROSS = 7
_PRINTED = "printed, not measured"


class Plot(NamedTuple):
    name: str
    caption: str
    svg: Markup
    png: bytes


def sweep_plots(found: Sequence[Mean]) -> Iterator[Plot]:
    """F, R and HM as lines over the seen fraction and over the shots, or as bars where neither varies."""
    found = [mean for mean in found if "hm" in mean.figures]
    variants = [variant for variant in axis_values(found, "variant") if variant != BASE_MODEL]
    styles = dict(zip(variants, zip(cycle(_COLOURS), cycle(_MARKERS)), strict=False))
    styles[BASE_MODEL] = MUTED, "."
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
    """Group the means that differ only in `axis` and the variant, under a caption of what they share."""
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
        legend[_PRINTED] = Line2D([], [], ls=":", color=INK, marker="o", ms=5, mfc="white")
    figure.legend(list(legend.values()), list(map(_wrapped, legend)), loc="outside right center")


def _draw_bars(figure: Figure, members: Sequence[Mean], styles: Mapping[str, _Style]) -> None:
    legend: list[Line2D] = []
    for plot, key in _three_plots(figure, share_names=True):
        for place, mean in enumerate(members):
            height, spread = mean.figures[key]
            plot.barh(place, height, 0.65, xerr=spread, color=styles[mean.place.variant][0], ecolor=INK)
            if key in mean.printed:
                legend = plot.plot(mean.printed[key], place, "o", color=INK, ms=5, mfc="white")
        plot.set_yticks(range(len(members)), [_wrapped(mean.place.variant) for mean in members])
        plot.set(xlim=(0, 100), ylim=(len(members) - 0.5, -0.5))
        plot.grid(axis="x")
    if legend:
        figure.legend(legend, [_PRINTED], loc="outside right center")


def _wrapped(name: str) -> str:
    return textwrap.fill(name, 32, max_lines=2)


def _finish(figure: Figure, name: str, caption: str) -> Plot:
    """Only the PNG gets the caption as a title, because the page shows it in HTML."""
    svg = inline_svg(figure, caption)
    figure.suptitle(caption, x=0.005, ha="left", fontsize=9, color=MUTED, wrap=True)
    return Plot(name, caption, svg, saved(figure, "png", dpi=180))


def plot_angles(result: Entanglement) -> bytes:
    """The paper's Figure 2, as SVG: how far the forget and retain subspaces overlap in each layer."""
    layers = result.layers
    places = range(len(layers))
    with drawing(max(7, 3.5 + 0.35 * len(layers)), 3.6) as figure:
        axes = figure.subplots()
        heights = [layer.mean_cosine for layer in layers]
        bars = axes.bar(places, heights, color=FORGET_COLOURS[0], alpha=0.45)
        shuffled = [layer.shuffled_mean_cosine for layer in layers]
        marks = axes.hlines(shuffled, [at - 0.4 for at in places], [at + 0.4 for at in places], INK)
        entries = [(bars, "all retain domains"), (marks, "domains shuffled")]
        names = [name for name, cosine in layers[0].by_retain_domain.items() if cosine is not None]
        if 1 < len(names) <= len(RETAIN_COLOURS):
            for name, colour, marker in zip(names, RETAIN_COLOURS, _MARKERS, strict=False):
                cosines = [layer.by_retain_domain[name] or 0 for layer in layers]
                entries.append((axes.scatter(places, cosines, 14, colour, marker=marker), _short(name, 24)))
        axes.set_xticks(places, [layer.layer.removeprefix("block ") for layer in layers])
        axes.set(xlabel="Block", ylabel="Mean cosine of the principal angles", ylim=(0, 1.02))
        axes.set_title(f"Top {result.settings.rank} singular vectors: {_sides(result)}", loc="left")
        axes.legend(*zip(*entries, strict=True), loc="upper left", bbox_to_anchor=(1, 1))
        return saved(figure, "svg")


def plot_vectors(result: Entanglement) -> bytes:
    """The paper's Figure 5, as SVG: the cosines between the two sides' singular vectors in each layer."""
    columns = min(_PANELS_ACROSS, len(result.layers))
    rows = math.ceil(len(result.layers) / columns)
    edges = [place + 0.5 for place in range(result.settings.rank + 1)]
    with drawing(max(7, 1.3 * columns + 1.2), 1.45 * rows + 0.9) as figure:
        panels = list(figure.subplots(rows, columns, squeeze=False).flat)
        for axes, layer in zip(panels, result.layers, strict=False):
            mesh = axes.pcolormesh(edges, edges, layer.vector_similarity, cmap="Reds", vmin=0, vmax=1)
            axes.set(aspect="equal", ylim=(edges[-1], edges[0]))
            axes.set_title(layer.layer, fontsize="medium")
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(MaxNLocator(3, integer=True, min_n_ticks=1))
        for axes in panels[len(result.layers) :]:
            axes.set_axis_off()
        figure.colorbar(mesh, ax=panels, label="|cosine|", shrink=0.8, aspect=15 * rows)
        figure.suptitle(f"Similarity of singular vectors: {_sides(result)}")
        figure.supxlabel("Retain singular vector", fontsize="medium")
        figure.supylabel("Forget singular vector", fontsize="medium")
        return saved(figure, "svg")


def _sides(result: Entanglement) -> str:
    return f"{_short(', '.join(result.settings.forget), 36)} against the rest"


def _short(text: str, width: int) -> str:
    printable = "".join(character if character.isprintable() else " " for character in text)
    first, *more = textwrap.wrap(printable, width) or [""]
    return f"{first}…" if more else first
