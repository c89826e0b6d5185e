"""What `sort` writes: a manifest and its review page."""

import hashlib
from pathlib import Path

from ovdu.errors import OvduError
from ovdu.files import write_together
from ovdu.report.review_page import render_review_page
from ovdu.runs.folder import MANIFEST, REVIEW, refuse_other_files, writing_to
from ovdu.sorting.manifest import manifest_text
from ovdu.sorting.piles import Heap

_HEAD_BYTES = 2048


def require_replaceable(folder: Path) -> None:
    """A new folder, or an earlier sort whose manifest nobody has corrected."""
    with writing_to(folder):
        refuse_other_files(folder, {MANIFEST, REVIEW})
        if (folder / MANIFEST).exists() and not _is_as_written(folder):
            raise OvduError(
                f"{folder / MANIFEST} was changed after it was written, and sorting again would lose that. "
                "Choose another --out."
            )


def write_sorted(folder: Path, heap: Heap) -> None:
    manifest = manifest_text(heap).encode()
    page = render_review_page(heap, hashlib.sha256(manifest).hexdigest())
    with writing_to(folder):
        write_together({folder / MANIFEST: manifest, folder / REVIEW: page})


def _is_as_written(folder: Path) -> bool:
    if not (folder / REVIEW).is_file():
        return False
    with (folder / REVIEW).open("rb") as page:
        return hashlib.sha256((folder / MANIFEST).read_bytes()).hexdigest().encode() in page.read(_HEAD_BYTES)
