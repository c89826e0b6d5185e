"""Where the data is, and which reader turns it into a catalogue."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from ovdu.config import Settings
from ovdu.data.catalogue import Catalogue, Skipped, describe_skipped, no_pictures
from ovdu.data.class_names import name_classes
from ovdu.data.listing import ARCHIVE, Tree, scan_tree
from ovdu.data.readers import tables
from ovdu.data.readers.folders import Layout, read_domain_folders, read_tree
from ovdu.data.readers.list_files import find_lists, read_lists
from ovdu.data.readers.manifest import MANIFEST_SUFFIXES, list_sorted, read_manifest, read_sorted
from ovdu.data.readers.rows import ROLE_NAMES, NoPicturesError
from ovdu.errors import OvduError, a_few, unknown
from ovdu.names import loose_key, name_key

_FILE_SUFFIXES = (*MANIFEST_SUFFIXES, ".txt", ".parquet")
_MINI_LISTS = Path("domainnet/splits_mini")
_BENCHMARKS = {
    "pacs": "flwrlabs/pacs",
    "office-home": "flwrlabs/office-home",
    "cifar-100": "uoft-cs/cifar100",
    # Its lists cut across DomainNet's own split, so no filter of a hub copy reproduces it.
    "mini-domainnet": str(_MINI_LISTS),
}


class Source(Settings):
    """Everything needed to read the same data again."""

    location: str | None = None
    """A folder, manifest, list file, Parquet file, hub id or benchmark name."""
    domains: dict[str, str] = Field(default_factory=dict)
    """In place of `location`: a folder for each domain, read to any depth and without classes."""
    layout: Layout | None = None
    """What the levels of a folder tree hold. Unset: decided from the folders' names."""
    class_names: str | None = None
    """A file that says how classes read in prompts."""
    columns: dict[str, str] = Field(default_factory=dict)
    """The column of a manifest or table that plays each role, where its name does not say."""
    imagenet_classes: Literal["all", "present"] = "all"
    """Which classes are candidates if the data has only some. Exactly 200 always count as `present`."""
    unsorted: bool = False
    """Whether pictures that have no domain are kept, to be pseudo-labelled from a description."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.location or self.domains):
            raise OvduError("No pictures were given. Give DATA, or --domain NAME=FOLDER for each domain.")
        if self.location and self.domains:
            raise OvduError("Give either DATA or --domain NAME=FOLDER for each domain, but not both.")
        keys = {name_key(domain) for domain in self.domains} - {""}
        if len(keys) < len(self.domains):
            raise OvduError(f"Each --domain needs a name of its own, not {list(self.domains)}.")
        for role in self.columns:
            if role not in (*ROLE_NAMES, "sides"):
                raise unknown("--column role", role, ROLE_NAMES)
        return self

    @classmethod
    def of(cls, data: str | Path | Mapping[str, str | Path] | None, **options: Any) -> Self:
        """Local paths become absolute, so that a run finds its data from any working directory."""
        values = {key: value for key, value in options.items() if value}
        if isinstance(data, Mapping):
            values["domains"] = data
        elif data:
            values["location"] = _absolute(data) if _exists(data) else str(data)
        if "domains" in values:
            values["domains"] = {name: _absolute(folder) for name, folder in values["domains"].items()}
        if "class_names" in values:
            values["class_names"] = _absolute(values["class_names"])
        return cls.parse(values)


def read_catalogue(source: Source, *, forget: Sequence[str] = (), class_folders: bool = False) -> Catalogue:
    """List the pictures of `source`, without decoding any.

    A single level of folders is read as domains, or as classes if `class_folders` is set.
    """
    location = source.location
    if location and not _exists(location):
        by_key = {loose_key(name): place for name, place in _BENCHMARKS.items()}
        location = by_key.get(loose_key(location), location)
    if not location:
        catalogue = read_domain_folders(source.domains)
    elif not _exists(location):
        catalogue = _read_remote(location, source)
    elif Path(location).is_dir():
        catalogue = _read_folder(Path(_absolute(location)), source, forget, class_folders=class_folders)
    else:
        catalogue = _read_file(Path(_absolute(location)), source)
    if not catalogue.pictures:
        raise OvduError(
            f"{location} has no usable picture ({describe_skipped(catalogue.skipped)}). See --layout."
        )
    if source.columns.get("split") == "none":
        pictures = tuple(replace(picture, side=None) for picture in catalogue.pictures)
        catalogue = replace(catalogue, pictures=pictures)
    names = Path(source.class_names) if source.class_names else None
    return name_classes(catalogue, names, present_only=source.imagenet_classes == "present")


def _read_folder(folder: Path, source: Source, forget: Sequence[str], *, class_folders: bool) -> Catalogue:
    if tables.is_saved_dataset(folder):
        return tables.read_saved(folder, source.columns)
    tree = scan_tree(folder)
    try:
        return _read_contents(tree, source, forget, class_folders=class_folders)
    except OvduError as error:
        if not (archives := [each.path for each in tree.skipped if each.reason == ARCHIVE]):
            raise
        raise OvduError(
            f"{folder} holds archives, which are not read: {a_few(archives)}. Unpack those that hold its "
            f"pictures.{f' As for the rest: {error}' if tree.folders else ''}"
        ) from error


def _read_contents(tree: Tree, source: Source, forget: Sequence[str], *, class_folders: bool) -> Catalogue:
    if source.layout is None and (lists := find_lists(tree.root)):
        return _report_unlisted(read_lists(lists), tree, "in no list")
    # A repository may keep previews beside its Parquet files, so one folder of pictures is allowed.
    if len(tree.folders) <= 1 and (files := tables.find_parquet(tree.root)):
        try:
            catalogue = tables.read_parquet(tree.root, files, source.columns)
            return _report_unlisted(catalogue, tree, "in no table", files)
        except NoPicturesError:
            if not tree.folders:
                raise
    if not tree.folders:
        raise OvduError(f"{no_pictures(tree.root, tree.skipped)} A manifest is given by its own path.")
    return read_tree(tree, source.layout, forget, class_folders=class_folders, unsorted=source.unsorted)


def _report_unlisted(catalogue: Catalogue, tree: Tree, reason: str, read: Sequence[Path] = ()) -> Catalogue:
    """Add the files of `tree` that its lists or tables do not mention to those that are skipped."""
    known = {each.location for each in catalogue.pictures} | {each.path for each in catalogue.skipped}
    known.update(map(str, read))
    rest = [*tree.skipped, *(Skipped(str(file), reason) for files in tree.folders.values() for file in files)]
    unlisted = tuple(each for each in rest if each.path not in known)
    return replace(catalogue, skipped=catalogue.skipped + unlisted)


def _read_file(file: Path, source: Source) -> Catalogue:
    suffix = file.suffix.lower()
    if manifest := read_sorted(file):
        return list_sorted(manifest)[0]
    if suffix in MANIFEST_SUFFIXES:
        return read_manifest(file, source.columns, unsorted=source.unsorted)
    if suffix == ".txt":
        return read_lists([file])
    if suffix == ".parquet":
        return tables.read_parquet(file.parent, [file], source.columns)
    raise OvduError(
        f"{file} is not a folder, nor one of {', '.join(_FILE_SUFFIXES)}. "
        "Unpack an archive first, and save a spreadsheet as CSV."
    )


def _read_remote(location: str, source: Source) -> Catalogue:
    if location == str(_MINI_LISTS):
        raise OvduError(
            f"Mini-DomainNet is not downloaded for you, and there is no {_MINI_LISTS.absolute()}. Unpack "
            "DomainNet's clipart, painting, real and sketch (http://ai.bu.edu/M3SDA/; non-commercial "
            f"research and education only) into ./{_MINI_LISTS.parent}, and the lists that DATASETS.md "
            f"of https://github.com/KaiyangZhou/Dassl.pytorch links to into ./{_MINI_LISTS}. "
            "If you have them elsewhere, give that splits_mini folder as DATA."
        )
    hub_id = re.fullmatch(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*", location)
    # `data/pcas` is taken for a mistyped path, and not a hub id, if there is a folder `data`.
    if hub_id and not _exists(hub_id["owner"]) and not location.lower().endswith(_FILE_SUFFIXES):
        return tables.read_hub(location, source.columns)
    if "/" in location:
        raise OvduError(f"There is no file or folder at {location}. Check the path.")
    raise OvduError(f"There is no file or folder '{location}'. {unknown('benchmark', location, _BENCHMARKS)}")


def _exists(path: str | Path) -> bool:
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111  these never raise


def _absolute(path: str | Path) -> str:
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111  a link keeps its own name
