"""Accounting for each file under a folder: as a picture, as a known side file, or as skipped."""

import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ovdu.data.catalogue import Skipped
from ovdu.data.formats import why_no_picture
from ovdu.names import printable
from ovdu.progress import track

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
_SIDE_FILE = re.compile(
    r"\._.*|\.[^.]*|(e?h?thumbs\.db|readme|licen[cs]e|copying|notice|icon\r)"
    r"|.*\.(txt|md|json|jsonl|csv|tsv|xml|ya?ml|toml|ini|cls|caption|xmp|aae|pp3|dop|lock|partial)",
    re.IGNORECASE | re.DOTALL,
)


@dataclass
class Tree:
    root: Path
    folders: dict[tuple[str, ...], list[Path]] = field(default_factory=dict)
    """The pictures directly inside each folder that has any, by the folder's path from the root."""
    skipped: list[Skipped] = field(default_factory=list)


def portable_name(*parts: str) -> str:
    """A picture's name. macOS and Linux encode accents differently, and data moves between them."""
    return unicodedata.normalize("NFC", "/".join(parts))


def subfolders(folder: Path) -> list[Path]:
    """The visible folders in `folder`; none if it cannot be listed."""
    _, names, _ = next(os.walk(folder), ("", [], []))
    return [folder / name for name in sorted(names) if name[0] != "." and not _SYSTEM_FOLDER.fullmatch(name)]


def visible_files(root: Path, skipped: list[Skipped]) -> Iterator[tuple[Path, list[str]]]:
    """Each folder under `root` with the names of its regular files, in order. All else goes to `skipped`."""
    waiting = [root]
    while waiting:
        folder, files, folders = waiting.pop(), [], []
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            skipped.append(Skipped(printable(str(folder)), f"cannot be listed ({error.strerror})"))
            continue
        for entry in entries:
            if reason := _obstacle(entry):
                skipped.append(Skipped(printable(entry.path), reason))
            elif entry.is_file():
                files.append(entry.name)
            elif not _SYSTEM_FOLDER.fullmatch(entry.name):
                folders.append(folder / entry.name)
        yield folder, [name for name in files if not name.startswith("._")]
        waiting += reversed(folders)


def _obstacle(entry: os.DirEntry[str]) -> str | None:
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
            elif not (_SIDE_FILE.fullmatch(name) or _is_stream(file)):
                skipped.append(Skipped(str(file), reason))


def _is_stream(file: Path) -> bool:
    """Windows keeps notes on a file in streams, which a copy to Linux makes into files `NAME:STREAM`."""
    owner, *stream = re.split("[:\uf03a]", file.name)
    return "zone.identifier" in file.name.lower() or bool(stream and (file.parent / owner).is_file())


def scan_tree(root: Path) -> Tree:
    tree = Tree(root)
    for file in track(picture_files(root, tree.skipped), "Listing pictures"):
        tree.folders.setdefault(file.parts[len(root.parts) : -1], []).append(file)
    return tree
