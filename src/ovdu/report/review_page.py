"""`review.html`: a sorted heap in one offline file, in which pictures are moved and the manifest is saved."""

import base64
import hashlib
import io
from collections.abc import Sequence
from importlib import resources

from ovdu.data.catalogue import Sample
from ovdu.data.pictures import load, map_pictures
from ovdu.errors import OvduError
from ovdu.report.templating import render
from ovdu.sorting.manifest import COLUMNS, manifest_row
from ovdu.sorting.piles import Heap

_PER_PAGE = 120
_LARGE_THUMBNAILS = 2400
"""Nobody reviews much further, and beyond them small ones keep the file of a large heap within bounds."""
_LARGE_SIDE, _SMALL_SIDE = 192, 64


def render_review_page(heap: Heap, manifest_sha256: str) -> str:
    samples = heap.most_doubtful_first()
    script = (resources.files("ovdu.report") / "templates/review/review.js").read_text(encoding="utf-8")
    rows = [manifest_row(heap, sample) for sample in samples]
    return render(
        "review/page.html",
        words=heap.words,
        manifest={"columns": COLUMNS, "rows": rows, "perPage": _PER_PAGE},
        manifest_sha256=manifest_sha256,
        thumbnails=_bundles(samples),
        script=script,
        script_sha256=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _bundles(samples: Sequence[Sample]) -> list[str]:
    """The thumbnails of each page, with spaces between them."""

    def thumbnail(rank: int) -> str:
        return _thumbnail(samples[rank], _LARGE_SIDE if rank < _LARGE_THUMBNAILS else _SMALL_SIDE)

    thumbnails = map_pictures(thumbnail, range(len(samples)), "Drawing thumbnails")
    return [" ".join(thumbnails[start : start + _PER_PAGE]) for start in range(0, len(samples), _PER_PAGE)]


def _thumbnail(sample: Sample, side: int) -> str:
    try:
        image, file = load(sample), io.BytesIO()
    except OvduError:  # a picture that vanished after it was scored must not cost the page
        return ""
    image.thumbnail((side, side))
    image.info.clear()
    image.save(file, "WEBP", quality=50)
    return base64.b64encode(file.getvalue()).decode()
