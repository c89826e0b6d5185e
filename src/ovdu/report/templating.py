"""The packaged templates. A user's text passes through an escape that suits the format."""

import re
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from ovdu.names import short_name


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


def render(template: str, **values: Any) -> str:
    return _environment.get_template(template).render(**values)
