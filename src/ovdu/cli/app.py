"""The `ovdu` command: a Typer app, built from the classes of `commands/arguments.py`."""

import inspect
import io
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import MISSING, fields
from typing import Annotated, Any, NamedTuple, get_type_hints

import typer
from typer.core import TyperCommand, TyperGroup

from ovdu.cli import audit, commands
from ovdu.cli.console import reporting
from ovdu.commands import arguments
from ovdu.commands.arguments import Flag
from ovdu.config import parse_names
from ovdu.errors import OvduError
from ovdu.names import require_utf8

_DOMAINS = Flag(
    "NAME=FOLDER", "Give a domain without classes, in place of DATA.", "pairs", "--domain", "Data"
)


class _Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Any argument may end up in a JSON file or a tokenizer, and both take UTF-8 alone."""
        with reporting():
            require_utf8(*map(str, args))
        return super().parse_args(ctx, args)


class _ManyPaths(TyperCommand):
    """Reads `--must-keep a b`, which a shell's pattern expands to, as `--must-keep a --must-keep b`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spread: list[str] = []
        has_model = args and not args[0].startswith("-")  # otherwise the last word may be MODEL
        for word in args:
            follows_a_path = spread[-2:-1] in (["--must-forget"], ["--must-keep"])
            if has_model and follows_a_path and not word.startswith("-"):
                spread.append(spread[-2])
            spread.append(word)
        return super().parse_args(ctx, spread)


app = typer.Typer(
    cls=_Commands,
    help="Make a vision-language model forget a visual domain, and audit how deep the forgetting goes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class _Argument(NamedTuple):
    flag: Flag
    default: Any
    is_positional: bool


def _add(name: str, declared: Any, run: Callable[..., None], cls: type[TyperCommand] | None = None) -> None:
    """Add a command with the flags of the class `declared`, and with any that `run` has of its own.

    `run` first gets the arguments that the user typed, so that the class's defaults hold for the rest.
    """
    flags = dict(_declared_arguments(declared))

    def command(**values: Any) -> None:
        with reporting():
            typed = {key: value for key in flags if (value := values.pop(key)) not in (None, False, [])}
            given = {key: _read(flags[key], value) for key, value in typed.items()}
            if "domains" in given:
                if "data" in given:
                    raise OvduError("Give either DATA or --domain NAME=FOLDER for each domain, but not both.")
                given["data"] = given.pop("domains")
        run(given, **values)

    _, *own = inspect.signature(run).parameters.values()
    generated = [_parameter(key, each) for key, each in flags.items()]
    parameters = [*generated, *(each.replace(kind=each.KEYWORD_ONLY) for each in own)]
    vars(command)["__signature__"] = inspect.Signature(parameters)
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    app.command(name, cls=cls, help=declared.__doc__)(command)


def _declared_arguments(declared: Any) -> Iterator[tuple[str, _Argument]]:
    hints = get_type_hints(declared, include_extras=True)
    for field in fields(declared):
        flag = next(each for each in hints[field.name].__metadata__ if isinstance(each, Flag))
        is_positional = not (field.kw_only or flag.name)
        named = flag._replace(name=flag.name or f"--{field.name.replace('_', '-')}")
        yield field.name, _Argument(named, field.default, is_positional)
    if issubclass(declared, arguments.DataOptions):
        yield "domains", _Argument(_DOMAINS, None, is_positional=False)


def _parameter(name: str, argument: _Argument) -> inspect.Parameter:
    """Every value is taken as text, since the class of arguments converts and validates it."""
    flag, default, is_positional = argument
    text = flag.help + " It is repeatable." * (flag.many in ("values", "pairs") and not is_positional)
    if flag.metavar and default not in (MISSING, None, ()):
        text += f" The default is {str(default).removesuffix('.')}."
    if is_positional:
        info = typer.Argument(metavar=flag.metavar, help=text)
    else:
        info = typer.Option(flag.name, metavar=flag.metavar, help=text, rich_help_panel=flag.panel)
    kind = bool if not flag.metavar else list[str] | None if flag.many else str | None
    untyped = inspect.Parameter.empty if default is MISSING else None if flag.metavar else False
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=untyped, annotation=Annotated[kind, info]
    )


def _read(argument: _Argument, typed: Any) -> Any:
    """The value for the public function, from the words that were typed."""
    flag, default, _ = argument
    if not flag.metavar:
        return not default
    if flag.many == "names":
        return [name for item in typed for name in parse_names(item)]
    if flag.many != "pairs":
        return typed
    pairs: dict[str, str] = {}
    for item in typed:
        key, equals, value = (part.strip() for part in item.partition("="))
        if not (key and equals and value):
            raise OvduError(f"{flag.name} takes NAME=VALUE, not '{item}'.")
        if key in pairs:
            raise OvduError(f"{flag.name} gives '{key}' twice. Keep one.")
        pairs[key] = value
    return pairs


_add("demo", arguments.Demo, commands.demo)
_add("unlearn", arguments.Unlearn, commands.unlearn)
_add("sort", arguments.Sort, commands.sort)
_add("amend", arguments.Amend, commands.amend)
_add("check", arguments.Check, commands.check, _ManyPaths)
_add("ask", arguments.Ask, commands.ask)
_add("eval", arguments.Evaluate, commands.evaluate)
_add("predict", arguments.Predict, commands.predict)
_add("inspect", arguments.Inspect, commands.inspect)
_add("audit", arguments.Audit, audit.audit)
_add("scan", arguments.Scan, commands.scan)
_add("export", arguments.Export, commands.export)
app.command("plan")(commands.plan)
_add("sweep", arguments.Sweep, commands.sweep)
_add("report", arguments.Report, commands.report)
_add("entanglement", arguments.Entanglement, commands.entanglement)
app.command("cache")(commands.cache)


def main() -> None:
    # A scheduler's SIGTERM gets the same clean-up as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a terminal's code page may lack a character
            stream.reconfigure(errors="replace")
    app(prog_name="ovdu")
