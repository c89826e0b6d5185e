"""Reading Hugging Face `datasets`: a hub id, Parquet files, or a folder from `save_to_disk`."""

import glob
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from ovdu.data.catalogue import SIDE_WORDS, Catalogue, Picture, Skipped, read_picture_file, side_in
from ovdu.data.listing import portable_name, visible_files
from ovdu.data.readers.rows import (
    catalogue_of_rows,
    listed_picture,
    match_columns,
    missing_role,
    parse_side,
    refuse_multiple_labels,
)
from ovdu.errors import OvduError, detail, import_extra, refused_path
from ovdu.files import refuse_placeholders
from ovdu.progress import silenced, track, working

_UNNAMED_SPLIT = "rows"
# The hub's CIFAR-100 has been published with `crab` cut short.
_CORRECTIONS = {("fine_label", "cra"): "crab"}


@dataclass(frozen=True, slots=True)
class _Row:
    table: str
    pictures: Any
    """A memory-mapped Arrow column, which threads may share."""
    index: int
    folder: Path
    """The folder that a row's path is relative to, if the row does not embed its picture."""

    def read_bytes(self) -> bytes:
        value = self.pictures[self.index].as_py()
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path")
        if isinstance(value, str):
            return read_picture_file(self.folder / value)
        return value if isinstance(value, bytes) else b""

    def __str__(self) -> str:
        return f"{self.table}, row {self.index}"


class _Table(NamedTuple):
    dataset: Any
    split: str
    subset: str = ""
    """It serves as the domain if there are several subsets, and no column gives one."""


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or any(folder.glob("data-*.arrow"))


def find_parquet(folder: Path) -> list[Path]:
    found = visible_files(folder, skipped=[])
    return [place / name for place, names in found for name in names if name.lower().endswith(".parquet")]


def read_hub(hub_id: str, columns: Mapping[str, str]) -> Catalogue:
    remedy = "No such local path exists either. Check the name and the network, and log in if it is gated."
    with _loading(hub_id, remedy) as datasets, working(f"Fetching {hub_id}"):
        # `datasets` dropped loading scripts in version 4, so this runs no code from the hub.
        splits = datasets.load_dataset(hub_id)
    return _catalogue([_Table(splits[name], name) for name in splits], hub_id, Path(), columns)


def read_saved(folder: Path, columns: Mapping[str, str]) -> Catalogue:
    refuse_placeholders(folder.rglob("*.arrow"))
    with _loading(str(folder), "Save it again with save_to_disk.") as datasets:
        loaded = datasets.load_from_disk(str(folder))
    splits = loaded if isinstance(loaded, dict) else {_UNNAMED_SPLIT: loaded}
    return _catalogue([_Table(splits[name], name) for name in splits], str(folder), folder, columns)


def read_parquet(folder: Path, files: Sequence[Path], columns: Mapping[str, str]) -> Catalogue:
    """Read each file on its own, since each has its own names for the class indices.

    A word of a file's path gives its side. Its folders, other than a side or `data`, give its subset.
    """
    origin, tables = str(files[0] if len(files) == 1 else folder), []
    refuse_placeholders(files)
    with _loading(origin, "Check that the Parquet files are complete.") as datasets:
        for file in track(files, "Reading Parquet files"):
            path = file.relative_to(folder)
            words = re.split(r"[^a-z]+", path.as_posix().lower())
            split = next((word for word in reversed(words) if word in SIDE_WORDS), _UNNAMED_SPLIT)
            subset = "/".join(part for part in path.parts[:-1] if part != "data" and not side_in(part))
            tables.append(_Table(datasets.Dataset.from_parquet(glob.escape(str(file))), split, subset))
    if len({table.subset for table in tables}) == 1:
        tables = [table._replace(subset="") for table in tables]
    if len({frozenset(table.dataset.column_names) for table in tables}) > 1:
        raise OvduError(f"The Parquet files in {origin} have different columns. Give one subset's folder.")
    return _catalogue(tables, origin, folder, columns)


@contextmanager
def _loading(origin: str, remedy: str) -> Iterator[Any]:
    """The `datasets` module, silenced, with its failures turned into messages."""
    datasets = import_extra("datasets", extra="datasets", purpose=f"Reading {origin} as a data set")
    try:
        with silenced(datasets.logging):
            yield datasets
    except Exception as error:  # the network, Arrow and `datasets` each have exception types of their own
        cause = detail(error.__cause__ or error)
        if refusal := refused_path(error):
            cause = f"the system refuses {refusal}"
            remedy = "Check its permissions. `datasets` has a cache in the home folder; HF_HOME moves it."
        raise OvduError(f"Cannot load the data set {origin} ({cause}). {remedy}") from error


def _catalogue(tables: Sequence[_Table], origin: str, folder: Path, columns: Mapping[str, str]) -> Catalogue:
    entries, rows = [], Counter[str]()
    for table in sorted(tables, key=lambda table: table.split):
        entries.append(_entries(table, rows[table.split], origin, folder, columns))
        rows[table.split] += len(table.dataset)
    return refuse_multiple_labels(catalogue_of_rows(chain.from_iterable(entries), origin), origin)


def _entries(
    source: _Table, first_row: int, origin: str, folder: Path, columns: Mapping[str, str]
) -> Iterator[Picture | Skipped]:
    dataset, split, subset = source
    images = [name for name, feature in dataset.features.items() if type(feature).__name__ == "Image"]
    chosen = {"path": images[0], **columns} if len(images) == 1 else columns
    matched = match_columns(dataset.column_names, chosen, origin)
    table, pictures = f"{origin} ({split})", dataset.data.column(matched.pop("path"))
    texts = {role: _texts(dataset, column) for role, column in matched.items()}
    paths = pictures.to_pylist() if pictures.type in ("string", "large_string") else None
    only_domain = subset or Path(origin).stem
    for index, file_name in enumerate(_file_names(pictures)):
        file = _Row(table, pictures, index, folder)
        row = {role: values[index] for role, values in texts.items()}
        if role := missing_role(row):
            yield Skipped(str(file), f"no {role}")
            continue
        side = parse_side(row["split"], columns, str(file)) if "split" in row else side_in(split)
        # The name ends in the file's, so that a table gives the same split as the folders it was made from.
        name = portable_name(split, f"{first_row + index:09d}", *filter(None, [file_name]))
        fields = name, row.get("domain", only_domain), row.get("class"), side
        yield listed_picture(folder / (paths[index] or ""), *fields) if paths else Picture(*fields, file)


def _texts(dataset: Any, column: str) -> list[str]:
    """A column of strings or of class indices, as names. An index of -1 means that there is none."""
    values = dataset.data.column(column).to_pylist()
    if names := getattr(dataset.features[column], "names", None):
        by_index = {index: _CORRECTIONS.get((column, name), name) for index, name in enumerate(names)}
        values = [by_index.get(value) for value in values]
    # Some writers store names as bytes.
    values = [value.decode(errors="replace") if isinstance(value, bytes) else value for value in values]
    return ["" if value is None else str(value).strip() for value in values]


def _file_names(pictures: Any) -> list[str]:
    """Each picture's file name, where the table kept it, without touching the pictures' bytes."""
    fields = [field.name for field in getattr(pictures.type, "fields", [])]
    if "path" in fields:
        paths = pictures.flatten()[fields.index("path")].to_pylist()
    elif "string" in str(pictures.type):
        paths = pictures.to_pylist()
    else:
        paths = [None] * len(pictures)
    return [re.split(r"[/\\]", path or "")[-1] for path in paths]
