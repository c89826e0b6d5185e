"""Reading the text files that users bring, and writing files whole or not at all."""

import errno
import glob
import io
import json
import os
import re
import shutil
import tomllib
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from ovdu.errors import OvduError

MAX_SETTINGS_BYTES = 4 * 2**20

_HEAD_BYTES = 256
_PLACEHOLDERS = {
    rb"version https://(git-lfs|hawser)": "a Git LFS pointer; `git lfs pull` fetches the real file",
    rb"(\.\./)*(\.git)?/annex/objects/": "a git-annex pointer; `git annex get` fetches the real file",
    rb"(?i)\s*<(!doctype )?html": "a web page that was saved in place of the real file",
}


def placeholder(content: bytes | Path) -> str | None:
    """A description of the file if it is a stand-in for the real one, such as a Git LFS pointer."""
    if isinstance(content, Path):
        with content.open("rb") as file:
            content = file.read(_HEAD_BYTES)
    return next((what for start, what in _PLACEHOLDERS.items() if re.match(start, content)), None)


def refuse_placeholders(paths: Iterable[Path]) -> None:
    for path in filter(Path.is_file, paths):
        if what := placeholder(path):
            raise OvduError(f"{path} is {what}.")


def decode_text(data: bytes, *, errors: str = "strict", newline: str | None = None) -> str:
    """UTF-8, or the UTF-16 that Excel and PowerShell save. A code page cannot be told from its bytes."""
    return io.StringIO(data.decode(json.detect_encoding(data), errors), newline).read()


def read_text(path: Path, *, max_bytes: int = MAX_SETTINGS_BYTES, newline: str | None = None) -> str:
    try:
        if path.stat().st_size > max_bytes:
            raise OvduError(f"{path} is over the limit of {max_bytes // 2**20} MB for such a file.")
        refuse_placeholders([path])
        return decode_text(path.read_bytes(), newline=newline)
    except UnicodeDecodeError as error:
        raise OvduError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except OSError as error:
        raise OvduError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_lines(path: Path) -> list[str]:
    """The non-empty lines of a file, with single plain spaces between their words."""
    lines = [" ".join(line.split()) for line in read_text(path).splitlines() if line.strip()]
    if not lines:
        raise OvduError(f"{path} is empty. Write one entry a line.")
    return lines


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise OvduError(f"{path} is not valid TOML: {error}.") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path, max_bytes=2**30))
    except json.JSONDecodeError as error:
        raise OvduError(f"{path} is damaged or is not JSON: {error}.") from error


def require_known_version(path: Path, found: object, supported: int) -> None:
    """Refuse a stored file whose format version this release cannot read."""
    if not str(found).isdecimal():
        raise OvduError(f"{path} has no format version, so ovdu did not write it. Check the path.")
    if int(str(found)) > supported:
        raise OvduError(
            f"{path} has format version {found}, newer than the {supported} that this ovdu reads. "
            "Upgrade ovdu."
        )


@contextmanager
def staged(target: Path, *, durable: bool = True) -> Iterator[Path]:
    """Write atomically: yield a hidden path for a file or folder, and rename it to `target` at the end.

    If the writer is killed, readers see either the old version or the complete new one. With `durable`, that
    holds after a power cut too. A file may replace an existing one, but a folder must be new.
    """
    target = target.resolve() if target.is_symlink() else target  # the link stays, and leads to the new one
    new = partial_path(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield new
        if durable:
            flush(new)
        new.replace(target)
    finally:
        remove(new)


def partial_path(target: Path) -> Path:
    return target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")


def leftovers(folder: Path, name: str | None = None) -> list[Path]:
    """The partial files that killed writers left in `folder`, for the target `name` or for any target."""
    return list(folder.glob(f".{glob.escape(name) if name else '*'}.*.partial"))


def flush(path: Path) -> None:
    """Wait until a file, or each file under a folder, is on the disk."""
    for each in filter(Path.is_file, (path, *path.rglob("*"))):
        with each.open("r+b") as file:
            try:
                os.fsync(file.fileno())
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # no fsync here
                    raise


def remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def write_together(files: Mapping[Path, str | bytes]) -> None:
    """None of the files appears until all are written."""
    with ExitStack() as stack:
        for path, content in files.items():
            data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
            stack.enter_context(staged(path)).write_bytes(data)


def write_atomically(path: Path, content: str | bytes) -> None:
    write_together({path: content})


def as_cell(text: str) -> str:
    """Escape text for a CSV file, so that no spreadsheet takes it for a formula."""
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) or text[:1] in tuple("\t\r") else text


def as_json(value: Any) -> str:
    """Serialise plain values, dataclasses and pydantic models. NaN and infinity become null."""
    return json.dumps(to_jsonable_python(value, inf_nan_mode="null"), indent=1, allow_nan=False) + "\n"


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, as_json(value))
