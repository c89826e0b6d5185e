"""`scan`: find the pictures of an existing search index whose embeddings a run's edit has moved."""

import csv
import io
import re
import time
import zlib
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import ValidationError

from ovdu.commands import arguments
from ovdu.commands.arguments import absolute, takes
from ovdu.data.catalogue import Sample, Skipped, no_pictures, warn_of_skipped
from ovdu.data.pictures import examine, loose_picture, loose_pictures, map_pictures
from ovdu.errors import OvduError
from ovdu.evaluation.embedding import batched
from ovdu.evaluation.metrics import Figures
from ovdu.files import as_cell, leftovers, remove, staged
from ovdu.methods.gate.scanning import findings
from ovdu.models.edit import read_edit_header
from ovdu.models.model import Model
from ovdu.progress import track
from ovdu.runs.folder import EDIT, writing_to
from ovdu.runs.run import ModelLike, open_run
from ovdu.sharing import connected, parse_shard, submit

_WORK_PER_SAVE = 20
"""The next save waits this many times as long as the last one took, so saving takes little of a scan."""
_MODEL = re.compile(r"m[0-9a-f]{12}")


class ScannedPicture(Figures):
    path: str
    drift: float
    """1 − the cosine between the base model's embedding and the edited model's."""
    forgotten: bool
    gate: str | None = None
    """The gate that fired."""
    blanked: float
    """The share of the picture that is blank."""
    sha256: str
    """The hash of the file that was scanned."""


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
        """The rows by path. A row that lacks a value is None, so that its picture is scanned again."""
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
        """Refuse a file that is not a scan of this model, since saving would overwrite it."""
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


_AT_ONCE = 64

Found = ScannedPicture | Skipped


class Scan(Figures):
    pictures: tuple[ScannedPicture, ...]
    skipped: tuple[Skipped, ...]


@takes(arguments.Scan)
def scan(asked: arguments.Scan) -> Scan:
    """List each picture under `folder` with its drift, whether the edit forgets it, and by which gate.

    The CSV file `out` grows as the scan goes, and a later scan reuses its rows of unchanged files.
    """
    found = list(scanned(asked))
    found.sort(key=lambda each: each.path)
    skipped = tuple(each for each in found if isinstance(each, Skipped))
    warn_of_skipped(skipped)
    return Scan(pictures=tuple(each for each in found if isinstance(each, ScannedPicture)), skipped=skipped)


def scanned(asked: arguments.Scan) -> Iterator[Found]:
    """`scan` as a stream, which starts with the rows of `out` that are still valid."""
    out, scheduler, base, device = asked.out, asked.scheduler, asked.base, asked.device
    opened, root = open_run(asked.run), Path(asked.folder).expanduser()
    index, shards = parse_shard(asked.shard, scheduler)
    root = root.absolute() if out or scheduler else root
    model = read_edit_header(opened.folder / EDIT)["result"]
    file = ScanFile(absolute(out), f"m{model[:12]}") if out else None

    def is_mine(path: str) -> bool:
        return zlib.crc32(path.removeprefix(root.as_posix()).encode()) % shards == index

    stored = file.pictures() if file else {}
    if any(not Path(path).is_relative_to(root) for path in stored):
        raise OvduError(f"{out} is a scan of another folder. Choose another --out.")
    others: list[Skipped] = []
    listed = [picture.name for picture in loose_pictures([root], others)]
    yield from (each for each in others if is_mine(each.path))
    mine = list(filter(is_mine, listed))
    done = _still_valid([row for path in mine if (row := stored.get(path))])
    yield from done.values()
    left, unreadable = [path for path in mine if path not in done], []
    with ExitStack() as stack:
        if file:
            file.save(without=stored.keys() - set(listed).difference(left))
            stack.callback(file.save)
        chunks = batched(track(left, "Scanning"), _AT_ONCE)
        if scheduler:
            client = stack.enter_context(connected(scheduler))
            results = _on_cluster(client, chunks, (opened.folder, model, base, device))
        else:
            models = lru_cache(lambda: opened.base_and_model(base, device))
            results = (_scan_chunk(models(), chunk) for chunk in chunks)
        for found in results:
            if file:
                file.add(each for each in found if isinstance(each, ScannedPicture))
            unreadable += [each for each in found if isinstance(each, Skipped)]
            yield from found
    if len(unreadable) == len(listed):
        raise no_pictures(root, [*others, *unreadable])


def _still_valid(rows: list[ScannedPicture]) -> dict[str, ScannedPicture]:
    """The rows whose files still have the same hash. A replaced file may well keep its size and date."""
    intact = map_pictures(
        Sample.is_intact, [Sample(loose_picture(Path(row.path)), row.sha256) for row in rows]
    )
    return {row.path: row for row in compress(rows, intact)}


def _scan_chunk(models: tuple[Model, Model], paths: list[str]) -> list[Found]:
    examined = [examine(loose_picture(Path(path))) for path in paths]
    samples = [each for each in examined if not isinstance(each, Skipped)]
    found: list[Found] = [each for each in examined if isinstance(each, Skipped)]
    for sample, (forgotten, blanked, cosine, gate) in zip(samples, findings(*models, samples), strict=True):
        figures = {"drift": round(1 - cosine, 7), "forgotten": forgotten, "blanked": round(blanked, 4)}
        found.append(ScannedPicture(path=sample.name, gate=gate, sha256=sample.sha256, **figures))
    return found


def _on_cluster(client: Any, chunks: Iterable[list[str]], where: tuple[Any, ...]) -> Iterator[list[Found]]:
    """Yield the chunks' results in order, keeping only a few chunks queued for each worker."""
    pending: deque[Any] = deque()
    for chunk in chunks:
        pending.append(submit(client, _work, where, tuple(chunk)))
        if len(pending) > 3 * max(1, len(client.nthreads())):
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


@lru_cache(maxsize=1)
def _worker_models(
    folder: Path, model: str, base: ModelLike | None, device: str | None
) -> tuple[Model, Model]:
    """`model` is part of the cache key, so that a worker notices when the folder holds another run."""
    return open_run(folder).base_and_model(base, device)


def _work(where: tuple[Any, ...], paths: tuple[str, ...]) -> list[Found]:
    return _scan_chunk(_worker_models(*where), list(paths))
