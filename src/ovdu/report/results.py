"""The plain results that a sweep's tables and plots are made from."""

from typing import NamedTuple

BASE_MODEL = "Base model"


class Labels(NamedTuple):
    """Where a job stands in the tables."""

    data: str
    model: str
    variant: str
    forget: tuple[str, ...]
    seen_fraction: str
    shots: str
    seed: int
