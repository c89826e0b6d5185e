"""The paper's Figures 2 and 5, as SVG files."""

import io
import math
import textwrap

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ovdu.evaluation.audit.entanglement import Entanglement
from ovdu.report.drawing import FORGET_COLOURS, INK, RETAIN_COLOURS, drawing

_PANELS_ACROSS = 7
_MARKERS = "osD^vP"


def plot_angles(result: Entanglement) -> bytes:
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
        return _svg(figure)


def plot_vectors(result: Entanglement) -> bytes:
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
        return _svg(figure)


def _sides(result: Entanglement) -> str:
    return f"{_short(', '.join(result.settings.forget), 36)} against the rest"


def _short(text: str, width: int) -> str:
    printable = "".join(character if character.isprintable() else " " for character in text)
    first, *more = textwrap.wrap(printable, width) or [""]
    return f"{first}…" if more else first


def _svg(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None})
    return file.getvalue()
