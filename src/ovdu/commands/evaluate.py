"""`evaluate`: zero-shot accuracy of any model on any labelled data."""

from dataclasses import replace

from ovdu.commands import arguments
from ovdu.commands.arguments import takes
from ovdu.config import DEFAULT_TEMPLATE
from ovdu.data.catalogue import Skipped
from ovdu.data.source import Source, read_catalogue
from ovdu.data.split import Split, draw_test, holds_split, restore_split
from ovdu.errors import OvduError
from ovdu.evaluation.comparison import Comparison, Reading
from ovdu.evaluation.embedding import embed
from ovdu.evaluation.metrics import ErrorRates, Scores
from ovdu.names import match_name, matching_choices
from ovdu.progress import recorded_warnings, warn_of
from ovdu.runs.run import (
    Run,
    as_run,
    load_model,
    load_split,
    run_around,
)
from ovdu.settings import source_of


class Evaluation(Scores):
    pictures: int
    classes: int = 0
    """How many classes compete for each picture."""
    forget: tuple[str, ...]
    drift: ErrorRates | None
    """Only for a run on data without classes, which has no accuracy."""
    skipped: tuple[Skipped, ...]
    warnings: tuple[str, ...]


@takes(arguments.Evaluate)
def evaluate(asked: arguments.Evaluate) -> Evaluation:
    """Score `model` on the test side of `data`, or on all of it if it has no official split.

    A run that is given its own data, or none, is scored on its recorded test pictures alone.
    """
    model, device, run = asked.model, asked.device, as_run(asked.model)
    templates = asked.templates or (run.settings.templates if run else (DEFAULT_TEMPLATE,))
    given = asked.source_values(asked.data)
    with recorded_warnings() as warnings:
        if run and asked.data is None:
            split = load_split(run)
            if asked.class_names:
                split = _draw(run.source_with(given), run, asked)
        else:
            split = _draw(source_of(given), run, asked)
        origin = run or run_around(model)
        fitted = origin.fitted_pictures if origin else set()
        warn_of(
            "Pictures that the edit was fitted to, which flatter these figures",
            [sample.name for sample in split.test if sample.sha256 in fitted],
        )
        if asked.forget:
            split = replace(
                split, forget=tuple(match_name("domain", name, split.domains) for name in asked.forget)
            )
        scores, drift = Scores(), None
        if split.classes:
            loaded = load_model(model, device=device)
            scores = Reading.of(loaded, embed(loaded, split.test), split, templates).scores
        elif run and set() < set(split.forget) < set(split.domains):
            base = run.base(device=device)
            drift = Comparison.of(base, run.model(device=device), split, templates).drift
        else:
            raise OvduError(
                "This data has no classes, so there is no accuracy to score. Arrange it as <class>/ or "
                "<domain>/<class>/ folders, or see what a run does to each picture with ovdu scan."
            )
    return Evaluation(
        **dict(scores),
        pictures=len(split.test),
        classes=len(split.classes),
        forget=split.forget,
        drift=drift,
        skipped=split.skipped,
        warnings=tuple(warnings),
    )


def _draw(source: Source, run: Run | None, asked: arguments.Evaluate) -> Split:
    """The run's recorded test if `source` is its own data, and otherwise newly drawn pictures."""
    catalogue = read_catalogue(source, forget=asked.forget, class_folders=not asked.forget)
    if run and not run.split.classes and matching_choices(run.split.forget, catalogue.classes):
        catalogue = read_catalogue(source, forget=run.split.forget)  # the run read these folders as domains
    if run and holds_split(run.split, catalogue):
        split = restore_split(run.split, catalogue)
        return (
            replace(split, class_names={**split.class_names, **catalogue.class_names})
            if source.class_names
            else split
        )
    samples, skipped = draw_test(catalogue, per_cell=asked.test_per_cell or "all", seed=asked.seed)
    forget, seen = (
        (matching_choices(run.split.forget, catalogue.domains), run.split.seen) if run else ((), ())
    )
    return Split.for_scoring(catalogue, samples, skipped, forget=forget, seen=seen)
