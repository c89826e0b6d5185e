"""Listing the files under a folder. Each is a picture, is ignored as clutter, or is skipped with a reason.

A picture is any file that Pillow decodes by itself, whatever its ending.
"""

import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image, PngImagePlugin

from ovdu.data.catalogue import Skipped
from ovdu.errors import install_command
from ovdu.files import placeholder
from ovdu.names import printable
from ovdu.progress import track

MAX_PIXELS = 250_000_000
_MAX_PROFILE_BYTES = 2**26
_START_BYTES = 64
_NOT_DECODED = {"EPS", "IPTC", "WMF", "MPEG", "BUFR", "GRIB", "HDF5"}
"""Formats that Pillow passes to another program, such as Ghostscript, or recognises without decoding."""
ARCHIVE = "an archive; unpack it"
_ARCHIVE_ENDINGS = (".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".zip", ".7z", ".rar", ".cbz", ".cbr")

# Pillow's defaults refuse a phone's largest photos and large colour profiles. They are process-wide.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, _MAX_PROFILE_BYTES)

Image.preinit()  # the common formats are tried first
Image.init()
with suppress(ImportError):
    import pillow_heif

    pillow_heif.register_heif_opener()
FORMATS = tuple(name for name in Image.ID if name not in _NOT_DECODED)
_USUAL_ENDINGS = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".heic", ".tif", ".tiff", ".bmp", ".gif", ".ppm")


def why_no_picture(path: str | Path) -> str | None:
    """None for a picture. For speed, a file with a usual ending is not opened until it is used."""
    name = str(path).lower()
    if name.endswith(_USUAL_ENDINGS):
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
    """Explain from its first bytes why Pillow does not recognise a file."""
    if re.match(rb"(?s).{4}ftyp.{0,24}avi[fs]", data):
        if "AVIF" not in FORMATS:
            return "an AVIF picture, which needs Pillow 11.3 or later"
    elif re.match(rb"(?s).{4}ftyp(hei[cxms]|hev[cxms]|m[is]f1)", data) and "HEIF" not in FORMATS:
        return f"a HEIC picture, which needs the 'heic' extra. {install_command('heic')}"
    what = placeholder(data)
    return f"not a picture, but {what}" if what else "not a picture in a supported format"


# What systems, NAS boxes and tools keep for themselves: deleted files, snapshots, thumbnails and the like.
_SYSTEM_FOLDER = re.compile(
    r"[#@$.]_?(recycle([._ ]?bin|r)?|trash(es|-\d+)?|(recently-)?snapshots?)|~snapshot|@GMT-[\d.-]+"
    r"|@(eaDir|tmp|sharebin|sharesnap|__thumb|transcode)|__MACOSX|__pycache__|lost\+found|recycler"
    r"|System Volume Information|(Network Trash|Temporary) (Folder|Items)"
    r"|\.(@__\w+|zfs|git|svn|hg|dvc|cache|thumbnails|wdmc|ipynb_checkpoints|stfolder|stversions"
    r"|AppleDouble|Spotlight-V100|fseventsd|TemporaryItems)",
    re.IGNORECASE,
)
# Captions, labels, licences, and the notes that systems and photo editors leave beside pictures.
_SIDECAR = re.compile(
    r"\._.*|\.[^.]*|(e?h?thumbs\.db|readme|licen[cs]e|copying|notice|icon\r)"
    r"|.*\.(txt|md|json|jsonl|csv|tsv|xml|ya?ml|toml|ini|cls|caption|xmp|aae|pp3|dop|lock|partial)",
    re.IGNORECASE | re.DOTALL,
)


Levels = tuple[str, ...]
"""The names of the folders along a path."""


@dataclass
class Tree:
    root: Path
    folders: dict[Levels, list[Path]] = field(default_factory=dict)
    """The pictures directly inside each folder that has any, by the folder's path from the root."""
    skipped: list[Skipped] = field(default_factory=list)


def portable_name(*parts: str) -> str:
    """Join and normalise a name, since macOS and Linux encode accents differently."""
    return unicodedata.normalize("NFC", "/".join(parts))


def subfolders(folder: Path) -> list[Path]:
    """The visible folders in `folder`; none if it cannot be listed."""
    _, names, _ = next(os.walk(folder), ("", [], []))
    return [folder / name for name in sorted(names) if name[0] != "." and not _SYSTEM_FOLDER.fullmatch(name)]


def visible_files(root: Path, skipped: list[Skipped]) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder with its regular files' names, in order. What cannot be read goes to `skipped`."""
    waiting = [root]
    while waiting:
        folder, files, folders = waiting.pop(), [], []
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            skipped.append(Skipped(printable(str(folder)), f"cannot be listed ({error.strerror})"))
            continue
        for entry in entries:
            if reason := _why_skipped(entry):
                skipped.append(Skipped(printable(entry.path), reason))
            elif entry.is_file():
                files.append(entry.name)
            elif not _SYSTEM_FOLDER.fullmatch(entry.name):
                folders.append(folder / entry.name)
        yield folder, [name for name in files if not name.startswith("._")]
        waiting += reversed(folders)


def _why_skipped(entry: os.DirEntry[str]) -> str | None:
    if entry.is_symlink() and not os.path.exists(entry):  # noqa: PTH110  it never raises
        return "a link that leads nowhere"
    if printable(entry.path) != entry.path:
        return "its name is not UTF-8; rename it"
    if not entry.is_dir():
        return None if entry.is_file() else "not a regular file"
    if entry.name[0] == "." and not _SYSTEM_FOLDER.fullmatch(entry.name):
        return "a hidden folder"
    if entry.is_symlink() and any(parent.samefile(entry) for parent in Path(entry).absolute().parents):
        return "a link back to a folder above it"
    return None


def picture_files(root: Path, skipped: list[Skipped]) -> Iterator[Path]:
    for folder, names in visible_files(root, skipped):
        for name in names:
            if not (reason := why_no_picture(file := folder / name)):
                yield file
            elif not (_SIDECAR.fullmatch(name) or _is_windows_stream(file)):
                skipped.append(Skipped(str(file), reason))


def _is_windows_stream(file: Path) -> bool:
    """Copying a file from Windows to Linux turns its alternate data streams into files `NAME:STREAM`."""
    owner, *stream = re.split("[:\uf03a]", file.name)
    return "zone.identifier" in file.name.lower() or bool(stream and (file.parent / owner).is_file())


def scan_tree(root: Path) -> Tree:
    tree = Tree(root)
    for file in track(picture_files(root, tree.skipped), "Listing pictures"):
        tree.folders.setdefault(file.parts[len(root.parts) : -1], []).append(file)
    return tree
