"""A model's files, in a folder of its own or in the hub's cache. Everything is loaded from a folder."""

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

SETTINGS = ("*.json", "*.txt", "*.model", "*.jinja")
"""The small files: configurations, the tokenizer and the chat template. No code is among them."""


def folder_of(name: str, revision: str | None = None, files: Sequence[str] = SETTINGS) -> Path:
    """A folder with those of `files` which the model has. In the hub's cache, its name is the commit."""
    if Path(name).is_dir():
        return Path(name)
    try:
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=[*files], ignore_patterns="*/*")
        )
    except LocalEntryNotFoundError:  # no network, but what another program left in the cache may be enough
        return Path(snapshot_download(name, revision=revision, allow_patterns=[], local_files_only=True))


def model_file(name: str, file: str, revision: str | None = None) -> Path | None:
    """None where the model has no such file."""
    path = folder_of(name, revision, [file]) / file
    return path if path.is_file() else None
