"""Finding the picture files under a folder, without opening them."""

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ovdu.data.catalogue import Skipped
from ovdu.progress import track

PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif"),
    *(".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm"),
)
# Pictures too, so their owner should hear that they were left out.
_UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".jxl", ".svg", ".psd", ".dng", ".cr2", ".cr3", ".nef", ".arw")
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}


@dataclass
class Tree:
    root: Path
    folders: dict[tuple[str, ...], list[Path]] = field(default_factory=dict)
    """The pictures directly inside each folder that has any, by the folder's path from the root."""
    skipped: list[Skipped] = field(default_factory=list)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def portable_name(*parts: str) -> str:
    """A picture's name. macOS and Linux encode accents differently, and data moves between them."""
    return unicodedata.normalize("NFC", "/".join(parts))


def subfolders(folder: Path) -> list[Path]:
    """The visible folders in `folder`; none if it cannot be listed."""
    _, names, _ = next(os.walk(folder), ("", [], []))
    return [folder / name for name in sorted(names) if not is_hidden(name)]


def visible_files(root: Path, skipped: list[Skipped]) -> Iterator[tuple[Path, list[str]]]:
    """Each folder under `root` with its file names, in order. Folders that cannot be listed are noted."""

    def note(error: OSError) -> None:
        skipped.append(Skipped(_printable(error.filename), f"cannot be listed ({error.strerror})"))

    for path, children, files in os.walk(root, onerror=note, followlinks=True):
        folder = Path(path)
        children[:] = sorted(name for name in children if not is_hidden(name) and not _loops(folder / name))
        yield folder, sorted(name for name in files if not is_hidden(name))


def picture_files(root: Path, skipped: list[Skipped]) -> Iterator[Path]:
    for folder, names in visible_files(root, skipped):
        for name in names:
            if not name.lower().endswith(PICTURE_SUFFIXES + _UNSUPPORTED_SUFFIXES):
                continue
            path = f"{folder}{os.sep}{name}"
            if _printable(path) != path:
                skipped.append(Skipped(_printable(path), "its name is not UTF-8; rename it"))
            elif name.lower().endswith(_UNSUPPORTED_SUFFIXES):
                skipped.append(Skipped(path, "unsupported format; convert it to JPEG or PNG"))
            else:
                yield folder / name


def scan_tree(root: Path) -> Tree:
    tree = Tree(root)
    for file in track(picture_files(root, tree.skipped), "Listing pictures"):
        tree.folders.setdefault(file.parts[len(root.parts) : -1], []).append(file)
    return tree


def _loops(folder: Path) -> bool:
    """Whether `folder` is a link to a folder that the walk is already inside."""
    return folder.is_symlink() and any(folder.samefile(parent) for parent in folder.parents)


def _printable(path: str) -> str:
    return path.encode(errors="backslashreplace").decode()
