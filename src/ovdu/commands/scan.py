"""`scan`: which embeddings of an existing index a run's edit has moved, a few pictures at a time."""

import threading
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ovdu.data.catalogue import Skipped
from ovdu.data.messages import describe_skipped, warn_of_skipped
from ovdu.data.pictures import examine, loose_picture, loose_pictures
from ovdu.errors import OvduError
from ovdu.gate.scanning import cosines_and_gates
from ovdu.gate.sites import without_gates
from ovdu.models.edit import read_edit_header
from ovdu.models.model import Model
from ovdu.progress import track, warn
from ovdu.runs.folder import EDIT
from ovdu.runs.run import ModelLike, Run, load_base_and_edit, open_run
from ovdu.runs.scan_file import ScanFile, ScannedPicture
from ovdu.scoring.activations import batched
from ovdu.scoring.metrics import FORGOTTEN_BELOW, Figures
from ovdu.sharing import connected, parse_shard

_AT_ONCE = 64
_one_at_a_time = threading.Lock()
"""A worker's threads would share one model and one device."""

Found = ScannedPicture | Skipped


class Scan(Figures):
    pictures: tuple[ScannedPicture, ...]
    skipped: tuple[Skipped, ...]


def scan(
    run: str | Path | Run,
    folder: str | Path,
    *,
    base: ModelLike | None = None,
    device: str | None = None,
    out: str | Path | None = None,
    scheduler: str | None = None,
    shard: str | None = None,
) -> Scan:
    """Each picture under `folder`, with its drift, whether the edit forgets it, and by which gate.

    The CSV file `out` grows as the scan goes, and the same call goes on from it. `scheduler` is the address
    of a Dask cluster, and `shard` is `I/N`.
    """
    found = list(scanned(run, folder, base=base, device=device, out=out, scheduler=scheduler, shard=shard))
    return Scan(
        pictures=tuple(each for each in found if isinstance(each, ScannedPicture)),
        skipped=tuple(each for each in found if isinstance(each, Skipped)),
    )


def scanned(
    run: str | Path | Run,
    folder: str | Path,
    *,
    base: ModelLike | None = None,
    device: str | None = None,
    out: str | Path | None = None,
    scheduler: str | None = None,
    shard: str | None = None,
) -> Iterator[Found]:
    """`scan` as a stream, which starts with what `out` already holds."""
    opened, (index, shards), root = open_run(run), parse_shard(shard, scheduler), Path(folder).expanduser()
    root = root.absolute() if out or scheduler else root
    model = read_edit_header(opened.folder / EDIT)["result"]
    file = ScanFile(Path(out).expanduser().absolute(), f"m{model[:12]}") if out else None

    def is_mine(path: str) -> bool:
        return zlib.crc32(path.removeprefix(root.as_posix()).encode()) % shards == index

    paths = (picture.name for picture in loose_pictures([root]))
    total = sum(map(is_mine, paths))  # which also refuses a wrong folder
    done, skipped = set[int](), []
    with ExitStack() as stack:
        for row in file.rows() if file else ():
            if not Path(row.path).is_relative_to(root):
                raise OvduError(f"{out} is a scan of another folder. Choose another --out.")
            if is_mine(row.path):
                done.add(hash(row.path))  # a tenth of the memory of the paths
                yield row
        if file:
            _hold_shard(stack, file, f"{index}-{shards}")
        names = (picture.name for picture in loose_pictures([root]))
        left = (name for name in names if is_mine(name) and hash(name) not in done)
        chunks = batched(track(left, "Scanning", max(0, total - len(done))), _AT_ONCE)
        if scheduler:
            client = stack.enter_context(connected(scheduler))
            results = _on_cluster(client, chunks, (opened.folder, model, base, device))
        else:
            models = lru_cache(lambda: _models(opened, base, device))
            results = (_scan_chunk(models(), chunk) for chunk in chunks)
        for found in results:
            if file:
                file.append(each for each in found if isinstance(each, ScannedPicture))
            skipped += [each for each in found if isinstance(each, Skipped)]
            yield from found
    if skipped and len(skipped) == total and shards == 1:
        raise OvduError(
            f"No picture in {folder} can be read ({describe_skipped(skipped)}). Check the folder."
        )
    warn_of_skipped(skipped)


def _hold_shard(stack: ExitStack, file: ScanFile, shard: str) -> None:
    try:
        stack.enter_context(FileLock(file.path.with_name(f".{file.path.name}.{shard}.lock"), timeout=0))
    except Timeout as error:
        raise OvduError(f"Another process is scanning the same pictures into {file.path}.") from error


def _models(run: Run, base: ModelLike | None, device: str | None) -> tuple[Model, Model]:
    """The base without its own gates, so that the pictures of earlier takedowns are marked too."""
    loaded, edited = load_base_and_edit(run, base, device)
    return without_gates(loaded), edited


def _scan_chunk(models: tuple[Model, Model], paths: list[str]) -> list[Found]:
    examined = [examine(loose_picture(Path(path))) for path in paths]
    samples = [each for each in examined if not isinstance(each, Skipped)]
    found: list[Found] = [each for each in examined if isinstance(each, Skipped)]
    for sample, (cosine, gate) in zip(
        samples, cosines_and_gates(*models, samples) if samples else (), strict=True
    ):
        gone = cosine < FORGOTTEN_BELOW
        found.append(
            ScannedPicture(
                path=sample.name, drift=round(1 - cosine, 7), forgotten=gone, gate=gate if gone else None
            )
        )
    return found


def _on_cluster(client: Any, chunks: Iterable[list[str]], where: tuple[Any, ...]) -> Iterator[list[Found]]:
    """In order, with a few chunks waiting for each worker."""
    if not client.nthreads():
        warn("The scheduler has no worker yet. The scan waits for one: start it with `dask worker ADDRESS`.")
    pending: deque[Any] = deque()
    for chunk in chunks:
        pending.append(client.submit(_work, where, tuple(chunk), pure=False))
        if len(pending) > 3 * max(1, len(client.nthreads())):
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


@lru_cache(maxsize=1)
def _worker_models(
    folder: Path, model: str, base: ModelLike | None, device: str | None
) -> tuple[Model, Model]:
    """`model` keeps a worker from using those of a run that this one has replaced."""
    return _models(open_run(folder), base, device)


def _work(where: tuple[Any, ...], paths: tuple[str, ...]) -> list[Found]:
    with _one_at_a_time:
        return _scan_chunk(_worker_models(*where), list(paths))
