"""From the outcome of each trial to percentages with intervals."""

import math

from torch import Tensor

from ovdu.audit.results import Contrast, Estimate

_Z = 1.959963984540054
"""The normal distribution's 97.5th percentile."""


def estimate(value: float, trials: int) -> Estimate:
    """Wilson's interval. It also holds a mean of shares, which vary less than hits and misses do."""
    share, prior = value / 100, _Z**2 / trials
    centre = (share + prior / 2) / (1 + prior)
    radius = math.sqrt(prior * share * (1 - share) + prior**2 / 4) / (1 + prior)
    low, high = max(0.0, 100 * (centre - radius)), min(100.0, 100 * (centre + radius))
    return Estimate(value=value, low=min(low, value), high=max(high, value))


def contrast(base: Tensor, edited: Tensor, chance: float | None) -> Contrast:
    """`base` and `edited` hold an outcome between 0 and 1 for each trial."""
    trials = len(base)
    before, after = (estimate(100 * float(each.double().sum()) / trials, trials) for each in (base, edited))
    return Contrast(trials=trials, base=before, edited=after, chance=chance)


def commonest_share(labels: Tensor) -> float:
    """The best that a guess can score without looking: one in the number of classes, if they are even."""
    return 100 * int(labels.bincount().max()) / len(labels)
