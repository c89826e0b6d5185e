"""`review.html`: an offline page for correcting a folder's pseudo-labels and saving them as a manifest."""

import base64
import hashlib
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from ovdu.data.catalogue import Sample
from ovdu.data.pictures import load, map_pictures
from ovdu.data.readers.manifest import COLUMNS
from ovdu.domain.manifest import manifest_row
from ovdu.domain.sorting import UNSURE_WITHIN, SortedPictures
from ovdu.errors import OvduError
from ovdu.report.pictures import thumbnail
from ovdu.report.templating import render

_SCRIPTS = ("manifest.js", "moves.js", "files.js", "styles.js", "keys.js", "review.js")
_PER_PAGE = 120
_LARGE_THUMBNAILS = 2400
"""Few people review further than this, so later thumbnails are small, which limits the size of the file."""
_LARGE_SIDE, _SMALL_SIDE = 192, 64


def render_review_page(
    sorted_pictures: SortedPictures, folder: Path, manifest_sha256: str, flags: str, *, with_pictures: bool
) -> str:
    """`flags` are appended to the `unlearn` command that the page shows after saving."""
    samples, scripts = (
        sorted_pictures.most_doubtful_first(),
        resources.files("ovdu.report") / "templates/review",
    )
    script = "\n".join((scripts / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    firsts: dict[str, int] = {}
    return render(
        "review/page.html",
        words=sorted_pictures.words,
        manifest={
            "columns": COLUMNS,
            "rows": [manifest_row(sorted_pictures, sample) for sample in samples],
            # The browser stores corrections under these keys, so they survive a new sort with the same words.
            "storageKey": f"ovdu review {_short_hash(str(folder), sorted_pictures.words)}",
            "ids": [_short_hash(sample.picture.location, sample.sha256) for sample in samples],
            "firstCopies": [firsts.setdefault(sample.sha256, rank) for rank, sample in enumerate(samples)],
            "unsureWithin": UNSURE_WITHIN,
            "perPage": _PER_PAGE,
            "hasThumbnails": with_pictures,
        },
        manifest_sha256=manifest_sha256,
        flags=flags,
        unsure_within=UNSURE_WITHIN,
        thumbnails=_bundles(samples) if with_pictures else [],
        script=script,
        script_sha256=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _short_hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _bundles(samples: Sequence[Sample]) -> list[str]:
    """The thumbnails of each page, with spaces between them."""

    def draw(rank: int) -> str:
        side = _LARGE_SIDE if rank < _LARGE_THUMBNAILS else _SMALL_SIDE
        try:
            return thumbnail(load(samples[rank]), side, "webp", quality=50)
        except OvduError:  # the picture has vanished since it was scored
            return ""

    thumbnails = map_pictures(draw, range(len(samples)), "Drawing thumbnails")
    return [" ".join(thumbnails[start : start + _PER_PAGE]) for start in range(0, len(samples), _PER_PAGE)]
