"""Small data sets for the tests of `ovdu.data`."""

import hashlib
import io
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from PIL import Image

from ovdu.data.catalogue import Catalogue, Picture
from ovdu.data.source import Source, read_catalogue

DOMAINS = ("photo", "sketch")
CLASSES = ("alarm_clock", "dog", "train")


def picture_bytes(identity: str) -> bytes:
    """A tiny picture whose bytes are decided by `identity`."""
    return saved(Image.frombytes("RGB", (2, 2), hashlib.sha256(identity.encode()).digest()), "BMP")


def saved(image, kind, **options) -> bytes:
    image.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def paths(*levels, count=2):
    """Every combination of folder names, each with `count` files. A plain string is a single folder."""
    choices = [(level,) if isinstance(level, str) else level for level in levels]
    return [
        "/".join((*folders, f"{index:02}.png")) for folders in product(*choices) for index in range(count)
    ]


def write_pictures(root: Path, names) -> Path:
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(picture_bytes(name))
    return root


def read(data, *, forget=(), class_folders=False, **options) -> Catalogue:
    return read_catalogue(Source.of(data, **options), forget=forget, class_folders=class_folders)


def rows(catalogue):
    return sorted((p.name, p.domain, p.label, p.side) for p in catalogue.pictures)


@dataclass
class MemoryFile:
    name: str
    content: bytes
    reads: int = 0

    def read_bytes(self):
        self.reads += 1
        return self.content

    def __str__(self):
        return self.name


def in_memory(names, *, content=None, classes=True) -> Catalogue:
    """`<domain>/<class>/[<side>/]<file>` names as a catalogue. `content` replaces some files' bytes."""
    pictures = []
    for name in names:
        domain, label, *rest = name.split("/")
        file = MemoryFile(name, (content or {}).get(name, picture_bytes(name)))
        side = rest[0] if len(rest) > 1 else None
        pictures.append(Picture(name, domain, label if classes else None, side, file))
    return Catalogue.of(pictures)
