"""MkDocs hooks that add the README and the changelog to the site, and generate the reference."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer
from mkdocs.structure.files import File, Files
from pydantic import BaseModel

from ovdu.cli.app import app
from ovdu.methods.registry import _BUILT_IN_MODULES, find_method
from ovdu.settings import RunSettings

Section = tuple[str, dict[str, str]]
"""A heading with its introduction, and a description for each name under it."""


def on_files(files: Files, config: Any) -> None:
    for source, page in (("README.md", "index.md"), ("CHANGELOG.md", "CHANGELOG.md")):
        text = (Path(config.docs_dir).parent / source).read_text("utf-8")
        files.append(File.generated(config, page, content=text.replace("](docs/", "](")))


def on_page_markdown(markdown: str, **_: Any) -> str:
    for marker, sections in (("<!-- commands -->", _commands), ("<!-- settings -->", _settings)):
        if marker in markdown:
            markdown = markdown.replace(marker, "\n\n".join(_without_repeats(sections())))
    return markdown


def _commands() -> Iterator[Section]:
    for name, command in typer.main.get_command(app).commands.items():
        context = typer.Context(command)
        usage = " ".join(["ovdu", name, *command.collect_usage_pieces(context)])
        records = filter(None, (param.get_help_record(context) for param in command.params))
        yield f"## {name}\n\n`{usage}`\n\n{command.help}", dict(records)


def _settings() -> Iterator[Section]:
    methods = {name: find_method(name).settings for name in _BUILT_IN_MODULES}
    for title, settings in {"Every run": RunSettings, **methods}.items():
        yield f"## {title}", dict(_setting(settings, name) for name in settings.model_fields)


def _setting(settings: type[BaseModel], name: str) -> tuple[str, str]:
    """A field that overrides another keeps the inherited description, unless it has its own."""
    fields = [each.model_fields.get(name) for each in settings.__mro__ if issubclass(each, BaseModel)]
    text = next((field.description for field in fields if field and field.description), "")
    field = settings.model_fields[name]
    if get_origin(field.annotation) is Literal:
        text += f" The choices are {', '.join(f'`{choice}`' for choice in get_args(field.annotation))}."
    return f"{name}={'none' if field.default is None else json.dumps(field.default)}", text


def _without_repeats(sections: Iterable[Section]) -> Iterator[str]:
    """Describe an entry only the first time that it appears, and after that just name it."""
    described: set[tuple[str, str]] = set()
    for heading, entries in sections:
        new = {name: text for name, text in entries.items() if (name, text) not in described}
        described |= entries.items()
        yield heading
        yield "\n".join(f"- `{name}` {' '.join(text.split())}" for name, text in new.items())
        if repeated := [f"`{name}`" for name in entries if name not in new]:
            yield f"As above: {', '.join(repeated)}."
