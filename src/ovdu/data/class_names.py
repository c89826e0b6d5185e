"""How classes read in prompts, where their folders or columns do not say."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from ovdu.data.catalogue import Catalogue
from ovdu.data.layout import is_wnid
from ovdu.data.messages import a_few, warn_of
from ovdu.errors import OvduError, import_extra
from ovdu.files import read_lines
from ovdu.names import name_key

# The name is the rest of the line, since it may hold commas.
_SEPARATED = re.compile(r'(?P<label>"[^"]+" *|[^,;\t|=:]+)[,;\t|=:](?P<name>.*)')
# Only after a code, as in CoOp's `n01440764 tench`: `hot dog` must not rename the class `hot`.
_SPACED = re.compile(r"(?P<label>n?\d+) (?P<name>.*)")


def name_classes(catalogue: Catalogue, file: Path | None) -> Catalogue:
    """`catalogue` with ImageNet's names for WordNet ids, and the names in `file` over all others."""
    if file and not catalogue.classes:
        raise OvduError("The data has no classes for --class-names to name. Leave it out, or see --layout.")
    classes, names = catalogue.classes, dict(catalogue.class_names)
    if classes and all(map(is_wnid, classes)):
        imagenet = _imagenet_names()
        names |= {wnid: imagenet[wnid] for wnid in classes if wnid in imagenet}
        # A sample of ImageNet is still scored over all its classes, as published figures are.
        if imagenet.keys() >= set(classes):
            classes, names = tuple(imagenet), imagenet
    if file:
        names |= _read_names(file, classes)
    codes = [label for label in classes if names[label].isdecimal() or is_wnid(names[label])]
    warn_of("Classes that prompts will call by a number, unless --class-names FILE names them", codes)
    return replace(catalogue, classes=classes, class_names=names)


def _imagenet_names() -> dict[str, str]:
    purpose = "Naming ImageNet's classes"
    open_clip = import_extra("open_clip", extra="open-clip", purpose=purpose)
    timm_data = import_extra("timm.data", extra="open-clip", purpose=purpose)
    wnids = timm_data.ImageNetInfo("imagenet-1k").label_names()
    return dict(zip(wnids, open_clip.IMAGENET_CLASSNAMES, strict=True))


def _read_names(file: Path, classes: Collection[str]) -> dict[str, str]:
    by_key = {name_key(label): label for label in classes}
    lines = [line for line in read_lines(file) if line.strip(",;|") and not line.startswith("#")]
    names: dict[str, str] = {}
    ignored = []
    for line in lines:
        label, name = _parse_line(line, by_key)
        if label is None:
            ignored.append(repr(line[:60]))
        elif names.setdefault(label, name) != name:
            raise OvduError(f"{file} calls '{label}' both '{names[label]}' and '{name}'. Keep one line.")
    if not names:
        raise OvduError(
            f"{file} names none of the data's classes ({a_few(list(classes))}). "
            "Write one class a line, then a comma, then the name to use."
        )
    warn_of(f"Lines of {file} that do not name one of the data's classes, and are ignored", ignored)
    return names


def _parse_line(line: str, classes_by_key: dict[str, str]) -> tuple[str | None, str]:
    for pattern in (_SEPARATED, _SPACED):
        if match := pattern.fullmatch(line):
            label = classes_by_key.get(name_key(match["label"].strip('" ')))
            name = match["name"].strip(',;\t|" ')
            if label and name:
                return label, name
    return None, ""
