"""`sort`: from a heap of pictures and a few words to a manifest and a page to correct it in."""

from collections.abc import Sequence
from pathlib import Path

from ovdu.commands.heap import readable
from ovdu.config import DEFAULT_MODEL, DEFAULT_UNLIKE
from ovdu.data.catalogue import Skipped
from ovdu.data.messages import warn_of_skipped
from ovdu.data.source import Source, read_catalogue
from ovdu.domain.classifier import Styles
from ovdu.domain.sorter import LopsidedError, require_both_sides, sort_heap
from ovdu.domain.words import Words
from ovdu.errors import OvduError
from ovdu.evaluation.metrics import Figures
from ovdu.methods.gate.ledger import ungated
from ovdu.models.devices import choose_device
from ovdu.progress import note, recorded_warnings
from ovdu.runs.folder import MANIFEST, REVIEW, held
from ovdu.runs.run import ModelLike, load_model
from ovdu.runs.sorted_folder import require_replaceable, unlearn_flags, write_sorted


class Sorted(Figures):
    manifest: Path
    page: Path
    unlearn_flags: str
    """What follows `ovdu unlearn MANIFEST`."""
    counts: dict[str, int]
    """Of `forget`, `unsure` and `retain`."""
    styles: Styles | None
    skipped: tuple[Skipped, ...]
    warnings: tuple[str, ...]


def sort(
    folder: str | Path,
    *,
    describe: str | Sequence[str],
    unlike: str | Sequence[str] = DEFAULT_UNLIKE,
    out: str | Path,
    model: ModelLike = DEFAULT_MODEL,
    device: str | None = None,
) -> Sorted:
    """Sort the pictures under `folder` by whether `describe` or `unlike` fits them better."""
    words, target = Words.parse({"describe": describe, "unlike": unlike}), Path(out).expanduser().absolute()
    choose_device(device)
    if not Path(folder).expanduser().is_dir():
        raise OvduError(f"There is no folder at {folder}. Check the path.")
    require_replaceable(target)
    with held(target), recorded_warnings() as warnings:
        samples, skipped = readable(read_catalogue(Source.of(folder, layout="heap")))
        warn_of_skipped(skipped)
        loaded = load_model(model, device=device)
        # A run is named as itself, since a command that named its base would drop its gates.
        given = {"model": loaded.name} | ({"device": device} if device else {})
        loaded = ungated(loaded)
        if not loaded.readout.has_one_embedding:
            note(f"'{loaded.name}' {loaded.readout.manner}, so {DEFAULT_MODEL} does the sorting.")
            loaded = load_model(DEFAULT_MODEL, device=device)
        heap = sort_heap(loaded, samples, words)
        require_replaceable(target)
        write_sorted(target, heap, given)
    try:
        require_both_sides(heap)
    except LopsidedError as error:
        raise OvduError(f"{error} Look at {target / REVIEW}") from error
    return Sorted(
        manifest=target / MANIFEST,
        page=target / REVIEW,
        unlearn_flags=unlearn_flags(given),
        counts=heap.counts,
        styles=heap.styles,
        skipped=tuple(skipped),
        warnings=tuple(warnings),
    )
