"""The names that classes have in prompts: ImageNet's for WordNet ids, and those of `--class-names`."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from ovdu.data.catalogue import Catalogue
from ovdu.data.readers.folders import is_wnid
from ovdu.data.readers.rows import DELIMITERS, CsvFile
from ovdu.errors import OvduError, a_few, import_extra
from ovdu.files import read_text
from ovdu.names import cell_key, name_key
from ovdu.progress import note, warn_of

# The name is the rest of the line, since it may hold commas.
_SEPARATED = re.compile(r'(?P<label>"[^"]+" *|[^,;\t|=:]+)[,;\t|=:](?P<name>.*)')
# A space separates only after a code, as in `n01440764 tench`, or `hot dog` would rename the class `hot`.
_SPACED = re.compile(r"(?P<label>n?\d+) (?P<name>.*)")
# A third column is told from a comma inside a name by the lack of a space after it.
_THREE_CELLS = re.compile(r'("[^"]*"|[^",;\t|]+)([,;\t|])("[^"]*"|[^",;\t|]+)\2[^\s,;|]')

_RENDITION_CLASSES = 200
"""ImageNet-R and ImageNet-A have this many classes, and their published accuracies are 200-way."""

_Row = tuple[str, str, str]
"""A line of a names file, the class as it is written there, and its name."""


def name_classes(catalogue: Catalogue, file: Path | None, *, present_only: bool = False) -> Catalogue:
    """`catalogue` with ImageNet's names for WordNet ids, and the names in `file` over all others."""
    if file and not catalogue.classes:
        raise OvduError("The data has no classes for --class-names to name. Leave it out, or see --layout.")
    classes, names = catalogue.classes, dict(catalogue.class_names)
    if classes and all(map(is_wnid, classes)):
        imagenet = _imagenet_names()
        names |= {wnid: imagenet[wnid] for wnid in classes if wnid in imagenet}
        # A sample of ImageNet is still scored over all its classes, as published figures are.
        if imagenet.keys() > set(classes) and not present_only and len(classes) != _RENDITION_CLASSES:
            note(
                f"The data has {len(classes)} of ImageNet's classes, and all {len(imagenet)} compete. "
                "ovdu eval --imagenet-classes present lets only those compete."
            )
            classes, names = tuple(imagenet), imagenet
    if file:
        names |= _read_names(file, classes)
    by_name = defaultdict(list)
    for label in classes if file or not all(map(is_wnid, classes)) else ():  # ImageNet repeats two names
        by_name[name_key(names[label])].append(label)
    ambiguous = [f"{' = '.join(same)} ('{names[same[0]]}')" for same in by_name.values() if len(same) > 1]
    warn_of(
        "Classes that have one prompt and cannot be told apart, unless --class-names FILE does", ambiguous
    )
    codes = [label for label in classes if cell_key(names[label]).isdecimal() or is_wnid(names[label])]
    warn_of("Classes that prompts will call by a number, unless --class-names FILE names them", codes)
    return replace(catalogue, classes=classes, class_names=names)


def _imagenet_names() -> dict[str, str]:
    purpose = "Naming ImageNet's classes"
    open_clip = import_extra("open_clip", extra="open-clip", purpose=purpose)
    timm_data = import_extra("timm.data", extra="open-clip", purpose=purpose)
    wnids = timm_data.ImageNetInfo("imagenet-1k").label_names()
    return dict(zip(wnids, open_clip.IMAGENET_CLASSNAMES, strict=True))


def _read_names(file: Path, classes: Collection[str]) -> dict[str, str]:
    by_key = {cell_key(label): label for label in classes}
    names: dict[str, str] = {}
    ignored = []
    for line, written, spaced_name in _rows(file, by_key):
        label, name = by_key.get(cell_key(written)), " ".join(spaced_name.split())
        if not label or not name:
            ignored.append(repr(line[:60]))
        elif names.setdefault(label, name) != name:
            raise OvduError(f"{file} calls '{label}' both '{names[label]}' and '{name}'. Keep one line.")
    if not names:
        raise OvduError(
            f"{file} names none of the data's classes ({a_few(list(classes))}). Write one class a line, "
            "then a comma, then the name to use; or head two columns of a table `class` and `name`."
        )
    warn_of(f"Lines of {file} that do not name one of the data's classes, and are ignored", ignored)
    return names


def _rows(file: Path, class_keys: Collection[str]) -> list[_Row]:
    """Read a table with the columns `class` and `name` or, without such a header, one pair a line."""
    text = re.sub(r"(?m)^#.*", "", read_text(file))
    table = CsvFile.parse(file, text, lambda names: {"class", "name"} <= set(map(name_key, names)))
    columns = {name_key(name): name for name in table.header if name_key(name) in ("class", "name")}
    if len(columns) < 2:
        lines = [line for line in text.splitlines() if line.strip(f"{DELIMITERS} ")]
        if len(lines) > 1 and all(_THREE_CELLS.match(line) for line in lines):
            raise OvduError(
                f"{file} has three columns or more, and no header that says which holds the name. Head two "
                "of them `class` and `name`, or put quotes round a name that holds a comma."
            )
        return [_plain_row(line, class_keys) for line in lines]
    found = table.rows(columns, lambda value: cell_key(value) in class_keys)
    rows = (row for _, row in found if any(row.values()))
    return [(table.delimiter.join(row.values()), row["class"], row["name"]) for row in rows]


def _plain_row(line: str, class_keys: Collection[str]) -> _Row:
    for pattern in (_SEPARATED, _SPACED):
        match = pattern.fullmatch(line.strip())
        if match and cell_key(label := match["label"].strip('" ')) in class_keys:
            return line, label, match["name"].strip(f'{DELIMITERS}" ')
    return line, "", ""
