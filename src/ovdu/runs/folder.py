"""The run folder on disk, which is always either complete or clearly unfinished.

`run.json` is what makes a folder a run. It appears last, when the `UNFINISHED` note is renamed to it.
"""

import contextlib
import errno
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from ovdu.errors import OvduError
from ovdu.files import leftovers, remove, write_json
from ovdu.runs.record import RunRecord

RECORD = "run.json"
EDIT = "edit.safetensors"
CHECKPOINT = "model"
LEDGER = "ovdu.ledger"
CLASSIFIER = "classifier.npz"
PAGE = "report.html"
EVIDENCE = "evidence"
MANIFEST = "manifest.csv"
REVIEW = "review.html"
UNFINISHED = "UNFINISHED"
LOCK = ".lock"

_NOTE = "This run has not finished. Run the same command again to finish it.\n"
_DESKTOP_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")
_FULL = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "not enough space on the disk")
_PAGE_HEAD_BYTES = 2048


def is_run(folder: Path) -> bool:
    """Whether the folder holds a run, finished or not."""
    return (folder / RECORD).is_file() or (folder / UNFINISHED).is_file()


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Explain a full disk or a folder that cannot be written."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        if isinstance(error, PermissionError):
            remedy = "Check its permissions, or choose"
        else:  # safetensors gives no error number, so a full disk is recognised by the message
            remedy = "Free some space, or choose" if any(each in cause for each in _FULL) else "Choose"
        raise OvduError(f"Cannot write to {folder}: {cause}. {remedy} another folder.") from error


@contextlib.contextmanager
def locked(folder: Path, name: str = LOCK, *, wait: float = 0) -> Iterator[None]:
    """One writer at a time. The system releases the lock of a process that was killed."""
    lock = FileLock(folder / name, timeout=wait)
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
            (folder / name).unlink()
        lock.release()


@contextlib.contextmanager
def held(folder: Path, lock: str = LOCK) -> Iterator[None]:
    """Make and lock a folder, so that two commands never share it. A new one is removed if it stays empty."""
    with writing_to(folder):
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
    try:
        with locked(folder, lock):
            yield
    finally:
        if is_new:
            with contextlib.suppress(OSError):  # it is not empty
                folder.rmdir()


@contextlib.contextmanager
def claimed(folder: Path, given: Iterable[str | Path] = ()) -> Iterator[None]:
    """Hold a new, empty or unfinished folder for one run. A run that fails takes its files away again.

    `given` are the paths that the run reads. They are never removed, nor is a manifest that was corrected.
    """
    inputs = [Path(os.path.realpath(os.path.expanduser(each))) for each in given]  # noqa: PTH111  never raises
    with writing_to(folder):
        require_free(folder)
    with held(folder):
        require_free(folder)
        spared = _spared(folder, inputs)
        try:
            with writing_to(folder):
                (folder / UNFINISHED).write_text(_NOTE)
                remove(*set(_own_files(folder)) - spared)
            yield
        finally:
            if not (folder / RECORD).exists():
                spared |= set() if is_as_sorted(folder) else {folder / MANIFEST, folder / REVIEW}
                remove(*set(_own_files(folder)) - spared, *([] if spared else [folder / UNFINISHED]))


def _spared(folder: Path, inputs: list[Path]) -> set[Path]:
    """The manifest and its page, if the run reads them. Refuses a folder where anything else must stay."""
    read = {
        path for path in _own_files(folder) if any(each.is_relative_to(path.resolve()) for each in inputs)
    }
    if others := read - {folder / MANIFEST}:
        raise OvduError(f"The run reads {min(others)}, and would also replace it. Choose another --out.")
    if not read and not is_as_sorted(folder):
        raise OvduError(
            f"{folder / MANIFEST} was changed after it was written, and this run would lose that. "
            "Give it as DATA, or choose another --out."
        )
    return {folder / MANIFEST, folder / REVIEW} if read else set()


def is_as_sorted(folder: Path) -> bool:
    """Whether the manifest is still as `sort` wrote it, judged by the hash in its page."""
    manifest, page = folder / MANIFEST, folder / REVIEW
    if not page.is_file():
        return not manifest.exists()
    digest = hashlib.sha256(manifest.read_bytes()).hexdigest() if manifest.is_file() else ""
    with page.open("rb") as file:
        return f'name="manifest-sha256" content="{digest}'.encode() in file.read(_PAGE_HEAD_BYTES)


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
    allowed = {*own, LOCK, *_DESKTOP_LITTER}
    if others := sorted(path.name for path in folder.glob("*") if path.name not in allowed):
        raise OvduError(
            f"{folder} holds other files, such as {others[0]}. Give a new or empty folder as --out."
        )


def require_writable(folder: Path) -> None:
    """Check that the folder could be written, without making it."""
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
    names = EDIT, LEDGER, CLASSIFIER, CHECKPOINT, PAGE, EVIDENCE, MANIFEST, REVIEW
    return [*(folder / name for name in names), *leftovers(folder)]
