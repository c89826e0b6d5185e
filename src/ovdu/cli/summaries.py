"""The short tables that commands end with."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ovdu.cli.console import print_list, print_table, say
from ovdu.report.templating import figure

if TYPE_CHECKING:
    from ovdu.evaluation.metrics import ErrorRates, Scores
    from ovdu.evaluation.verdict import PlainAnswer
    from ovdu.runs.run import Run

_TITLES = {"forget_accuracy": "Forget accuracy (F)", "retain_accuracy": "Retain accuracy (R)", "hm": "HM"}


def print_scores(columns: Mapping[str, "Scores"]) -> None:
    print_table(("", *columns), score_rows(columns.values()))


def score_rows(columns: Iterable["Scores"]) -> Iterator[tuple[str, ...]]:
    """A column for each model. All were scored on the same pictures, so they have the same rows."""
    for row in zip(*map(_rows, columns), strict=True):
        yield row[0][0], *(figure(value) for _, value in row)


def _rows(scores: "Scores") -> Iterator[tuple[str, float | None]]:
    if scores.forget_accuracy is None:
        yield "Accuracy", scores.accuracy
    else:
        for key, title in _TITLES.items():
            yield title, getattr(scores, key)
            if scores.unseen.hm is not None:
                yield "  seen classes", getattr(scores.seen, key)
                yield "  unseen classes", getattr(scores.unseen, key)
    if len(scores.by_domain) > 1:
        yield from ((f"Accuracy on {domain}", value) for domain, value in scores.by_domain.items())


def print_drift(drift: "ErrorRates") -> None:
    say(f"Missed: {drift.missed} of {drift.forget_pictures} pictures.")
    say(f"Lost: {drift.lost} of {drift.retain_pictures} pictures.")
    say(f"At 95% confidence, at most {drift.false_alarms_upper_bound:.1f}% of such pictures are lost.")
    say(f"Drift: retained embeddings keep a median cosine of {drift.retain_median_cosine:.4f} to the base.")


def run_json(run: "Run") -> dict[str, Any]:
    """Without the lists of pictures, which `run.json` keeps."""
    lists = {"split", "kept_pictures", "also_fitted", "data_notes", "mistakes", "trained"}
    return run.model_dump(mode="json", exclude=lists) | {"answer": run.answer}


def print_answer(answer: "PlainAnswer") -> None:
    say(answer.text)
    if command := next(filter(None, (each.command for each in answer.permissions.values())), None):
        say(f"Next: {command}")
    say("")


def print_run(run: "Run") -> None:
    print_answer(run.answer)
    seen = (
        f", having seen {len(run.seen_classes)} of {len(run.split.classes)} classes"
        if run.split.classes
        else ""
    )
    if not run.is_lifted:
        say(f"Forgetting {', '.join(run.split.forget)} with {run.settings.method}{seen}:")
    if run.after.accuracy is not None:
        print_scores({"Before": run.before, "After": run.after})
    for general in run.general:
        say(f"General accuracy on {general.data}: {general.before:.1f} before, {general.after:.1f} after.")
    if run.gates:
        say(f"Gates: {', '.join(gate.name for gate in run.gates)}")
    if run.amended or run.changed_sides:
        sides = {"forget": "now forgotten", "retain": "no longer forgotten"}
        print_list("Changed sides", (f"{each.path}: {sides[each.side]}" for each in run.changed_sides))
    say(f"Run folder: {run.folder}")
