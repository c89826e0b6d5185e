"""`--select`: choosing settings on validation pictures of seen classes."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from ovdu.config import MethodSettings
from ovdu.errors import OvduError, unknown
from ovdu.methods.examples import Examples
from ovdu.methods.registry import Method
from ovdu.methods.training.masked import MaskSettings
from ovdu.models.edit import Edit
from ovdu.models.model import Model
from ovdu.progress import track
from ovdu.scoring.embedding import embed_with_each
from ovdu.scoring.metrics import Scores, score
from ovdu.scoring.zero_shot import Seen, answer

TAU_GRID = (0.1, 0.3, 0.5, 0.7)


def count_trainings(settings: MethodSettings, forget_domains: int) -> int:
    thresholds = len(TAU_GRID) * forget_domains if isinstance(settings, MaskSettings) else 0
    return thresholds + len(list(_grid(settings)))


def require_selectable(method: Method, validation: Examples) -> None:
    if not method.settings.grid:
        raise OvduError(f"The method {method.name} has no grid to search. Leave out --select.")
    for key, values in method.settings.grid.items():
        if key not in method.settings.model_fields:
            raise unknown(f"setting in the grid of {method.name}", key, method.settings.model_fields)
        if isinstance(values, str) or not isinstance(values, Collection) or not len(values):
            raise OvduError(f"The grid of {method.name} must list values for '{key}', not {values!r}.")
    domains = {sample.domain for sample in validation.samples}
    if not validation.classes or not domains > set(validation.forget):
        raise OvduError(
            "--select needs validation pictures, with classes, of each forget domain and of a retained one. "
            "Add pictures, or lower --shots or --test-per-cell, which are served first."
        )


def select(
    method: Method, model: Model, train: Examples, validation: Examples, settings: MethodSettings
) -> tuple[MethodSettings, Edit]:
    """First τ for each forget domain alone, then the method's grid. The best validation HM wins."""
    search = _Search(method, model, [])
    if isinstance(settings, MaskSettings):
        thresholds = {}
        for domain in train.forget:
            alone = train.forgetting_only([domain]), validation.forgetting_only([domain])
            best, _ = search.best(settings, [{"tau": tau} for tau in TAU_GRID], *alone)
            thresholds[domain] = best["tau"]
        settings = settings.replace(tau=thresholds)
    best, edit = search.best(settings, list(_grid(settings)), train, validation)
    return settings.replace(**best), edit.noting(selection=search.trials)


def _grid(settings: MethodSettings) -> Iterator[dict[str, Any]]:
    for values in product(*settings.grid.values()):
        yield dict(zip(settings.grid, values, strict=True))


@dataclass(frozen=True)
class _Search:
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
                edit = self.method(self.model, train, validation, settings.replace(**changes))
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


def validate(base: Model, edit: Edit, validation: Examples) -> Scores:
    """The edited model's scores among the seen classes."""
    edited = edit.apply(base)
    _, embeddings = embed_with_each([base, edited], validation.samples)
    answers = answer(
        Seen(edited, validation.samples, embeddings), validation.class_names, validation.templates
    )
    return score(validation.samples, answers.labels, validation.classes, validation.forget)
