"""`ovdu check`."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Exit, Option
from typer.core import TyperCommand

import ovdu
from ovdu.cli import options
from ovdu.cli.console import print_json, reporting, say
from ovdu.config import MAX_LOST, MAX_MISSED

if TYPE_CHECKING:
    from ovdu.commands.checked_sets import CheckedSet

_FAILED = 1


class ManyPaths(TyperCommand):
    """Reads `--must-keep a b`, as a shell's pattern gives it, as `--must-keep a --must-keep b`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spread: list[str] = []
        has_model = args and not args[0].startswith("-")  # or else the last word may be MODEL
        for word in args:
            if (
                has_model
                and spread[-2:-1] in (["--must-forget"], ["--must-keep"])
                and not word.startswith("-")
            ):
                spread.append(spread[-2])
            spread.append(word)
        return super().parse_args(ctx, spread)


def check(
    context: Context,
    model: Annotated[str, Argument(metavar="MODEL", help="A run folder, or a checkpoint.")],
    must_forget: Annotated[
        list[str] | None,
        Option(metavar="PATH...", help="Pictures or folders that it must forget. Repeatable."),
    ] = None,
    must_keep: Annotated[
        list[str] | None, Option(metavar="PATH...", help="Pictures or folders that it must keep. Repeatable.")
    ] = None,
    again: Annotated[
        bool, Option("--again", help="Add the paths of the run's earlier checks, with their limits.")
    ] = False,
    base: Annotated[
        str | None, Option(metavar="MODEL", help="The model before any takedown, which a run knows.")
    ] = None,
    max_missed: Annotated[float, Option(metavar="PERCENT", help="Of each --must-forget PATH.")] = MAX_MISSED,
    max_lost: Annotated[float, Option(metavar="PERCENT", help="Of each --must-keep PATH.")] = MAX_LOST,
    out: Annotated[
        str | None, Option(metavar="DIR", help="A folder for check.html. Default: the run's.")
    ] = None,
    no_pictures: Annotated[bool, Option("--no-pictures", help="Leave pictures out of check.html.")] = False,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Pass or fail the checkpoint that ships, on your own pictures. Exits with 1 on a fail."""
    with reporting():
        result = ovdu.check(**options.typed(context, "no_pictures"), page_pictures=not no_pictures)
    if as_json:
        print_json(result)
    else:
        say(f"{'PASS' if result.passed else 'FAIL'}. {result.summary}")
        if result.commands:
            say(f"To mend it: {result.commands[0]}\nThen: {result.commands[1]}")
        say(f"\n{result.answer.text}\n" if result.answer else "")
        for each in result.sets:
            _print_set(each)
        say(f"Page: {result.page}" if result.page else "For a page of the wrong pictures, add --out DIR.")
    if not result.passed:
        raise Exit(_FAILED)


def _print_set(checked: "CheckedSet") -> None:
    counts = f"{checked.wrong} of {checked.pictures} {'missed' if checked.side == 'forget' else 'lost'}"
    say(f"{'pass' if checked.passed else 'FAIL'}  {checked.path}: {counts}")
    for each in checked.unreadable:
        say(f"      cannot read {each.path}: {each.reason}")
