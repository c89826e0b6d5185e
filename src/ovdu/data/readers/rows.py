"""The rows of a list, manifest or table, whose pictures may be absent or named twice."""

import os
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from ovdu.data.catalogue import Catalogue, Picture, Side, Skipped
from ovdu.data.messages import describe_skipped, warn_of
from ovdu.data.readers.walk import portable_name
from ovdu.errors import OvduError
from ovdu.names import cell_key

MAX_LISTING_BYTES = 256 * 2**20

# A picture that is listed for training must never be tested on, whatever else lists it.
_PRECEDENCE: tuple[Side | None, ...] = ("train", "validation", "test", None)


def listed_picture(
    folder: Path, relative: str, name: str, domain: str, label: str | None, side: Side | None
) -> Picture | Skipped:
    file = folder / relative
    if os.path.isfile(file) or os.path.isfile(file := _respelt(file)):  # noqa: PTH113  it never raises
        return Picture(portable_name(name), domain, label, side, file)
    return Skipped(str(folder / relative), "listed, but missing")


def _respelt(path: Path) -> Path:
    """macOS and Linux encode accents differently, so a name is looked up among those on the disk."""
    if str(path).isascii():
        return path
    folder = _respelt(path.parent)
    try:
        return folder / _names_in(folder, folder.stat().st_mtime_ns).get(portable_name(path.name), path.name)
    except (OSError, ValueError):
        return path


@lru_cache(maxsize=256)
def _names_in(folder: Path, _changed_at: int) -> dict[str, str]:
    return {portable_name(child.name): child.name for child in folder.iterdir()}


def catalogue_listed(entries: Iterable[Picture | Skipped], origin: str) -> Catalogue:
    """One picture for each file, with the entries that cannot be used among the skipped."""
    pictures: dict[tuple[str, str], Picture] = {}
    skipped: dict[str, Skipped] = {}
    on_two_sides, contradicted = set[str](), set[tuple[str, str]]()
    for entry in entries:
        if isinstance(entry, Skipped):
            skipped[entry.path] = entry
        elif (earlier := pictures.setdefault(key := (entry.name, entry.location), entry)) is not entry:
            if _cell(earlier) != _cell(entry):
                contradicted.add(key)
            elif earlier.side and entry.side and earlier.side != entry.side:
                on_two_sides.add(entry.name)
            pictures[key] = min(earlier, entry, key=lambda picture: _PRECEDENCE.index(picture.side))
    for name, location in sorted(contradicted):
        del pictures[name, location]
        skipped[location] = Skipped(location, "listed with two different domains or classes")

    if not pictures:
        found = describe_skipped(list(skipped.values())) or "it has no rows"
        raise OvduError(
            f"{origin} names no usable picture ({found}). Check its paths and columns, and unpack archives."
        )
    warn_of("Pictures listed on two sides, and kept out of the test", sorted(on_two_sides))
    return Catalogue.of(list(pictures.values()), skipped.values())


def _cell(picture: Picture) -> tuple[str, str]:
    return cell_key(picture.domain), cell_key(picture.label or "")
