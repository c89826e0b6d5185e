"""Matching names as people spell them, and shortening those that are paths."""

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
    """For columns and benchmarks, where a hyphen makes no difference either."""
    return name_key(name.replace("-", ""))


def cell_key(name: str) -> str:
    """For domains and classes as people type and spreadsheets save them: `3.0` is `3`, `photo.` `photo`."""
    plain = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name)))
    key = name_key(plain).rstrip(".") or name_key(name)
    return str(int(float(key))) if _WHOLE_NUMBER.fullmatch(key) and float(key).is_integer() else key


def match_name(kind: str, name: str, choices: Iterable[str]) -> str:
    """The choice that `name` spells."""
    by_key = {name_key(choice): choice for choice in choices}
    if name_key(name) not in by_key:
        raise unknown(kind, name, by_key.values())
    return by_key[name_key(name)]


def matching_choices(names: Iterable[str], choices: Iterable[str]) -> tuple[str, ...]:
    """The choices that any of `names` spells, in their own order."""
    keys = set(map(name_key, names))
    return tuple(choice for choice in choices if name_key(choice) in keys)


def as_words(labels: Collection[str]) -> dict[str, str]:
    """`001.Grey_Heron` is a grey heron, and `AnnualCrop` an annual crop. A lone `747_jet` stays."""
    are_numbered = len(labels) > 1 and all(map(_NUMBERING.match, labels))
    bare = {
        label: _NUMBERING.sub("", label) if are_numbered or label[0] == "0" else label for label in labels
    }
    return {label: " ".join(_WORD_BREAK.sub(" ", name).lower().split()) for label, name in bare.items()}


def printable(text: str) -> str:
    """A name in another encoding holds bytes that are no characters. They are spelt out."""
    return text.encode(errors="backslashreplace").decode()


def require_utf8(*texts: str) -> None:
    for text in texts:
        if printable(text) != text:
            raise OvduError(
                f"'{printable(text)}' is not UTF-8 text. Set the terminal to UTF-8, or rename the file."
            )


def distinct_endings(paths: Sequence[str]) -> list[str]:
    """The last parts of each path, and as few of them as tell it from the others."""
    parts = [Path(each).expanduser().resolve().parts for each in paths]
    counts = Counter(each[start:] for each in set(parts) for start in range(len(each)))
    starts = (max(start for start in range(len(each)) if counts[each[start:]] == 1) for each in parts)
    return [PurePath(*each[start:]).as_posix() for each, start in zip(parts, starts, strict=True)]


def short_name(name: str) -> str:
    """A model, method or data set without its folders, which a file that is passed on should not reveal."""
    path = PurePath(name)
    architecture, has_weights_file, _ = name.partition("//")  # open_clip:ViT-B-16//folder/weights.pt
    if has_weights_file:
        return f"{architecture}/{path.name}"
    return path.name if path.is_absolute() else name
