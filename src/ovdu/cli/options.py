"""Arguments that several commands share, and how what was typed becomes a function's keywords."""

import contextlib
import tomllib
from typing import Annotated, Any

from typer import Argument, Context, Option

from ovdu.config import (
    DEFAULT_MODEL,
    DEFAULT_UNLIKE,
    Settings,
    SplitSettings,
    parse_names,
    setting_key,
    unset_if_none,
)
from ovdu.errors import OvduError

_DATA = "Data"
_LISTS_OF_NAMES = ("forget", "seen", "checks", "labels", "describe", "unlike")


def setting(owner: type[Settings], name: str, metavar: str | None = None, panel: str | None = None) -> Any:
    """The flag of a setting, which has its description and default from where it is declared."""
    field = owner.model_fields[name]
    default = f" Default: {field.default}." if field.default or field.annotation is int else ""
    flag = f"--{name.replace('_', '-')}"
    return Option(flag, metavar=metavar, help=f"{field.description}{default}", rich_help_panel=panel)


def _of_data(flag: str, metavar: str | None, description: str) -> Any:
    return Option(flag, metavar=metavar, help=description, rich_help_panel=_DATA)


Data = Annotated[
    str | None,
    Argument(
        metavar="DATA", help="A folder, manifest, list file, Parquet file, hub data set or benchmark name."
    ),
]
MovedData = Annotated[
    str | None, Argument(metavar="[DATA]", help="Where the run's data is now, if it has moved.")
]
Model = Annotated[
    str,
    Argument(metavar="MODEL", help="A hub id, a checkpoint or run folder, or open_clip:ARCHITECTURE/TAG."),
]
Run = Annotated[str, Argument(metavar="RUN", help="A run folder.")]

Domains = Annotated[
    list[str] | None,
    _of_data("--domain", "NAME=FOLDER", "In place of DATA, repeated: a domain, without classes."),
]
Layout = Annotated[
    str | None,
    _of_data(
        "--layout", None, "What each level of folders holds, as in domain/class or domain/*/split/class."
    ),
]
ClassNames = Annotated[str | None, _of_data("--class-names", "FILE", "How classes read in prompts.")]
Columns = Annotated[list[str] | None, _of_data("--column", "ROLE=NAME", "The table's column for a role.")]
Templates = Annotated[
    list[str] | None,
    Option("--template", help="A prompt such as 'a photo of a {}.', or @FILE. Repeat it to ensemble."),
]
Forget = Annotated[list[str] | None, setting(SplitSettings, "forget", "NAME[,NAME]")]
Unlike = Annotated[
    list[str] | None, Option(metavar="WORDS[,WORDS]", help=f"What the others are. Default: {DEFAULT_UNLIKE}.")
]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Send the work to this Dask scheduler.")]
Shard = Annotated[str | None, Option(metavar="I/N", help="Do the I-th of N shares, as in a Slurm array.")]
ModelOption = Annotated[
    str | None, Option("--model", metavar="MODEL", help=f"The model. Default: {DEFAULT_MODEL}.")
]
Base = Annotated[str | None, Option("--base", metavar="MODEL", help="The base model, if it has moved.")]
TestPerCell = Annotated[
    str | None,
    Option("--test-per-cell", metavar="N|all", help="Test pictures for each class in each domain."),
]
Seed = Annotated[int | None, setting(SplitSettings, "seed")]
Device = Annotated[
    str | None, Option("--device", help="cpu, cuda, cuda:1 or mps. Default: the best present.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON value.")]


def typed(context: Context, *own: str) -> dict[str, Any]:
    """The parameters that the user typed, so that the library's defaults hold for the rest.

    A parameter has the name of its keyword. Those named in `own` stay with the command, as `--json` does.
    """
    values = {
        key: value
        for key, value in context.params.items()
        if key not in (*own, "as_json") and value is not False and value not in (None, (), [])
    }
    for key in values.keys() & _LISTS_OF_NAMES:
        values[key] = [name for item in values[key] for name in parse_names(item)]
    if "columns" in values:
        values["columns"] = pairs("--column", values["columns"])
    if "domains" in values:
        if "data" in values:
            raise OvduError("Give either DATA or --domain NAME=FOLDER for each domain, but not both.")
        values["data"] = pairs("--domain", values.pop("domains"))
    return values


def pairs(flag: str, items: list[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for item in items or ():
        key, equals, value = (part.strip() for part in item.partition("="))
        if not (key and equals and value):
            raise OvduError(f"{flag} takes NAME=VALUE, not '{item}'.")
        if key in found:
            raise OvduError(f"{flag} gives '{key}' twice. Keep one.")
        found[key] = value
    return found


def settings(items: list[str] | None) -> dict[str, Any]:
    """`--set`. A value stays text for its setting to read, unless it is `none` or a TOML list or table."""

    def parse(value: str) -> Any:
        if value[0] in "[{":
            with contextlib.suppress(tomllib.TOMLDecodeError):
                return tomllib.loads(f"x = {value}")["x"]
        return unset_if_none(value)

    return {setting_key(key): parse(value) for key, value in pairs("--set", items).items()}
