"""What `sort` writes: a manifest and its review page."""

import hashlib
import itertools
import os
import shlex
from contextlib import suppress
from pathlib import Path

from ovdu.config import DEFAULT_MODEL
from ovdu.errors import OvduError
from ovdu.files import leftovers, remove, write_together
from ovdu.models.loading import IN_MEMORY
from ovdu.report.review_page import render_review_page
from ovdu.runs.folder import MANIFEST, REVIEW, is_as_sorted, refuse_other_files, writing_to
from ovdu.sorting.manifest import manifest_text
from ovdu.sorting.piles import Heap


def require_replaceable(folder: Path) -> None:
    """A new folder, or an earlier sort whose manifest nobody has corrected."""
    with writing_to(folder):
        refuse_other_files(folder, {MANIFEST, REVIEW, *(path.name for path in leftovers(folder))})
        if not is_as_sorted(folder):
            changed = folder / (MANIFEST if (folder / MANIFEST).exists() else REVIEW)
            raise OvduError(
                f"{changed} was changed after it was written, and sorting again would lose that. "
                "Choose another --out."
            )


def write_sorted(folder: Path, heap: Heap, model: str, *, with_pictures: bool = True) -> None:
    """`model` is the one to be edited, for the command that the page shows."""
    manifest = manifest_text(heap).encode()
    page = render_review_page(
        heap, folder, hashlib.sha256(manifest).hexdigest(), unlearn_flags(model), with_pictures=with_pictures
    )
    with writing_to(folder):
        remove(*leftovers(folder, MANIFEST), *leftovers(folder, REVIEW))
        write_together({folder / MANIFEST: manifest, folder / REVIEW: page})


def write_beside(run: Path, heap: Heap, model: str, *, with_pictures: bool) -> Path:
    """The sort of a run that fails, and so leaves nothing itself. Returns the page."""
    for number in itertools.count(1):
        folder = run.with_name(f"{run.name}-review{number if number > 1 else ''}")
        with suppress(OvduError):
            if os.path.lexists(folder):
                require_replaceable(folder)
            break
    write_sorted(folder, heap, model, with_pictures=with_pictures)
    return folder / REVIEW


def unlearn_flags(model: str) -> str:
    """What follows `ovdu unlearn MANIFEST`."""
    return "--out RUN" if model in (DEFAULT_MODEL, IN_MEMORY) else f"--model {shlex.quote(model)} --out RUN"
