"""The CSV file of a scan: it grows as the scan goes, and a later scan reuses the rows that are still true."""

import csv
import io
import re
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock
from pydantic import ValidationError

from ovdu.errors import OvduError
from ovdu.evaluation.metrics import Figures
from ovdu.files import as_cell, leftovers, remove, staged
from ovdu.runs.folder import writing_to

_WORK_PER_SAVE = 20
"""The next save waits this many times as long as the last one took, so saving takes little of a scan."""
_MODEL = re.compile(r"m[0-9a-f]{12}")


class ScannedPicture(Figures):
    path: str
    drift: float
    """1 − the cosine between the base model's embedding and the edited model's."""
    forgotten: bool
    gate: str | None = None
    """The one that fired."""
    blanked: float
    """The share of the picture that is blank."""
    sha256: str
    """Of the file that was scanned."""


_COLUMNS = (*ScannedPicture.model_fields, "model")
_Row = dict[str, str]


@dataclass
class ScanFile:
    """One row for each picture. It is replaced whole, under a lock, so several shards may share it."""

    path: Path
    model: str
    _unsaved: list[ScannedPicture] = field(default_factory=list)
    _save_at: float = 0

    def pictures(self) -> dict[str, ScannedPicture | None]:
        """By path. None for a row that lacks a value, as an earlier release's do."""
        return {path: _picture(row) for path, row in self._read().items()}

    def add(self, pictures: Iterable[ScannedPicture]) -> None:
        self._unsaved += pictures
        if time.monotonic() >= self._save_at:
            self.save()

    def save(self, without: Collection[str] = ()) -> None:
        with writing_to(self.path.parent):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_name(f".{self.path.name}.lock")):
                started = time.monotonic()
                rows = {path: row for path, row in self._read().items() if path not in without}
                rows |= {each.path: _row(each) | {"model": self.model} for each in self._unsaved}
                remove(*leftovers(self.path.parent, self.path.name))
                with staged(self.path) as new, new.open("w", encoding="utf-8", newline="") as file:
                    writer = csv.DictWriter(file, _COLUMNS)
                    writer.writeheader()
                    writer.writerows(rows[path] for path in sorted(rows))
        self._unsaved.clear()
        self._save_at = started + _WORK_PER_SAVE * (time.monotonic() - started)

    def _read(self) -> dict[str, _Row]:
        """Any other file is refused, since it would be overwritten."""
        text = self.path.read_bytes().decode(errors="replace") if self.path.exists() else ""
        if ",".join(_COLUMNS).startswith(text):
            return {}
        reader = csv.DictReader(io.StringIO(text, newline=""), restval="")
        try:
            is_scan = {"path", "drift", "model"} <= set(reader.fieldnames or ()) <= set(_COLUMNS)
            rows = {row["path"]: row for row in reader if is_scan and _MODEL.fullmatch(row["model"])}
        except csv.Error:
            is_scan = False
        if not is_scan or any(row["model"] != self.model or None in row for row in rows.values()):
            raise OvduError(
                f"{self.path} is not a scan of this run, or was changed since. Choose another --out."
            )
        return rows


def _row(picture: ScannedPicture) -> _Row:
    return {
        name: as_cell(value) if isinstance(value, str) else "" if value is None else str(value).lower()
        for name, value in picture
    }


def _picture(row: _Row) -> ScannedPicture | None:
    try:
        return ScannedPicture.model_validate(
            {name: cell.removeprefix("'") for name, cell in row.items() if cell}
        )
    except ValidationError:
        return None
