"""Which files are pictures: those that Pillow decodes by itself, whatever their ending."""

import re
from contextlib import suppress
from pathlib import Path

from PIL import Image, PngImagePlugin

from ovdu.errors import install_command
from ovdu.files import placeholder

MAX_PIXELS = 250_000_000
_MAX_PROFILE_BYTES = 2**26
_START_BYTES = 64
_NOT_DECODED = {"EPS", "IPTC", "WMF", "MPEG", "BUFR", "GRIB", "HDF5"}
"""Pillow hands these, or what they wrap, to Ghostscript or another program, or else only recognises them."""
ARCHIVE = "an archive; unpack it"
_ARCHIVE_ENDINGS = (".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".zip", ".7z", ".rar", ".cbz", ".cbr")

# Pillow's limits hold for the whole process. Its own refuse a phone's largest photos, and large profiles.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, _MAX_PROFILE_BYTES)

Image.preinit()  # the common formats are tried first
Image.init()
with suppress(ImportError):
    import pillow_heif

    pillow_heif.register_heif_opener()
FORMATS = tuple(name for name in Image.ID if name not in _NOT_DECODED)
USUAL_ENDINGS = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".heic", ".tif", ".tiff", ".bmp", ".gif", ".ppm")


def why_no_picture(path: str | Path) -> str | None:
    """A file with a usual ending is taken at its word until it is used, which keeps listing quick."""
    name = str(path).lower()
    if name.endswith(USUAL_ENDINGS):
        return None
    start = b""
    with suppress(Exception):  # a plug-in may fail in any way on what is not its format
        try:
            with Path(path).open("rb") as file:
                start = file.read(_START_BYTES)
                Image.open(file, formats=FORMATS)
            return None
        except Image.DecompressionBombError:
            return None
        except PermissionError as error:
            return f"cannot be opened ({error.strerror})"
    return ARCHIVE if name.endswith(_ARCHIVE_ENDINGS) else why_unknown(start)


def why_unknown(data: bytes) -> str:
    """Of a file that Pillow does not recognise, from its first bytes."""
    if re.match(rb"(?s).{4}ftyp.{0,24}avi[fs]", data):
        if "AVIF" not in FORMATS:
            return "an AVIF picture, which needs Pillow 11.3 or later"
    elif re.match(rb"(?s).{4}ftyp(hei[cxms]|hev[cxms]|m[is]f1)", data) and "HEIF" not in FORMATS:
        return f"a HEIC picture, which needs the 'heic' extra. {install_command('heic')}"
    return (
        f"not a picture, but {what}" if (what := placeholder(data)) else "not a picture in a supported format"
    )
