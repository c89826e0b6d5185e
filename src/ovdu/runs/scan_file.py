"""The CSV file of a scan: it grows as the scan goes, and a scan that was killed goes on from it."""

import csv
import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from ovdu.errors import OvduError
from ovdu.files import as_cell
from ovdu.runs.folder import writing_to
from ovdu.scoring.metrics import Figures

_HEADER = b"path,drift,forgotten,gate,model\r\n"
_TAIL_BYTES = 2**16


class ScannedPicture(Figures):
    path: str
    drift: float
    """1 − the cosine between the base model's embedding and the edited model's."""
    forgotten: bool
    gate: str | None = None
    """The one that fired."""


@dataclass(frozen=True)
class ScanFile:
    """Several shards may share one. Each row ends in `model`, so that a torn row and a foreign one show."""

    path: Path
    model: str

    def rows(self) -> Iterator[ScannedPicture]:
        with self._opened() as file:
            for row in csv.DictReader(io.TextIOWrapper(file, "utf-8", "replace", newline="")):
                try:
                    gate = row["gate"].removeprefix("'") or None
                    yield ScannedPicture.model_validate(row | {"gate": gate})
                except (ValueError, AttributeError) as error:
                    raise self._foreign() from error

    def append(self, pictures: Iterable[ScannedPicture]) -> None:
        text = io.StringIO()
        csv.writer(text).writerows(
            (each.path, each.drift, str(each.forgotten).lower(), as_cell(each.gate or ""), self.model)
            for each in pictures
        )
        with self._opened() as file:
            file.write(text.getvalue().encode())

    @contextmanager
    def _opened(self) -> Iterator[io.BufferedRandom]:
        """Locked, with a header, and with whole rows alone."""
        with writing_to(self.path.parent):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_name(f".{self.path.name}.lock")), self.path.open("a+b") as file:
                file.seek(0)
                if not _HEADER.startswith(start := file.read(len(_HEADER))):
                    raise self._foreign()
                file.write(_HEADER[len(start) :])
                self._cut_torn_row(file)
                file.seek(0)
                yield file

    def _cut_torn_row(self, file: io.BufferedRandom) -> None:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(len(_HEADER), size - _TAIL_BYTES))
        torn = file.read().rpartition(f",{self.model}\r\n".encode())[2]
        if b"\r\n" in torn:
            raise self._foreign()
        file.truncate(size - len(torn))

    def _foreign(self) -> OvduError:
        return OvduError(
            f"{self.path} is not a scan of this run, or was changed since. Choose another --out."
        )
