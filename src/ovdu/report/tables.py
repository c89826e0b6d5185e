"""Which tables a sweep gets, and how each is laid out. `sweep_report` writes a layout in each format."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ovdu.report.means import BASE_MODEL, GENERAL, JobResult, Mean, Place, Published, means


class Metric(NamedTuple):
    key: str
    title: str
    best: Callable[[Iterable[float]], float] | None
    """`min` or `max`, whichever is better."""
    digits: int = 2


TRADE_OFF = (
    Metric("forget_accuracy", "F", min),
    Metric("retain_accuracy", "R", max),
    Metric("hm", "HM", max),
)
_BY_CLASSES = tuple(
    Metric(f"{classes}_{metric.key}", f"{metric.title} {classes}", metric.best)
    for classes in ("seen", "unseen")
    for metric in TRADE_OFF
)
_SPREAD = (Metric("commonest_answer", "Most frequent label", min),)
_ERRORS = (Metric("misses", "Missed", min), Metric("false_alarms", "Lost", min))
_COST = (Metric("edit_seconds", "Edit (s)", min, 1), Metric("changed_weights", "Changed weights", None, 0))


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    means: Sequence[Mean]
    metrics: Sequence[Metric]
    is_wide: bool = False
    """Whether the seen fractions, or else the shots, become groups of columns."""


def sweep_tables(outcomes: Sequence[JobResult], published: Published) -> list[Table]:
    """The tables for which these results have any figure."""
    overall, by_forget = (means(outcomes, published, over_forget=over) for over in (True, False))
    singles = {mean.place for mean in by_forget}
    averaged = [mean for mean in overall if mean.place not in singles]
    sets = dict.fromkeys(key for _, figures in outcomes for key in figures or () if key.startswith(GENERAL))
    general = [Metric(key, key.removeprefix(GENERAL), max) for key in sets]
    edits = [mean for mean in overall if mean.place.variant != BASE_MODEL]
    tables = (
        Table("summary", "Forget accuracy (F), retain accuracy (R) and HM (%)", overall, TRADE_OFF, True),
        Table("by-forget", "By forget set (%)", by_forget if averaged else [], TRADE_OFF, True),
        Table("seen-unseen", "Seen and unseen classes (%)", _having(overall, _BY_CLASSES), _BY_CLASSES),
        Table("spread", "Forget pictures that got the most frequent label (%)", overall, _SPREAD, True),
        Table("general", "Accuracy on general sets (%)", _having(by_forget + averaged, general), general),
        Table("drift", "False negatives (missed) and false positives (lost) (%)", edits, _ERRORS),
        Table("cost", "Cost of one edit, which depends on what was already cached", edits, _COST),
    )
    return [table for table in tables if _having(table.means, table.metrics)]


def _having(found: Sequence[Mean], metrics: Sequence[Metric]) -> list[Mean]:
    """The means that have one of these metrics, and the unfinished ones. Empty if no mean has any."""
    keys = {metric.key for metric in metrics}
    if not any(keys & mean.figures.keys() for mean in found):
        return []
    return [mean for mean in found if keys & mean.figures.keys() or not mean.seeds]


AXIS_TITLES = {
    "data": "Data",
    "model": "Model",
    "seen_fraction": "Seen fraction",
    "shots": "Shots",
    "forget": "Forget",
    "variant": "Method",
}
LEGEND = (
    "Figures are the mean ± standard deviation over seeds, and HM is that of the means. The best edit in "
    "each block is bold. Seeds given as 2/3 mark a missing one: a seed counts once all its forget sets have "
    'finished. A row marked "printed" quotes published figures, and was not measured here. A method marked † '
    "needs no class labels."
)


class Cell(NamedTuple):
    text: str
    spread: str = ""
    is_best: bool = False


class Row(NamedTuple):
    labels: Sequence[str]
    """Blank where they repeat the row above."""
    cells: Sequence[Cell]
    starts_block: bool
    is_printed: bool


@dataclass(frozen=True)
class Layout:
    title: str
    fixed: str
    """The labels that all rows share."""
    label_titles: Sequence[str]
    groups: Sequence[str]
    """The titles above the columns. Each group has all the `columns`."""
    columns: list[str]
    """The titles end in ↓ or ↑, to show which direction is better."""
    rows: Sequence[Row]


def lay_out(table: Table, label_free: Collection[str] = ()) -> Layout:
    """Rows that differ only in their method form a block. The `label_free` variants are marked."""
    values = {axis: axis_values(table.means, axis) for axis in Place._fields}
    varied = [axis for axis in Place._fields if len(values[axis]) > 1]
    across = next((axis for axis in ("seen_fraction", "shots") if axis in varied and table.is_wide), None)
    down = [axis for axis in varied if axis not in (across, "variant")]
    groups = values[across] if across else [""]

    blocks: dict[tuple[str, ...], dict[str, dict[str, Mean]]] = defaultdict(lambda: defaultdict(dict))
    for mean in sorted(
        table.means, key=lambda mean: [values[a].index(getattr(mean.place, a)) for a in (*down, "variant")]
    ):
        block = tuple(getattr(mean.place, axis) for axis in down)
        blocks[block][mean.place.variant][getattr(mean.place, across) if across else ""] = mean
    arrows: dict[object, str] = {min: " ↓", max: " ↑", None: ""}
    return Layout(
        title=table.title,
        fixed=describe({axis: values[axis][0] for axis in Place._fields[:-1] if axis not in varied}),
        label_titles=[AXIS_TITLES[axis] for axis in (*down, "variant")],
        groups=[f"{AXIS_TITLES[across]} {group}" if across else "" for group in groups],
        columns=[*(metric.title + arrows[metric.best] for metric in table.metrics), "Seeds"],
        rows=[row for block in blocks.items() for row in _rows(*block, groups, table.metrics, label_free)],
    )


def axis_values(found: Iterable[Mean], axis: str) -> list[str]:
    """The distinct values of an axis. Numbers are sorted, and names keep the order of the plan."""
    values = list(dict.fromkeys(getattr(mean.place, axis) for mean in found))
    if axis in ("seen_fraction", "shots"):
        values.sort(key=lambda value: float(value.partition(" ")[0] or 0))
    return values


def describe(labels: dict[str, str]) -> str:
    return "; ".join(f"{AXIS_TITLES[axis].lower()}: {value}" for axis, value in labels.items() if value)


def _rows(
    labels: Sequence[str],
    block: dict[str, dict[str, Mean]],
    groups: Sequence[str],
    metrics: Sequence[Metric],
    label_free: Collection[str],
) -> list[Row]:
    rows: list[Row] = []
    for variant, by_group in block.items():
        measured, printed = [], []
        for group in groups:
            mean = by_group.get(group)
            edits = [each[group] for name, each in block.items() if group in each and name != BASE_MODEL]
            for metric in metrics:
                measured.append(_measured(mean, metric, edits) if mean else Cell(""))
                quoted = mean.printed.get(metric.key) if mean else None
                printed.append(Cell("" if quoted is None else _digits(quoted)))
            measured.append(Cell(_seeds(mean) if mean else ""))
            printed.append(Cell(""))
        blank, name = [""] * len(labels), f"{variant} †" if variant in label_free else variant
        rows.append(Row([*(blank if rows else labels), name], measured, not rows, is_printed=False))
        if any(cell.text for cell in printed):
            rows.append(Row([*blank, f"{variant} (printed)"], printed, starts_block=False, is_printed=True))
    return rows


def _measured(mean: Mean, metric: Metric, edits: Sequence[Mean]) -> Cell:
    if metric.key not in mean.figures:
        return Cell("–")
    estimate = mean.figures[metric.key]
    # Compared after rounding, so that figures which look equal are both bold.
    shown = [
        round(each.figures[metric.key].mean, metric.digits) for each in edits if metric.key in each.figures
    ]
    best = metric.best(shown) if metric.best and mean in edits and len(shown) > 1 else None
    is_best = round(estimate.mean, metric.digits) == best
    spread = "" if estimate.spread is None else f"{estimate.spread:,.{metric.digits}f}"
    return Cell(f"{estimate.mean:,.{metric.digits}f}", spread, is_best)


def _digits(printed: float) -> str:
    """Two decimals, unless the source gave more."""
    return f"{printed:.2f}" if round(printed, 2) == printed else str(printed)


def _seeds(mean: Mean) -> str:
    return str(mean.seeds) if mean.seeds == mean.planned_seeds else f"{mean.seeds}/{mean.planned_seeds}"
