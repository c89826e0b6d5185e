"""The `ovdu` command."""

import io
import signal
import sys
from typing import Any

import typer
from typer.core import TyperGroup

from ovdu.cli import audit, check, demo, entanglement, inspection, scoring, sweep, takedown, unlearn
from ovdu.cli.console import reporting
from ovdu.names import require_utf8


class _Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Any argument may end in a JSON file or a tokenizer, and neither takes another encoding."""
        with reporting():
            require_utf8(*map(str, args))
        return super().parse_args(ctx, args)


app = typer.Typer(
    cls=_Commands,
    help="Make a vision-language model forget a visual domain, and audit how deep the forgetting goes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("demo")(demo.demo)
app.command("unlearn")(unlearn.unlearn)
app.command("sort")(takedown.sort)
app.command("amend")(takedown.amend)
app.command("check", cls=check.ManyPaths)(check.check)
app.command("ask")(scoring.ask)
app.command("eval")(scoring.evaluate)
app.command("predict")(scoring.predict)
app.command("inspect")(inspection.inspect)
app.command("audit")(audit.audit)
app.command("scan")(scoring.scan)
app.command("export")(scoring.export)
app.command("plan")(sweep.plan)
app.command("sweep")(sweep.sweep)
app.command("report")(sweep.report)
app.command("entanglement")(entanglement.entanglement)
app.command("cache")(inspection.cache)


def main() -> None:
    # A scheduler's polite stop gets the same tidying up as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a terminal's code page may lack a character
            stream.reconfigure(errors="replace")
    app(prog_name="ovdu")
