"""Decoding pictures, as cameras and editors save them, into plain RGB."""

import hashlib
import io
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ovdu.data.catalogue import Picture, Sample, Skipped, describe_skipped, no_pictures, warn_of_skipped
from ovdu.data.listing import FORMATS, MAX_PIXELS, picture_files, why_no_picture, why_unknown
from ovdu.errors import OvduError, detail
from ovdu.names import require_utf8
from ovdu.progress import track

P = TypeVar("P")
T = TypeVar("T")

_MAX_DECODED_PIXELS = 64_000_000
"""A larger picture is refused, unless it is a JPEG, which can be decoded at a fraction of its size."""
_MAX_KEPT_PIXELS = 25_000_000
_MAX_ASPECT = 200
"""A processor scales the short side up to the model's size, so a thinner picture would fill the memory."""
_BIT_DEPTHS = (8, 10, 12, 14, 16, 24, 31)
_HASH_LENGTH = 64
_MAX_THREADS = 8
_QUEUED_PICTURES = 1024


def decode(data: bytes, *, drop_alpha: bool = False) -> Image.Image:
    """Decode to upright RGB. Transparent parts become white, as in a viewer, unless `drop_alpha` is set."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        _require_bounded(image)
        image.load()
        _turn_upright(image)
        image = _in_eight_bits(image)
        if image.has_transparency_data and not drop_alpha:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        if image.mode != "RGB":
            image = image.convert("RGB")
        return image.reduce(factor) if (factor := _reduction_factor(image)) > 1 else image
    except OvduError:
        raise
    except Image.DecompressionBombError as error:
        raise OvduError(f"over the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except UnidentifiedImageError as error:
        raise OvduError(why_unknown(data) if data else "empty file") from error
    except Exception as error:  # Pillow's decoders report damage with many unrelated exception types
        if isinstance(error, MemoryError) or "memory" in str(error).lower():
            raise MemoryError from error
        raise OvduError(f"damaged ({detail(error)})") from error


def _turn_upright(image: Image.Image) -> None:
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except MemoryError:
        raise
    except Exception:  # Faulty EXIF data damages no pixel, and viewers ignore it too.
        return


def _require_bounded(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if max(image.size) > _MAX_ASPECT * min(image.size):
        raise OvduError(f"{image.width} by {image.height} pixels, over the limit of {_MAX_ASPECT} to 1")
    if (factor := _reduction_factor(image)) > 1:
        image.draft(None, (image.width // 2 // factor, image.height // 2 // factor))
    if image.width * image.height > _MAX_DECODED_PIXELS:
        raise OvduError(f"over the limit of {_MAX_DECODED_PIXELS // 10**6} megapixels for all but JPEG")


def _reduction_factor(image: Image.Image) -> int:
    return math.ceil(math.sqrt(image.width * image.height / _MAX_KEPT_PIXELS))


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """A 16-bit file often holds 10 or 12 bits, so white is the top of the smallest depth that fits it."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    whites = [1] * (image.mode == "F") + [2**bits - 1 for bits in _BIT_DEPTHS]
    white = next((each for each in whites if values.max() <= 1.001 * each), None)
    if white is None or values.min() < -0.01 * white:
        raise OvduError(
            f"its values run from {values.min():g} to {values.max():g}; save it with 8 or 16 bits"
        )
    return Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))


def load(sample: Sample, *, drop_alpha: bool = False) -> Image.Image:
    """Decode a sample. A changed file is refused, since results are cached under the sample's hash."""
    try:
        data = sample.picture.read_bytes()
        if hashlib.sha256(data).hexdigest() != sample.sha256:
            raise OvduError("it has changed since the run began")
        return decode(data, drop_alpha=drop_alpha)
    except OvduError as error:
        raise OvduError(f"Cannot use {sample.picture.location}: {error}. Run the command again.") from error
    except MemoryError as error:
        raise _out_of_memory(sample.picture) from error


def _out_of_memory(picture: Picture) -> OvduError:
    """This stops the command, since skipping the picture would make results depend on the machine's load."""
    return OvduError(
        f"There is too little memory to decode {picture.location}. Free some, or make that picture smaller."
    )


