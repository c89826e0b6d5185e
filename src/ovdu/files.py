"""Reading the text files that users bring, and writing files whole or not at all."""

import json
import os
import tomllib
import uuid
from pathlib import Path
from typing import Any

from ovdu.errors import OvduError

MAX_SETTINGS_BYTES = 4 * 2**20


def read_text(path: Path, *, max_bytes: int = MAX_SETTINGS_BYTES) -> str:
    try:
        if path.stat().st_size > max_bytes:
            raise OvduError(f"{path} is over the limit of {max_bytes // 2**20} MB for such a file.")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise OvduError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except OSError as error:
        raise OvduError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if "\0" in text:
        raise OvduError(f"{path} is not UTF-8 text (it holds NUL bytes). Save it as UTF-8.")
    return text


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


def write_atomically(path: Path, content: str | bytes) -> None:
    """A reader sees the old file or the whole new one, whenever the writer dies."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=1, allow_nan=False) + "\n")
