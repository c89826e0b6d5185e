"""Decoding pictures, as cameras and editors save them, into plain RGB."""

import hashlib
import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ovdu.data.catalogue import Picture, Sample, Skipped
from ovdu.data.messages import warn_of_skipped
from ovdu.data.readers.walk import scan_tree
from ovdu.errors import OvduError
from ovdu.progress import track

P = TypeVar("P")
T = TypeVar("T")

MAX_PIXELS = 250_000_000
# Listed, because Pillow would also hand a PostScript file named `.jpg` to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM")
_MAX_THREADS = 8
_QUEUED_PICTURES = 1024

# Pillow refuses a 200-megapixel phone photo, and its limit can only be raised for the whole process.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


def decode(data: bytes) -> Image.Image:
    """The upright RGB picture that a viewer would show on a white page."""
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image.load()
        with suppress(Exception):  # Faulty EXIF data spoils no pixel, and viewers pass over it too.
            ImageOps.exif_transpose(image, in_place=True)
        return _on_white(_in_eight_bits(image))
    except Image.DecompressionBombError as error:
        raise OvduError(f"over the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except UnidentifiedImageError as error:
        raise OvduError("not a picture in a supported format" if data else "empty file") from error
    except Exception as error:  # Pillow's decoders report damage with many unrelated exception types
        raise OvduError(f"damaged ({error})") from error


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Rescale deep greyscale, which Pillow's own conversion clips to white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    white = 65535 if image.mode.startswith("I") else 1 if values.max() <= 1 else 255
    return Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))


def _on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def load(sample: Sample) -> Image.Image:
    """Only the bytes that were hashed: what is made of them is cached under that hash."""
    try:
        data = sample.picture.read_bytes()
        if hashlib.sha256(data).hexdigest() != sample.sha256:
            raise OvduError("it has changed since the run began")
        return decode(data)
    except OvduError as error:
        raise OvduError(f"Cannot use {sample.picture.location}: {error}. Run the command again.") from error


def examine(picture: Picture) -> Sample | Skipped:
    """Hash and decode one picture, or say why it cannot be used."""
    try:
        data = picture.read_bytes()
        decode(data)
    except OvduError as error:
        return Skipped(picture.location, str(error))
    return Sample(picture, hashlib.sha256(data).hexdigest())


def map_pictures(read: Callable[[P], T], pictures: Sequence[P]) -> list[T]:
    """`read` of each picture, in order, with progress. Pillow and hashlib let threads run side by side."""

    def results() -> Iterator[T]:
        with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
            # In slices, since a future for each of half a million pictures would take a gigabyte.
            for start in range(0, len(pictures), _QUEUED_PICTURES):
                yield from pool.map(read, pictures[start : start + _QUEUED_PICTURES])

    return list(track(results(), "Checking pictures", len(pictures)))


def verify(pictures: Iterable[Picture]) -> tuple[list[Sample], list[Skipped]]:
    """The pictures that decode, in order, and those that do not."""
    results = map_pictures(examine, list(pictures))
    samples = [result for result in results if isinstance(result, Sample)]
    return samples, [result for result in results if isinstance(result, Skipped)]


def loose_pictures(paths: Iterable[Path]) -> list[Picture]:
    """Pictures with no domain or class: the given files, and all those under the given folders."""
    files: list[Path] = []
    for path in paths:
        if path.is_dir():
            tree = scan_tree(path)
            warn_of_skipped(tree.skipped)
            if not tree.folders:
                raise OvduError(f"{path} holds no pictures. Check the path.")
            files += [file for inside in tree.folders.values() for file in inside]
        elif path.is_file():
            files.append(path)
        else:
            raise OvduError(f"There is no picture or folder at {path}. Check the path.")
    return [Picture(file.as_posix(), "", None, None, file) for file in files]
