"""The rows of a list, manifest or table, whose pictures may be absent or named twice."""

import os
from collections.abc import Iterable
from pathlib import Path
from unicodedata import normalize

from ovdu.data.catalogue import Catalogue, Picture, Side, Skipped
from ovdu.data.messages import describe_skipped, warn_of
from ovdu.data.readers.walk import portable_name
from ovdu.errors import OvduError
from ovdu.names import name_key

MAX_LISTING_BYTES = 256 * 2**20

# A picture that is listed for training must never be tested on, whatever else lists it.
_PRECEDENCE: tuple[Side | None, ...] = ("train", "validation", "test", None)


def listed_picture(
    folder: Path, relative: str, name: str, domain: str, label: str | None, side: Side | None
) -> Picture | Skipped:
    """The file at `relative`, with its accents encoded as typed, as on Linux or as on macOS."""
    for spelling in (relative, normalize("NFC", relative), normalize("NFD", relative)):
        if os.path.isfile(os.path.join(folder, spelling)):  # noqa: PTH113, PTH118  never raises, and is faster
            return Picture(portable_name(name), domain, label, side, folder / spelling)
    return Skipped(str(folder / relative), "listed, but missing")


def catalogue_listed(entries: Iterable[Picture | Skipped], origin: str) -> Catalogue:
    """One picture for each name, with the entries that cannot be used among the skipped."""
    pictures: dict[str, Picture] = {}
    skipped: dict[str, Skipped] = {}
    on_two_sides: set[str] = set()
    contradicted: set[str] = set()
    for entry in entries:
        if isinstance(entry, Skipped):
            skipped[entry.path] = entry
        elif (earlier := pictures.setdefault(entry.name, entry)) is not entry:
            if _cell(earlier) != _cell(entry):
                contradicted.add(entry.name)
            elif earlier.side and entry.side and earlier.side != entry.side:
                on_two_sides.add(entry.name)
            pictures[entry.name] = min(earlier, entry, key=lambda picture: _PRECEDENCE.index(picture.side))
    for name in sorted(contradicted):
        location = pictures.pop(name).location
        skipped[location] = Skipped(location, "listed with two different domains or classes")

    if not pictures:
        found = describe_skipped(list(skipped.values())) or "it has no rows"
        raise OvduError(f"{origin} names no usable picture ({found}). Check its paths and columns.")
    warn_of("Pictures listed on two sides, and kept out of the test", sorted(on_two_sides))
    return Catalogue.of(list(pictures.values()), skipped.values())


def _cell(picture: Picture) -> tuple[str, str]:
    return name_key(picture.domain), name_key(picture.label or "")
