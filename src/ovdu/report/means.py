"""A sweep's results, and their means: first over forget sets, and then over seeds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import NamedTuple, Self

from ovdu.evaluation.metrics import harmonic_mean

BASE_MODEL = "Base model"
"""The name of the variant that holds the scores from before the edit."""
GENERAL = "general/"
"""The prefix of the key of a general set's accuracy."""


class Labels(NamedTuple):
    """What identifies a job in the tables."""

    data: str
    model: str
    variant: str
    forget: tuple[str, ...]
    seen_fraction: str
    shots: str
    seed: int

    def pooled(self, *, over_forget: bool) -> Self:
        """The key that groups the jobs of one mean. Only forget sets of equal size are averaged."""
        return self._replace(seed=0, forget=("",) * len(self.forget) if over_forget else self.forget)


class JobResult(NamedTuple):
    labels: Labels
    figures: Mapping[str, float] | None
    """None for a job that has not finished."""


Published = Mapping[Labels, Mapping[str, float]]
"""The figures that a plan quotes from a paper, by `pooled` labels."""
ForgetSet = tuple[str, ...]


class Place(NamedTuple):
    """A mean's position in a table. The variant is last, so that methods to be compared sort together."""

    data: str
    model: str
    seen_fraction: str
    shots: str
    forget: str
    variant: str


class Estimate(NamedTuple):
    mean: float
    spread: float | None
    """The sample standard deviation over seeds. None for one seed."""


@dataclass(frozen=True)
class Mean:
    place: Place
    figures: Mapping[str, Estimate]
    printed: Mapping[str, float]
    seeds: int
    planned_seeds: int


def means(outcomes: Sequence[JobResult], published: Published, *, over_forget: bool) -> list[Mean]:
    """Average over seeds and, with `over_forget`, over the forget sets of one size."""
    groups: dict[Labels, list[JobResult]] = defaultdict(list)
    known_sets: dict[tuple[str, int], set[ForgetSet]] = defaultdict(set)
    for outcome in outcomes:
        labels = outcome.labels
        groups[labels.pooled(over_forget=over_forget)].append(outcome)
        known_sets[labels.data, len(labels.forget)].add(labels.forget)

    found = []
    for labels, members in groups.items():
        sets = sorted({member.labels.forget for member in members})
        is_whole = len(sets) == len(known_sets[labels.data, len(labels.forget)])
        forget = _name(sets, is_whole=is_whole)
        place = Place(labels.data, labels.model, labels.seen_fraction, labels.shots, forget, labels.variant)
        printed = published.get(labels._replace(forget=sets[0]) if len(sets) == 1 else labels, {})
        by_seed = _complete_seeds(members, len(sets))
        planned = len({member.labels.seed for member in members})
        shown = printed if is_whole or len(sets) == 1 else {}  # a paper's mean is over all forget sets
        found.append(Mean(place, _estimates(by_seed), shown, len(by_seed), planned))
    return found


def _name(sets: Sequence[ForgetSet], *, is_whole: bool) -> str:
    """Means over different forget sets get different names, and so are never compared."""
    names = ", ".join("+".join(each) for each in sets)
    if len(sets) == 1:
        return names
    if not is_whole:
        return f"mean of {names}"
    size = len(sets[0])
    kind = {1: "domains", 2: "pairs", 3: "triples"}.get(size, f"sets of {size}")
    return f"mean of {len(sets)} {kind}"


def _complete_seeds(members: Sequence[JobResult], sets: int) -> list[dict[str, float]]:
    """A seed that lacks a forget set is left out whole, or the finished domains would bias the mean."""
    by_seed: dict[int, list[Mapping[str, float]]] = defaultdict(list)
    for labels, figures in members:
        if figures is not None:
            by_seed[labels.seed].append(figures)
    return [_average(jobs) for jobs in by_seed.values() if len(jobs) == sets]


def _estimates(by_seed: Sequence[Mapping[str, float]]) -> dict[str, Estimate]:
    return {
        key: Estimate(mean, stdev(seed[key] for seed in by_seed) if len(by_seed) > 1 else None)
        for key, mean in _average(by_seed).items()
    }


def _average(several: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """The mean of each figure that all of them have. HM is computed from the means of F and R."""
    found = {
        key: fmean(figures[key] for figures in several)
        for key in (several[0] if several else ())
        if all(key in figures for figures in several)
    }
    for classes in [key.removesuffix("hm") for key in found if key in ("hm", "seen_hm", "unseen_hm")]:
        found[f"{classes}hm"] = harmonic_mean(
            found[f"{classes}forget_accuracy"], found[f"{classes}retain_accuracy"]
        )
    return found
