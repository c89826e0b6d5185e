"""A plan file, and the combinations of settings that it spans."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice, product
from pathlib import Path
from typing import Any, Self

from pydantic import Field, field_validator

from ovdu.config import Names, Settings, unset_if_none
from ovdu.errors import OvduError, unknown
from ovdu.files import read_toml
from ovdu.names import name_key
from ovdu.report.means import BASE_MODEL, Labels
from ovdu.settings import normalise_keys

MAX_JOBS = 10_000

_FORGET_SET_SIZES = {"eachdomain": 1, "everypair": 2, "everytriple": 3}
_NEVER_LISTS = ("data", "model", "method", "seen_fraction", "shots", "seed")


class Printed(Settings):
    """Figures from a paper, and the labels of the jobs beside which the tables show them."""

    data: str | None = None
    model: str | None = None
    variant: str | None = None
    forget: Names = ()
    """If unset, the figures are a mean over the forget sets."""
    seen_fraction: float | None = None
    shots: int | None = None
    f: float | None = None
    r: float | None = None
    hm: float | None = None
    general: tuple[float, ...] = ()
    """In the order of the `general` setting."""

    def matches(self, labels: Labels) -> bool:
        """A label that is not given matches any job."""
        given = self.model_dump(include={"data", "model", "variant", "shots"})
        given["seen_fraction"] = self.seen_fraction and f"{self.seen_fraction:g}"
        if self.forget and set(map(name_key, self.forget)) != set(map(name_key, labels.forget)):
            return False
        return all(
            name_key(str(value)) == name_key(getattr(labels, key)) for key, value in given.items() if value
        )


class Plan(Settings):
    title: str = ""
    settings: dict[str, Any] = Field({})
    grid: tuple[dict[str, Any], ...] = ({},)
    """The jobs of several grids add up."""
    variants: dict[str, dict[str, Any]] = Field({})
    printed: tuple[Printed, ...] = ()

    @field_validator("grid", mode="before")
    @classmethod
    def _one_or_several(cls, grid: Any) -> Any:
        return [grid] if isinstance(grid, Mapping) else grid

    @field_validator("printed", mode="before")
    @classmethod
    def _parse_each(cls, entries: Any) -> Any:
        if isinstance(entries, list) and all(isinstance(entry, Mapping) for entry in entries):
            return [Printed.parse(normalise_keys(entry)) for entry in entries]
        return entries

    @classmethod
    def of(cls, plan: str | Path | Mapping[str, Any]) -> Self:
        content = normalise_keys(plan if isinstance(plan, Mapping) else read_toml(Path(plan).expanduser()))
        for key in content:
            if key not in cls.model_fields:
                raise OvduError(
                    f"{unknown('part of a plan', key, cls.model_fields)} "
                    "A setting goes under [settings], and a list of its values under [grid]."
                )
        return cls.parse(content)


@dataclass(frozen=True)
class Combination:
    """One variant at one point of a grid."""

    variant: str
    values: dict[str, Any]
    axes: dict[str, str | None]
    """The keys that came from a grid, each with the name that the plan gives its value, if any."""
    own_keys: frozenset[str]
    """The keys that the variant gives itself, as opposed to those that all variants share."""


def expand(plan: Plan, domains_of: Callable[[Mapping[str, Any]], Sequence[str]]) -> list[Combination]:
    """Every combination, with shortcuts such as `forget = "each domain"` expanded.

    Expanding those reads the data, so the limit on the number of jobs is checked before that as well.
    """
    points = _within_limit(
        point
        for grid in plan.grid
        for name, variant in (plan.variants or {"": {}}).items()
        for point in _points(plan.settings, grid, name, variant)
    )
    return _within_limit(each for point in points for each in _for_each_forget_set(point, domains_of))


def _within_limit(points: Iterable[Combination]) -> list[Combination]:
    found = list(islice(points, MAX_JOBS + 1))
    if len(found) > MAX_JOBS:
        raise OvduError(f"The plan spans more than the limit of {MAX_JOBS:,} jobs. Split it into several.")
    if not found:
        raise OvduError("The plan spans no job. Give it a [grid], or leave the grid out for a single job.")
    return found


def _points(
    settings: Mapping[str, Any], grid: Mapping[str, Any], name: str, variant: Mapping[str, Any]
) -> Iterator[Combination]:
    if name_key(name) == name_key(BASE_MODEL):
        raise OvduError(f"Every table has a row '{BASE_MODEL}' already. Give that variant another name.")
    own = normalise_keys(variant)
    own_grid = own.pop("grid", {})
    if not isinstance(own_grid, Mapping):
        raise OvduError(f"The grid of the variant '{name}' must be a table, as in: grid.shots = [1, 4, 8]")
    own_axes = _axes(own, own_grid)
    axes = _axes(settings, grid) | own_axes
    if "data" not in axes:
        raise OvduError('The plan names no data. Add it under [settings], as in: data = "pictures"')
    spanned = {*normalise_keys(own_grid), *(normalise_keys(grid).keys() - own.keys())}
    for choice in product(*axes.values()):
        chosen = dict(zip(axes, choice, strict=True))
        yield Combination(
            variant=name,
            values={key: unset_if_none(value) for key, (_, value) in chosen.items()},
            axes={key: label for key, (label, _) in chosen.items() if key in spanned},
            own_keys=frozenset(own_axes),
        )


def _axes(fixed: Mapping[str, Any], grid: Mapping[str, Any]) -> dict[str, list[tuple[str | None, Any]]]:
    """The (name, value) pairs of each key. A fixed setting is an axis with one value."""
    fixed, grid = normalise_keys(fixed), normalise_keys(grid)
    if "device" in fixed | grid:
        raise OvduError("A plan names no device, so that it runs anywhere. Give --device to ovdu sweep.")
    for key in _NEVER_LISTS:
        if isinstance(fixed.get(key), list):
            raise OvduError(f"The setting '{key}' takes one value. Move the list to a grid, for a job each.")
    axes: dict[str, list[tuple[str | None, Any]]] = {key: [(None, value)] for key, value in fixed.items()}
    for key, values in grid.items():
        if key in fixed:
            raise OvduError(f"The plan gives '{key}' both as a setting and in the grid. Keep one.")
        listed = values if isinstance(values, list | tuple) else [values]
        axes[key] = list(values.items()) if isinstance(values, Mapping) else [(None, each) for each in listed]
        if not axes[key]:
            raise OvduError(f"The grid has no value for '{key}'. Give one, or leave the key out.")
    return axes


def _for_each_forget_set(
    point: Combination, domains_of: Callable[[Mapping[str, Any]], Sequence[str]]
) -> Iterator[Combination]:
    forget = point.values.get("forget")
    size = _FORGET_SET_SIZES.get(name_key(forget)) if isinstance(forget, str) else None
    if size is None:
        yield point
        return
    domains = domains_of(point.values)
    if size >= len(domains):
        raise OvduError(
            f"forget = '{forget}' needs at least {size + 1} domains, and the data has: {', '.join(domains)}."
        )
    for chosen in combinations(domains, size):
        yield replace(point, values=point.values | {"forget": list(chosen)})
