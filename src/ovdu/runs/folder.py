"""The run folder on disk: complete, or plainly unfinished.

`run.json` is what makes a folder a run. It comes into being last, by renaming the `UNFINISHED` note.
"""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from ovdu.errors import OvduError
from ovdu.files import leftovers, remove, write_json
from ovdu.models.ledger import LEDGER
from ovdu.runs.record import RunRecord

RECORD = "run.json"
EDIT = "edit.safetensors"
CHECKPOINT = "model"
HELD_OUT = "held-out.safetensors"
READINGS = "readings.safetensors"
PAGE = "report.html"
MANIFEST = "manifest.csv"
REVIEW = "review.html"
UNFINISHED = "UNFINISHED"

_LOCK = ".lock"
_NOTE = "This run has not finished. Run the same command again to finish it.\n"
_DESKTOP_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")


def is_run(folder: Path) -> bool:
    """Finished or not."""
    return (folder / RECORD).is_file() or (folder / UNFINISHED).is_file()


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Explain a full disk or a folder that cannot be written."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        remedy = "Check its permissions" if isinstance(error, PermissionError) else "Free some space"
        raise OvduError(f"Cannot write to {folder}: {cause}. {remedy}, or choose another folder.") from error


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One writer at a time. The system releases the lock of a process that was killed."""
    lock = FileLock(folder / _LOCK, timeout=0)
    with writing_to(folder):
        try:
            lock.acquire()
        except Timeout as error:
            raise OvduError(
                f"Another process is writing to {folder}. Wait for it, or choose another folder."
            ) from error
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            (folder / _LOCK).unlink()
        lock.release()


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold a new, empty or unfinished folder for one run. A run that fails takes its files away again."""
    with writing_to(folder):
        require_free(folder)
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
    try:
        with locked(folder):
            require_free(folder)
            try:
                with writing_to(folder):
                    (folder / UNFINISHED).write_text(_NOTE)
                    remove(*_own_files(folder))
                yield
            finally:
                if not (folder / RECORD).exists():
                    remove(*_own_files(folder), folder / UNFINISHED)
    finally:
        if is_new:
            with contextlib.suppress(OSError):  # it is not empty
                folder.rmdir()


def finish(folder: Path, record: RunRecord) -> None:
    write_json(folder / UNFINISHED, record)
    (folder / UNFINISHED).replace(folder / RECORD)


def require_free(folder: Path) -> None:
    if (folder / RECORD).exists():
        raise OvduError(
            f"{folder} already holds a finished run. Choose another --out, or remove that folder."
        )
    is_unfinished = (folder / UNFINISHED).exists()
    own = {UNFINISHED, *(path.name for path in _own_files(folder))} if is_unfinished else set()
    refuse_other_files(folder, own)


def refuse_other_files(folder: Path, own: set[str]) -> None:
    if folder.exists() and not folder.is_dir():
        raise OvduError(f"{folder} is a file. Give a new or empty folder as --out.")
    allowed = {*own, _LOCK, *_DESKTOP_LITTER}
    if others := sorted(path.name for path in folder.glob("*") if path.name not in allowed):
        raise OvduError(
            f"{folder} holds other files, such as {others[0]}. Give a new or empty folder as --out."
        )


def require_writable(folder: Path) -> None:
    """Without making it."""
    with writing_to(folder):
        tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.parents) if path.exists())).close()


def require_room(folder: Path, size: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < size:
        raise OvduError(
            f"{folder} has {free / 1e6:.0f} MB free, and this needs about {size / 1e6:.0f} MB. "
            "Free some space (ovdu cache --clear may help), or choose another folder."
        )


def _own_files(folder: Path) -> list[Path]:
    names = EDIT, HELD_OUT, READINGS, LEDGER, CHECKPOINT, PAGE, MANIFEST, REVIEW
    return [*(folder / name for name in names), *leftovers(folder)]
