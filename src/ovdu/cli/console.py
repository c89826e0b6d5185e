"""Results go to standard output, and progress and warnings to standard error. No text is read as markup."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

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

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 10
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LINES_SHOWN = 20
_USAGE_ERROR = 2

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
    """A log file cannot show a bar, so it gets a line now and then."""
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
    """A file's name or a model's answer may hold what would steer a terminal."""
    return printable(_CONTROL.sub("?", text))


def say(text: str) -> None:
    out.print(_plain(text), soft_wrap=True)


def print_skipped(skipped: Sequence[Skipped]) -> None:
    """All of them, for a command that gives a line to each picture too."""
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
