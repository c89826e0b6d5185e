"""Reading Hugging Face `datasets`: a hub id, Parquet files, or a folder from `save_to_disk`."""

import glob
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from ovdu.data.catalogue import SIDE_WORDS, Catalogue, Picture, Skipped
from ovdu.data.readers.columns import empty_role, match_columns, parse_side
from ovdu.data.readers.rows import catalogue_listed
from ovdu.data.readers.walk import portable_name, visible_files
from ovdu.errors import OvduError, import_extra
from ovdu.progress import track, working

_UNNAMED_SPLIT = "rows"
# The hub's CIFAR-100 has been published with `crab` cut short.
_MISSPELT = {("fine_label", "cra"): "crab"}


@dataclass(frozen=True, slots=True)
class _Row:
    table: str
    pictures: Any
    """A memory-mapped Arrow column, which threads may share."""
    index: int
    folder: Path
    """What the paths of pictures that are not embedded start from."""

    def read_bytes(self) -> bytes:
        value = self.pictures[self.index].as_py()
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path")
        if isinstance(value, str):
            return (self.folder / value).read_bytes()
        return value if isinstance(value, bytes) else b""

    def __str__(self) -> str:
        return f"{self.table}, row {self.index}"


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
    return _catalogue(splits, hub_id, Path(), columns)


def read_saved(folder: Path, columns: Mapping[str, str]) -> Catalogue:
    with _loading(str(folder), "Save it again with save_to_disk.") as datasets:
        loaded = datasets.load_from_disk(str(folder))
    splits = loaded if isinstance(loaded, dict) else {_UNNAMED_SPLIT: loaded}
    return _catalogue(splits, str(folder), folder, columns)


def read_parquet(folder: Path, files: Sequence[Path], columns: Mapping[str, str]) -> Catalogue:
    """A file's side is a word of its path, as in `data/test-00000-of-00002.parquet`."""
    by_split: dict[str, list[str]] = {}
    for file in files:
        words = re.split(r"[^a-z]+", file.relative_to(folder).as_posix().lower())
        split = next((word for word in reversed(words) if word in SIDE_WORDS), _UNNAMED_SPLIT)
        by_split.setdefault(split, []).append(glob.escape(str(file)))
    origin = str(files[0] if len(files) == 1 else folder)
    with _loading(origin, "Check that the Parquet files are complete and share their columns.") as datasets:
        splits = {
            split: datasets.Dataset.from_parquet(paths)
            for split, paths in track(by_split.items(), "Reading Parquet files")
        }
    return _catalogue(splits, origin, folder, columns)


@contextmanager
def _loading(origin: str, remedy: str) -> Iterator[Any]:
    """The `datasets` module, silenced, with its failures turned into messages."""
    datasets = import_extra("datasets", extra="datasets", purpose=f"Reading {origin} as a data set")
    verbosity, had_bars = datasets.logging.get_verbosity(), datasets.is_progress_bar_enabled()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    datasets.disable_progress_bars()
    try:
        yield datasets
    except Exception as error:  # the network, Arrow and `datasets` each have exception types of their own
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise OvduError(f"Cannot load the data set {origin} ({cause}). {remedy}") from error
    finally:
        datasets.logging.set_verbosity(verbosity)
        if had_bars:
            datasets.enable_progress_bars()


def _catalogue(splits: Mapping[str, Any], origin: str, folder: Path, columns: Mapping[str, str]) -> Catalogue:
    tables = (_entries(splits[split], split, origin, folder, columns) for split in sorted(splits))
    return catalogue_listed(chain.from_iterable(tables), origin)


def _entries(
    dataset: Any, split: str, origin: str, folder: Path, columns: Mapping[str, str]
) -> Iterator[Picture | Skipped]:
    images = [name for name, feature in dataset.features.items() if type(feature).__name__ == "Image"]
    chosen = {"path": images[0], **columns} if len(images) == 1 else columns
    matched = match_columns(dataset.column_names, chosen, origin)
    table, pictures = f"{origin} ({split})", dataset.data.column(matched.pop("path"))
    texts = {role: _texts(dataset, column) for role, column in matched.items()}
    only_domain = Path(origin).stem
    for index, file_name in enumerate(_file_names(pictures)):
        file = _Row(table, pictures, index, folder)
        row = {role: values[index] for role, values in texts.items()}
        if role := empty_role(row):
            yield Skipped(str(file), f"no {role}")
            continue
        side = parse_side(row["split"], str(file)) if "split" in row else SIDE_WORDS.get(split)
        # Ending on the file's name orders a cell as the folders that the table was made from would.
        name = portable_name(split, f"{index:09d}", *filter(None, [file_name]))
        yield Picture(name, row.get("domain", only_domain), row.get("class"), side, file)


def _texts(dataset: Any, column: str) -> list[str]:
    """A column of strings or of class indices, as names. An index of -1 means that there is none."""
    values = dataset.data.column(column).to_pylist()
    if names := getattr(dataset.features[column], "names", None):
        by_index = {index: _MISSPELT.get((column, name), name) for index, name in enumerate(names)}
        values = [by_index.get(value) for value in values]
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
