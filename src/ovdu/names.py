"""Matching names however people spell them, and shortening names that are paths."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PurePath

from ovdu.errors import OvduError, unknown

_NUMBERING = re.compile(r"^n?\d+[._\- ]+(?=[^\W\d])")
_WHOLE_NUMBER = re.compile(r"\d{1,9}\.0+|\d(\.\d+)?e\+0\d")
_WORD_BREAK = re.compile(r"_|(?<=[a-z]{2})(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")


def name_key(name: str) -> str:
    """What two spellings of one name share: `Real World`, `real_world` and `RealWorld` agree."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFC", name)).casefold()


def loose_key(name: str) -> str:
    """A `name_key` that also ignores hyphens, for the names of columns and benchmarks."""
    return name_key(name.replace("-", ""))


def cell_key(name: str) -> str:
    """A `name_key` for the cells of a table, under which `3.0` equals `3`, and `photo.` equals `photo`."""
    plain = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name)))
    key = name_key(plain).rstrip(".") or name_key(name)
    return str(int(float(key))) if _WHOLE_NUMBER.fullmatch(key) and float(key).is_integer() else key


def match_name(kind: str, name: str, choices: Iterable[str]) -> str:
    """The choice that `name` matches, or an error that suggests the nearest."""
    by_key = {name_key(choice): choice for choice in choices}
    if name_key(name) not in by_key:
        raise unknown(kind, name, by_key.values())
    return by_key[name_key(name)]


def matching_choices(names: Iterable[str], choices: Iterable[str]) -> tuple[str, ...]:
    """The choices that any of `names` matches, in their own order."""
    keys = set(map(name_key, names))
    return tuple(choice for choice in choices if name_key(choice) in keys)


def as_words(labels: Collection[str]) -> dict[str, str]:
    """Each label as it reads in a prompt: `001.Grey_Heron` is "grey heron", and `AnnualCrop` "annual crop".

    A leading number is dropped only if it starts with 0 or all labels have one, so `747_jet` keeps its own.
    """
    are_numbered = len(labels) > 1 and all(map(_NUMBERING.match, labels))
    unnumbered = {
        label: _NUMBERING.sub("", label) if are_numbered or label[0] == "0" else label for label in labels
    }
    return {label: " ".join(_WORD_BREAK.sub(" ", name).lower().split()) for label, name in unnumbered.items()}


def printable(text: str) -> str:
    """Escape the undecodable bytes that a file name in another encoding holds."""
    return text.encode(errors="backslashreplace").decode()


def require_utf8(*texts: str) -> None:
    for text in texts:
        if printable(text) != text:
            raise OvduError(
                f"'{printable(text)}' is not UTF-8 text. Set the terminal to UTF-8, or rename the file."
            )


def distinct_endings(paths: Sequence[str]) -> list[str]:
    """The shortest ending of each path that distinguishes it from the others."""
    parts = [Path(each).expanduser().resolve().parts for each in paths]
    counts = Counter(each[start:] for each in set(parts) for start in range(len(each)))
    starts = (max(start for start in range(len(each)) if counts[each[start:]] == 1) for each in parts)
    return [PurePath(*each[start:]).as_posix() for each, start in zip(parts, starts, strict=True)]


def short_name(name: str) -> str:
    """A model's, method's or data set's name without local folders, which shared files must not reveal."""
    path = PurePath(name)
    architecture, has_weights_file, _ = name.partition("//")  # open_clip:ViT-B-16//folder/weights.pt
    if has_weights_file:
        return f"{architecture}/{path.name}"
    return path.name if path.is_absolute() else name
