"""Rendering the packaged templates, with a user's text escaped and their private paths removed."""

import re
from collections.abc import Mapping
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from ovdu.names import short_name

_FOLDERS = re.compile(
    r"""(?<![\w/\\.>])(?:[A-Za-z]:|\\)?[/\\]       # a root
    (?:(?!\s)(?:(?![,:]\s)[^/\\\n])+(?<!\s)[/\\])+  # folders, whose names may hold spaces""",
    re.VERBOSE,
)
_LIST_OF_NAMES = re.compile(r"(?<=\d\)): .*", re.DOTALL)
_LONGEST_VALUE = 300


def without_folders(text: str) -> str:
    """Each absolute path in a message, cut down to its last name."""
    return _FOLDERS.sub("", text)


def without_names(warning: str) -> str:
    """Cut the file names from a warning such as `Skipped pictures (3): a.jpg, ...`, and keep the count."""
    return _LIST_OF_NAMES.sub(".", warning)


def readable(value: Any) -> str:
    """Any JSON value as one short line of text."""
    if isinstance(value, Mapping):
        text = ", ".join(f"{readable(key)} = {_nested(item)}" for key, item in value.items())
    elif isinstance(value, list | tuple):
        text = ", ".join(map(_nested, value[:_LONGEST_VALUE]))
    elif isinstance(value, float):
        text = f"{value:g}"
    elif isinstance(value, str):
        text = without_folders(value)
    else:
        text = "" if value is None else str(value).lower()
    return (text[:_LONGEST_VALUE] + "…" if len(text) > _LONGEST_VALUE else text) or "–"


def _nested(value: Any) -> str:
    return f"({readable(value)})" if isinstance(value, Mapping | list | tuple) else readable(value)


def figure(value: float | None, digits: int = 1) -> str:
    return "–" if value is None else f"{value:.{digits}f}"


def markdown_text(text: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|#&~$])", r"\\\1", " ".join(str(text).split()))


_environment = Environment(
    loader=PackageLoader("ovdu.report"),
    autoescape=select_autoescape(["html"]),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_environment.filters |= {"figure": figure, "markdown": markdown_text, "short_name": short_name}
_environment.globals |= {"readable": readable, "without_folders": without_folders}


def render(template: str, **values: Any) -> str:
    return _environment.get_template(template).render(**values)
