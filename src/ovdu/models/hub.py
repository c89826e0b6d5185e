"""A model's files, in a folder of its own or in the hub's cache. Everything is loaded from a folder."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled

from ovdu.errors import refused_path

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
    except OSError as error:
        if not is_out_of_reach(error):
            raise
        # What another program has left in the cache may be enough.
        with suppress(LocalEntryNotFoundError):
            folder = Path(
                snapshot_download(name, revision=revision, allow_patterns=[], local_files_only=True)
            )
            if any(path for pattern in files for path in folder.glob(pattern)):
                return folder
        raise


def is_out_of_reach(error: OSError) -> bool:
    """Whether nothing can be downloaded here: there is no network, or the cache cannot be written."""
    return isinstance(error, LocalEntryNotFoundError | OfflineModeIsEnabled) or bool(refused_path(error))
