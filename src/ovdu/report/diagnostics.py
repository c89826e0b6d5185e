"""A method's diagnostics, sorted into those that the page can draw and the rest."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError

from ovdu.evaluation.metrics import Figures

_MOST_CURVES = 12

Percent = Annotated[float, Field(ge=0, le=100)]
Curve = Annotated[list[Annotated[float, Field(gt=-1e100, lt=1e100)] | None], Field(min_length=1)]


class Trial(Figures):
    forget: list[str]
    settings: dict[str, Any]
    hm: Percent | None = None
    error: str | None = None


class _Drawable(Figures):
    curves: dict[str, Curve] = Field({}, max_length=_MOST_CURVES)
    mask_density: Percent | None = None
    mask_density_by_layer: dict[str, Percent] = Field({})
    selection: list[Trial] = Field([])


class Diagnostics(_Drawable):
    others: dict[str, Any]

    @classmethod
    def of(cls, recorded: Mapping[str, Any]) -> Self:
        """A user's own method may put anything under any name, the built-in methods' names included."""
        drawable = {key: value for key, value in recorded.items() if _is_drawable(key, value)}
        return cls(**drawable, others={key: value for key, value in recorded.items() if key not in drawable})

    @property
    def winners(self) -> list[Trial]:
        """The first best trial of each round of `--select`. A round varies the same settings."""
        rounds: dict[tuple[tuple[str, ...], ...], list[Trial]] = {}
        for trial in self.selection:
            if trial.hm is not None:
                rounds.setdefault((tuple(trial.forget), tuple(trial.settings)), []).append(trial)
        return [max(trials, key=lambda trial: trial.hm or 0) for trials in rounds.values()]


def _is_drawable(key: str, value: Any) -> bool:
    try:
        _Drawable.model_validate({key: value})
    except ValidationError:
        return False
    return key in _Drawable.model_fields
