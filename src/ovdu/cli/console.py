"""Results go to standard output, and progress and warnings to standard error. No text is read as markup."""

import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

from ovdu.data.catalogue import Skipped
from ovdu.errors import OvduError
from ovdu.files import as_json
from ovdu.names import printable
from ovdu.progress import Listener, listening
from ovdu.report.templating import figure

if TYPE_CHECKING:
    from ovdu.evaluation.metrics import ErrorRates, Scores
    from ovdu.evaluation.verdict import PlainAnswer
    from ovdu.runs.run import Run

T = TypeVar("T")
Given = dict[str, Any]
"""The arguments that the user typed, by the names that the public function has for them."""
Json = Annotated[bool, typer.Option("--json", help="Print one JSON value.")]

_SECONDS_BETWEEN_LINES = 10
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LINES_SHOWN = 20
FAILED, _USAGE_ERROR = 1, 2
"""The exit status after a failed check, audit or job, and after a user's mistake."""
_TITLES = {"forget_accuracy": "Forget accuracy (F)", "retain_accuracy": "Retain accuracy (R)", "hm": "HM"}

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


class _Terminal(Listener):
    def __init__(self, bars: Progress) -> None:
        self._bars = bars
        self._said: set[str] = set()

    def track(self, items: Iterable[T], description: str, total: int | None) -> Iterator[T]:
        if not err.is_terminal:
            yield from _with_lines(items, description, total)
            return
        task = self._bars.add_task(description, total=total, visible=total != 0)
        try:
            for item in items:
                yield item
                self._bars.advance(task)
        finally:
            self._bars.remove_task(task)

    def warn(self, message: str) -> None:
        self._tell(f"Warning: {message}", "yellow")

    def note(self, message: str) -> None:
        self._tell(f"Note: {message}", None)

    def _tell(self, line: str, style: str | None) -> None:
        if line not in self._said:
            self._said.add(line)
            err.print(_plain(line), style=style, soft_wrap=True)


def _with_lines(items: Iterable[T], description: str, total: int | None) -> Iterator[T]:
    """A log file cannot show a progress bar, so it gets a line every few seconds."""
    started = last_line = time.monotonic()
    if total is None:
        err.print(f"{description}...", soft_wrap=True)
    for done, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        if total and now - last_line > _SECONDS_BETWEEN_LINES:
            left = timedelta(seconds=round((now - started) / done * (total - done)))
            err.print(f"{description}: {done}/{total}, {left} left", soft_wrap=True)
            last_line = now


@contextmanager
def reporting() -> Iterator[None]:
    """Show progress and warnings, and turn a user's mistake into a message and exit status 2."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
    )
    bars = Progress(
        *columns, console=err, transient=True, redirect_stdout=out.is_terminal, disable=not err.is_terminal
    )
    try:
        with bars, listening(_Terminal(bars)):
            yield
    except (OvduError, OSError, UnicodeError) as error:
        err.print(_plain(f"Error: {error}"), style="red", soft_wrap=True)
        raise typer.Exit(_USAGE_ERROR) from error


def _plain(text: str) -> str:
    """Replace control characters, which a file's name or a model's answer could use to steer a terminal."""
    return printable(_CONTROL.sub("?", text))


def say(text: str) -> None:
    out.print(_plain(text), soft_wrap=True)


def print_skipped(skipped: Sequence[Skipped]) -> None:
    """List every skipped file, for the commands that also print a line for each picture."""
    if skipped:
        lines = (f"Skipped files: {len(skipped)}", *(f"  {each.path}: {each.reason}" for each in skipped))
        err.print(_plain("\n".join(lines)), style="yellow", soft_wrap=True)


def print_list(title: str, items: Iterable[str]) -> None:
    lines = list(items)
    say(f"{title}: {len(lines) or 'none'}")
    for line in lines[:_LINES_SHOWN]:
        say(f"  {line}")
    if len(lines) > _LINES_SHOWN:
        say(f"  and {len(lines) - _LINES_SHOWN} more, which --json lists")


def print_json(value: Any) -> None:
    typer.echo(as_json(value), nl=False)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The first column is a name, and the others are figures."""
    columns = (
        Column(_plain(header), justify="right" if place else "left", overflow="fold")
        for place, header in enumerate(headers)
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*map(_plain, row))
    out.print(table)


def print_scores(columns: Mapping[str, "Scores"]) -> None:
    """A column for each model. All were scored on the same pictures, so they have the same rows."""
    rows = zip(*map(_rows, columns.values()), strict=True)
    print_table(("", *columns), ((row[0][0], *(figure(value) for _, value in row)) for row in rows))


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
    """What `--json` prints of a run: its record and verdict, without the long lists of pictures."""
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
