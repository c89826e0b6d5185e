"""The plots of a run's page. Their titles and legends are in the HTML, where long names can wrap."""

from collections.abc import Mapping, Sequence
from itertools import cycle

import numpy as np
from markupsafe import Markup
from matplotlib.ticker import MaxNLocator, PercentFormatter
from sklearn.decomposition import PCA

from ovdu.data.split.drawing import Split
from ovdu.report.drawing import FORGET_COLOURS, MUTED, RETAIN_COLOURS, drawing, inline_svg
from ovdu.scoring.comparison import Comparison
from ovdu.scoring.metrics import FORGOTTEN_BELOW, cosines

_MAP_PICTURES = 800


def domain_colours(split: Split) -> dict[str, str]:
    """Forget domains first, in warm colours."""
    retained = [domain for domain in split.domains if domain not in split.forget]
    return dict(zip(split.forget, cycle(FORGET_COLOURS))) | dict(zip(retained, cycle(RETAIN_COLOURS)))


def embedding_maps(comparison: Comparison, colours: Mapping[str, str]) -> dict[str, Markup]:
    """Both models' embeddings on the same two principal axes, so that a point moves only if it moved."""
    split = comparison.split
    by_hash = sorted(range(len(split.test)), key=lambda index: split.test[index].sha256)
    share = max(1, _MAP_PICTURES // len(colours))
    drawn = {domain: [i for i in by_hash if split.test[i].domain == domain][:share] for domain in colours}
    rows = [index for indices in drawn.values() for index in indices]
    both = np.stack([comparison.before.embeddings.numpy(), comparison.after.embeddings.numpy()])
    with np.errstate(invalid="ignore"):  # identical embeddings have no variance to explain
        axes = PCA(2, svd_solver="randomized", random_state=0).fit(np.concatenate(both[:, rows]))
    points = (both - axes.mean_) @ axes.components_.T
    maps = {}
    for title, places in zip(("Before", "After"), points, strict=True):
        with drawing(4.4, 2.9) as figure:
            plot = figure.add_axes((0, 0, 1, 1))
            figure.set_layout_engine("none")
            for domain, indices in reversed(drawn.items()):
                marker = "^" if domain in split.forget else "o"
                plot.plot(*places[indices].T, marker, color=colours[domain], alpha=0.75, ms=4, mew=0)
            plot.update_datalim(np.concatenate(points[:, rows]))
            plot.set_axis_off()
            maps[title] = inline_svg(figure, f"{title}: a map of the test pictures' embeddings")
    return maps


def drift_histogram(comparison: Comparison) -> Markup:
    similarity = cosines(comparison.before.embeddings, comparison.after.embeddings).numpy()
    is_forget = comparison.is_forget.numpy()
    edges = np.linspace(-1, 1, 81)
    with drawing(4.8, 1.9) as figure:
        plot = figure.subplots()
        for side, colour in ((~is_forget, RETAIN_COLOURS[0]), (is_forget, FORGET_COLOURS[0])):
            counts, _ = np.histogram(similarity[side], edges)
            plot.stairs(counts / side.sum(), edges, fill=True, color=colour, alpha=0.75)
        plot.axvline(FORGOTTEN_BELOW, color=MUTED, linestyle="--", linewidth=0.8)
        plot.set(xlim=(min(0, similarity.min() - 0.05), 1), xlabel="cosine to the base model's embedding")
        plot.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        return inline_svg(figure, "A histogram of how far forget and retain pictures moved")


def training_curve(values: Sequence[float | None]) -> Markup:
    with drawing(3.2, 1.6) as figure:
        plot = figure.subplots()
        steps = np.arange(1, len(values) + 1)
        plot.plot(steps, np.array(values, dtype=float), linewidth=1.3, marker="." if len(values) < 16 else "")
        plot.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        plot.yaxis.set_major_locator(MaxNLocator(3))
        return inline_svg(figure, f"A curve over {len(values)} steps")
