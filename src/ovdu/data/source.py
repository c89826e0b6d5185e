"""Where the data is, and which reader turns it into a catalogue."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from ovdu.config import Settings
from ovdu.data.catalogue import Catalogue
from ovdu.data.folders import read_domain_folders, read_tree
from ovdu.data.layout import Layout
from ovdu.data.walk import scan_tree


class Source(Settings):
    location: str | None = None
    domains: dict[str, str] = {}  # noqa: RUF012
    layout: Layout | None = None
    class_names: str | None = None
    columns: dict[str, str] = {}  # noqa: RUF012

    @classmethod
    def of(cls, data: str | Path | Mapping[str, str | Path] | None, **options: Any) -> Self:
        if isinstance(data, Mapping):
            return cls.parse({"domains": {k: str(Path(v).resolve()) for k, v in data.items()}, **options})
        return cls.parse({"location": data and str(Path(data).resolve()), **options})


def read_catalogue(source: Source, *, forget: Sequence[str] = (), class_folders: bool = False) -> Catalogue:
    if source.location is None:
        return read_domain_folders(source.domains)
    return read_tree(scan_tree(Path(source.location)), source.layout, forget, class_folders=class_folders)
