"""The plain results that a sweep's tables and plots are made from."""

from collections.abc import Mapping
from typing import NamedTuple, Self

BASE_MODEL = "Base model"
"""The variant under which the scores from before the edit stand."""
GENERAL = "general/"
"""Starts the key of a general set's accuracy."""


class Labels(NamedTuple):
    """Where a job stands in the tables."""

    data: str
    model: str
    variant: str
    forget: tuple[str, ...]
    seen_fraction: str
    shots: str
    seed: int

    def pooled(self, *, over_forget: bool) -> Self:
        """What the jobs of one mean share. Forget sets that are averaged share only their size."""
        return self._replace(seed=0, forget=("",) * len(self.forget) if over_forget else self.forget)


class Outcome(NamedTuple):
    labels: Labels
    figures: Mapping[str, float] | None
    """None for a job that has not finished."""


Published = Mapping[Labels, Mapping[str, float]]
"""Printed figures, by `pooled` labels."""
