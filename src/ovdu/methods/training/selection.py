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

TAU_GRID = (0.1, 0.3, 0.5, 0.7)
_DRAWS = 20


def validate(base: Model, edit: Edit, validation: Examples) -> Scores:
    """The edited model's scores among the seen classes, so that no unseen class informs a choice."""
    edited = edit.apply(base)
    _, embeddings = embed_with_each([base, edited], validation.samples)
    encoded = Encoded(edited, validation.samples, embeddings)
    answers = answer(encoded, validation.class_names, validation.templates)
    return score(validation.samples, answers.labels, validation.classes, validation.forget)


def held_out_classes(train: Examples) -> list[str]:
    """The seen classes that stand in for unseen ones during the search: a third of them, and at least two.

    Training needs two classes as well, and both parts need every forget domain and a retained one.
    """
    if len(train.classes) < 4:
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
    """The Fisher mask's values of τ, which are tried for each forget domain separately."""
    held_out: Sequence[str] = ()
    """The seen classes that the candidates are not trained on."""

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
            "Add pictures, or lower --shots or --test-per-cell, which take their pictures first."
        )


def select(
    method: Method,
    model: Model,
    train: Examples,
    validation: Examples,
    settings: MethodSettings,
    search: Search,
) -> tuple[MethodSettings, Edit]:
    """Search τ for each forget domain, and then the method's grid. The highest validation HM wins.

    The training pictures of held-out classes join the validation set. The winner is then trained on all.
    """
    trials: list[dict[str, Any]] = []

    def best_of(
        candidates: list[dict[str, Any]], fitted: Examples, scored: Examples
    ) -> tuple[dict[str, Any], Edit]:
        winner: tuple[float, dict[str, Any], Edit] | None = None
        for changes in track(candidates, "Selecting settings"):
            trials.append({"forget": list(fitted.forget), "settings": changes})
            try:
                edit = method(model, fitted, scored.of_classes(fitted.classes), settings.replace(**changes))
                hm = trials[-1]["hm"] = validate(model, edit, scored).hm or 0.0
            except OvduError as error:  # an empty mask or a diverged loss rules out only this candidate
                trials[-1]["error"] = str(error)
                continue
            if winner is None or hm > winner[0]:
                winner = hm, changes, edit
        if winner is None:
            raise OvduError(f"Every candidate of --select failed. The last: {trials[-1]['error']}")
        return winner[1:]

    fitted = train.of_classes(set(train.classes) - set(search.held_out))
    scored = replace(validation, samples=validation.samples + train.of_classes(search.held_out).samples)
    if search.thresholds:
        taus, settings = {}, settings.replace(density=None)
        for domain in train.forget:
            alone = (each.forgetting_only([domain]) for each in (fitted, scored))
            taus[domain] = best_of([{"tau": tau} for tau in search.thresholds], *alone)[0]["tau"]
        settings = settings.replace(tau=taus)
    best, edit = best_of(search.candidates, fitted, scored)
    settings = settings.replace(**best)
    if search.held_out:
        edit = method(model, train, validation, settings)
    return settings, edit.noting(selection=trials, held_out_classes=search.held_out)
