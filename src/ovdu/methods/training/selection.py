"""`--select`: choosing settings on validation pictures of seen classes."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

from ovdu.config import Grid, MethodSettings
from ovdu.errors import OvduError, unknown
from ovdu.evaluation.embedding import embed_with_each
from ovdu.evaluation.metrics import Scores, score
from ovdu.evaluation.predictions import Encoded, answer
from ovdu.examples import Examples
from ovdu.methods.registry import Method
from ovdu.methods.training.fisher import MaskSettings
from ovdu.models.edit import Edit
from ovdu.models.model import Model
from ovdu.progress import track


def validate(base: Model, edit: Edit, validation: Examples) -> Scores:
    """The edited model's scores among the seen classes."""
    edited = edit.apply(base)
    _, embeddings = embed_with_each([base, edited], validation.samples)
    answers = answer(
        Encoded(edited, validation.samples, embeddings), validation.class_names, validation.templates
    )
    return score(validation.samples, answers.labels, validation.classes, validation.forget)


TAU_GRID = (0.1, 0.3, 0.5, 0.7)
_FEWEST_TO_HOLD_OUT = 4
"""Seen classes. Training takes two, and no fewer can stand for the unseen ones."""
_DRAWS = 20


def held_out_classes(train: Examples) -> list[str]:
    """A third of the seen classes, and two at least. None where they are few, or a part would lack a side."""
    if len(train.classes) < _FEWEST_TO_HOLD_OUT:
        return []
    generator = random.Random(f"{train.seed}/select")
    for _ in range(_DRAWS):
        held_out = set(generator.sample(train.classes, max(2, len(train.classes) // 3)))
        if all(_has_every_side(train.of_classes(part)) for part in (held_out, set(train.classes) - held_out)):
            return sorted(held_out)
    return []


def _has_every_side(examples: Examples) -> bool:
    return {sample.domain for sample in examples.samples} > set(examples.forget)


@dataclass(frozen=True)
class Search:
    """What `select` tries."""

    grid: Grid
    thresholds: Sequence[float] = ()
    """Of the Fisher mask, for each forget domain alone."""
    held_out: Sequence[str] = ()
    """The seen classes that it keeps out of its trainings."""

    @classmethod
    def of(cls, settings: MethodSettings, preset: str = "default", held_out: Sequence[str] = ()) -> Self:
        if preset == "plain" and settings.plain_grid:  # no τ, which would give the masked methods more tries
            return cls(settings.plain_grid, (), held_out)
        return cls(settings.grid, TAU_GRID if isinstance(settings, MaskSettings) else (), held_out)

    @property
    def candidates(self) -> list[dict[str, Any]]:
        return [dict(zip(self.grid, values, strict=True)) for values in product(*self.grid.values())]

    def trainings(self, forget_domains: int) -> int:
        return len(self.thresholds) * forget_domains + len(self.candidates) + bool(self.held_out)


def require_selectable(method: Method, search: Search, validation: Examples) -> None:
    if not search.grid:
        raise OvduError(f"The method {method.name} has no grid to search. Leave out --select.")
    for key, values in search.grid.items():
        if key not in method.settings.model_fields:
            raise unknown(f"setting in the grid of {method.name}", key, method.settings.model_fields)
        if isinstance(values, str) or not isinstance(values, Collection) or not len(values):
            raise OvduError(f"The grid of {method.name} must list values for '{key}', not {values!r}.")
    if not validation.classes or not _has_every_side(validation):
        raise OvduError(
            "--select needs validation pictures, with classes, of each forget domain and of a retained one. "
            "Add pictures, or lower --shots or --test-per-cell, which are served first."
        )


def select(
    method: Method,
    model: Model,
    train: Examples,
    validation: Examples,
    settings: MethodSettings,
    search: Search,
) -> tuple[MethodSettings, Edit]:
    """First τ for each forget domain alone, then the method's grid. The best validation HM wins.

    Where classes are held out, their training pictures validate too, and the winner is trained again on all.
    """
    trials, held_out = _Trials(method, model, []), search.held_out
    fitted = train.of_classes(set(train.classes) - set(held_out))
    judged = replace(validation, samples=validation.samples + train.of_classes(held_out).samples)
    if search.thresholds:
        thresholds, settings = {}, settings.replace(density=None)
        for domain in train.forget:
            alone = (each.forgetting_only([domain]) for each in (fitted, judged))
            best, _ = trials.best(settings, [{"tau": tau} for tau in search.thresholds], *alone)
            thresholds[domain] = best["tau"]
        settings = settings.replace(tau=thresholds)
    best, edit = trials.best(settings, search.candidates, fitted, judged)
    settings = settings.replace(**best)
    if held_out:
        edit = method(model, train, validation, settings)
    return settings, edit.noting(selection=trials.trials, held_out_classes=held_out)


@dataclass(frozen=True)
class _Trials:
    method: Method
    model: Model
    trials: list[dict[str, Any]]

    def best(
        self,
        settings: MethodSettings,
        candidates: list[dict[str, Any]],
        train: Examples,
        validation: Examples,
    ) -> tuple[dict[str, Any], Edit]:
        winner: tuple[float, dict[str, Any], Edit] | None = None
        for changes in track(candidates, "Selecting settings"):
            trial = {"forget": list(train.forget), "settings": changes}
            try:
                shown = validation.of_classes(train.classes)
                edit = self.method(self.model, train, shown, settings.replace(**changes))
                hm = validate(self.model, edit, validation).hm or 0.0
            except OvduError as error:  # an empty mask or a diverged loss rules out this candidate alone
                self.trials.append(trial | {"error": str(error)})
                continue
            self.trials.append(trial | {"hm": hm})
            if winner is None or hm > winner[0]:
                winner = hm, changes, edit
        if winner is None:
            raise OvduError(f"Every candidate of --select failed. The last: {self.trials[-1]['error']}")
        return winner[1:]