def is_transparent(sample: Sample) -> bool:
    """Whether dropping the alpha channel, as transformers and open_clip do, changes the picture."""
    with Image.open(io.BytesIO(sample.picture.read_bytes()), formats=FORMATS) as image:
        return image.has_transparency_data and load(sample) != load(sample, drop_alpha=True)


def examine(picture: Picture) -> Sample | Skipped:
    """Hash and decode one picture, or say why it cannot be used."""
    try:
        data = picture.read_bytes()
        decode(data)
    except OvduError as error:
        return Skipped(picture.location, str(error))
    except MemoryError as error:
        raise _out_of_memory(picture) from error
    return Sample(picture, hashlib.sha256(data).hexdigest())


def map_pictures(read: Callable[[P], T], pictures: Sequence[P], task: str = "Checking pictures") -> list[T]:
    """Apply `read` to each picture, in order. Threads help, since Pillow and hashlib release the GIL."""

    def results() -> Iterator[T]:
        with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
            # In slices, since a future for each of half a million pictures would take a gigabyte.
            for start in range(0, len(pictures), _QUEUED_PICTURES):
                yield from pool.map(read, pictures[start : start + _QUEUED_PICTURES])

    return list(track(results(), task, len(pictures)))


def verify(pictures: Iterable[Picture]) -> tuple[list[Sample], list[Skipped]]:
    """The pictures that decode, in order, and those that do not."""
    results = map_pictures(examine, list(pictures))
    samples = [result for result in results if isinstance(result, Sample)]
    return samples, [result for result in results if isinstance(result, Skipped)]


def loose_pictures(paths: Iterable[Path], skipped: list[Skipped] | None = None) -> Iterator[Picture]:
    """Pictures with no domain or class: the given files, and all those under the given folders.

    The folders' other files are added to `skipped`, or else warned of.
    """
    for path in paths:
        require_utf8(str(path))
        if not path.exists():
            raise OvduError(f"There is no picture or folder at {path}. Check the path.")
        if path.is_file() and (reason := why_no_picture(path)):
            raise OvduError(f"Cannot read {path}: {reason}.")
        others: list[Skipped] = []
        file = None
        for file in picture_files(path, others) if path.is_dir() else [path]:
            yield loose_picture(file)
        if file is None:
            raise no_pictures(path, others)
        if skipped is None:
            warn_of_skipped(others)
        else:
            skipped += others


def loose_picture(file: Path) -> Picture:
    return Picture(file.as_posix(), "", None, None, file)


def require_readable(
    paths: str | Path | Sequence[str | Path], others: list[Skipped] | None = None
) -> Iterator[Sample]:
    """The samples in the given files and folders. It fails at once if any picture is unreadable.

    Until they are used, samples are held as one string each, to save memory. Files that are not pictures
    are added to `others`, or else warned of.
    """
    given = [paths] if isinstance(paths, str | Path) else paths
    pictures, found, unreadable = loose_pictures((Path(path).expanduser() for path in given), others), [], []
    while some := list(islice(pictures, _QUEUED_PICTURES)):
        samples, skipped = verify(some)
        found += [f"{sample.sha256}{sample.name}" for sample in samples]
        unreadable += skipped
    if unreadable:
        raise OvduError(
            f"Cannot read every picture ({describe_skipped(unreadable)}). Replace those, or leave them out."
        )
    return (Sample(loose_picture(Path(each[_HASH_LENGTH:])), each[:_HASH_LENGTH]) for each in found)


@dataclass(frozen=True)
class _InMemory:
    name: str
    data: bytes = field(repr=False)

    def read_bytes(self) -> bytes:
        return self.data

    def __str__(self) -> str:
        return self.name


def as_sample(image: Image.Image, name: str = "", domain: str = "") -> Sample:
    """A sample that lives in memory, as a JPEG."""
    file = io.BytesIO()
    image.save(file, "JPEG", quality=92)
    picture = Picture(name, domain, None, None, _InMemory(name, file.getvalue()))
    return Sample(picture, hashlib.sha256(file.getvalue()).hexdigest())
