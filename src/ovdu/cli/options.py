"""Arguments that several commands share."""

import contextlib
import tomllib
from typing import Annotated, Any

from typer import Argument, Option

from ovdu.errors import OvduError

_DATA = "Data"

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
    Option(
        "--domain",
        metavar="NAME=FOLDER",
        help="In place of DATA, repeated: a domain, without classes.",
        rich_help_panel=_DATA,
    ),
]
Layout = Annotated[
    str | None,
    Option("--layout", help="What the folder levels hold, where that is ambiguous.", rich_help_panel=_DATA),
]
ClassNames = Annotated[
    str | None,
    Option("--class-names", metavar="FILE", help="How classes read in prompts.", rich_help_panel=_DATA),
]
Columns = Annotated[
    list[str] | None,
    Option("--column", metavar="ROLE=NAME", help="The table's column for a role.", rich_help_panel=_DATA),
]
Templates = Annotated[
    list[str] | None,
    Option("--template", help="A prompt such as 'a photo of a {}.', or @FILE. Repeat it to ensemble."),
]
Forget = Annotated[list[str] | None, Option("--forget", metavar="NAME[,NAME]", help="The domains to forget.")]
ModelOption = Annotated[
    str | None, Option("--model", metavar="MODEL", help="The model. Default: google/siglip-base-patch16-224.")
]
Base = Annotated[str | None, Option("--base", metavar="MODEL", help="The base model, if it has moved.")]
TestPerCell = Annotated[
    str | None,
    Option("--test-per-cell", metavar="N|all", help="Test pictures for each class in each domain."),
]
Seed = Annotated[int | None, Option("--seed", help="Decides every random choice. Default: 0.")]
Device = Annotated[
    str | None, Option("--device", help="cpu, cuda, cuda:1 or mps. Default: the best present.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON value.")]


def given(**values: Any) -> dict[str, Any]:
    """The options that the user typed, so that the library's own defaults hold for the rest."""
    return {key: value for key, value in values.items() if value is not None}


def names(items: list[str] | None) -> list[str] | None:
    """A repeated option, each of which is `a,b` or `@FILE`."""
    from ovdu.config import parse_names

    return [name for item in items for name in parse_names(item)] if items else None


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


def data_options(
    data: str | None,
    domains: list[str] | None,
    layout: str | None,
    class_names: str | None,
    columns: list[str] | None,
) -> dict[str, Any]:
    if data and domains:
        raise OvduError("Give either DATA or --domain NAME=FOLDER for each domain, but not both.")
    options = given(layout=layout, class_names=class_names, columns=pairs("--column", columns) or None)
    return {"data": data or pairs("--domain", domains) or None, **options}


def settings(items: list[str] | None) -> dict[str, Any]:
    """`--set`. A value stays text for its setting to read, unless it is `none` or a TOML list or table."""
    from ovdu.config import setting_key, unset_if_none

    def parse(value: str) -> Any:
        if value[0] in "[{":
            with contextlib.suppress(tomllib.TOMLDecodeError):
                return tomllib.loads(f"x = {value}")["x"]
        return unset_if_none(value)

    return {setting_key(key): parse(value) for key, value in pairs("--set", items).items()}
