"""Single files of a model, and not waiting for a hub that cannot be reached."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants, get_session, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

_PATIENCE_SECONDS = 5


def model_file(name: str, file: str, revision: str | None = None) -> Path | None:
    """In a folder or on the hub. None where the model has no such file."""
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except EntryNotFoundError:
        return None


@contextmanager
def offline_if_unreachable() -> Iterator[None]:
    """Ask once. The libraries would otherwise retry for each file, even of a model that is cached."""
    was_offline = constants.HF_HUB_OFFLINE
    try:
        get_session().head(constants.ENDPOINT, timeout=_PATIENCE_SECONDS)
    except Exception:  # each release of the hub's client has its own HTTP library
        constants.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline
