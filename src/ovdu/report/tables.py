"""Which tables a sweep gets."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ovdu.report.means import Mean, means
from ovdu.report.results import BASE_MODEL, GENERAL, Outcome, Published


class Metric(NamedTuple):
    key: str
    title: str
    best: Callable[[Iterable[float]], float] | None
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
_SPREAD = (Metric("commonest_answer", "Commonest answer", min),)
_DRIFT = (Metric("misses", "Misses", min), Metric("false_alarms", "False alarms", min))
_COST = (Metric("edit_seconds", "Edit (s)", min, 1), Metric("changed_weights", "Changed weights", None, 0))


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    means: Sequence[Mean]
    metrics: Sequence[Metric]
    is_wide: bool = False
    """Whether seen fractions, or else shots, stand side by side."""


def sweep_tables(outcomes: Sequence[Outcome], published: Published) -> list[Table]:
    """Those that have something to show."""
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
        Table("spread", "Forget pictures that got the one commonest label (%)", overall, _SPREAD, True),
        Table("general", "Accuracy on general sets (%)", _having(by_forget + averaged, general), general),
        Table(
            "drift", "Embeddings: forget pictures that stayed, retain pictures that moved (%)", edits, _DRIFT
        ),
        Table("cost", "Cost of one edit, with whatever the cache held at the time", edits, _COST),
    )
    return [table for table in tables if _having(table.means, table.metrics)]


def _having(found: Sequence[Mean], metrics: Sequence[Metric]) -> list[Mean]:
    """Those with one of these figures, and the unfinished ones, if any has."""
    keys = {metric.key for metric in metrics}
    if not any(keys & mean.figures.keys() for mean in found):
        return []
    return [mean for mean in found if keys & mean.figures.keys() or not mean.seeds]
