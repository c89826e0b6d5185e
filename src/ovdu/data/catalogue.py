"""What every source is turned into: pictures, each with a domain and perhaps a class."""

import hashlib
import re
import stat
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Protocol, TypeVar

from ovdu.errors import OvduError, a_few
from ovdu.names import as_words, cell_key, name_key
from ovdu.progress import warn

T = TypeVar("T")

MAX_PICTURE_BYTES = 2**30

UNSORTED = "unsure"
"""The domain of a picture that has none, where the source is read as unsorted."""

Side = Literal["train", "validation", "test"]

SIDE_WORDS: Mapping[str, Side] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "crossval", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout"), "test"),
}
_SIDE_WORD = re.compile(rf"(?<![a-z])({'|'.join(SIDE_WORDS)})(?:set|list)?(?![a-z])")


def side_in(name: str) -> tuple[Side | None, str]:
    """The one side that a word of `name` gives, as in `seg_test` or `val2017`, and the rest of the name."""
    found = {SIDE_WORDS[word] for word in _SIDE_WORD.findall(name.lower())}
    return (found.pop(), _SIDE_WORD.sub("", name.lower())) if len(found) == 1 else (None, name)


def read_picture_file(path: Path) -> bytes:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # reading a pipe or a device may never end
        raise OvduError("not a regular file")
    if status.st_size > MAX_PICTURE_BYTES:
        raise OvduError(f"over the limit of {MAX_PICTURE_BYTES // 2**20} MB for a picture")
    return path.read_bytes()


class Readable(Protocol):
    """A `Path`, or a row that stands in for one. Any thread may read it, and `str` says where it is."""

    def read_bytes(self) -> bytes: ...


@dataclass(frozen=True, slots=True)
class Picture:
    name: str
    """Identifies the picture inside its source, wherever the source is moved."""
    domain: str
    label: str | None
    side: Side | None
    """The side that the source itself puts the picture on."""
    file: Readable = field(compare=False)

    @property
    def location(self) -> str:
        return str(self.file)

    def read_bytes(self) -> bytes:
        try:
            return read_picture_file(self.file) if isinstance(self.file, Path) else self.file.read_bytes()
        except OSError as error:
            raise OvduError(f"cannot be opened ({error.strerror or error})") from error


@dataclass(frozen=True, slots=True)
class Sample:
    """A picture that was hashed and is known to decode."""

    picture: Picture
    sha256: str

    @property
    def name(self) -> str:
        return self.picture.name

    @property
    def domain(self) -> str:
        return self.picture.domain

    @property
    def label(self) -> str | None:
        return self.picture.label

    def unsorted(self) -> "Sample":
        return Sample(replace(self.picture, domain=UNSORTED, label=None), self.sha256)

    def is_intact(self) -> bool:
        try:
            return hashlib.sha256(self.picture.read_bytes()).hexdigest() == self.sha256
        except OvduError:
            return False


@dataclass(frozen=True, slots=True)
class Skipped:
    path: str
    reason: str


class PerPicture(list[T]):
    """A result for each picture, and the files that are no pictures."""

    def __init__(self, results: Iterable[T], skipped: Iterable[Skipped]) -> None:
        super().__init__(results)
        self.skipped = tuple(skipped)


@dataclass(frozen=True)
class Catalogue:
    """Either every picture with a domain has a class or none has. No picture has been decoded yet."""

    pictures: tuple[Picture, ...]
    domains: tuple[str, ...]
    classes: tuple[str, ...]
    class_names: Mapping[str, str]
    """How each class reads in a prompt."""
    skipped: tuple[Skipped, ...]
    examined: dict[Picture, Sample | Skipped] = field(default_factory=dict, compare=False, repr=False)
    """Filled as splits are drawn, so that the many splits of a sweep decode each picture once."""

    @classmethod
    def of(cls, pictures: Sequence[Picture], skipped: Iterable[Skipped] = ()) -> "Catalogue":
        """Catalogue `pictures`, settling on one spelling of each domain and class."""
        domain_of = _commonest_spellings(picture.domain for picture in pictures)
        class_of = _commonest_spellings(picture.label for picture in pictures if picture.label)
        names = Counter[str]()

        def respell(picture: Picture) -> Picture:
            names[picture.name] += 1
            if names[picture.name] > 1:  # two files whose names differ only in how accents are encoded
                picture = replace(picture, name=f"{picture.name} ({names[picture.name]})")
            domain, label = domain_of[picture.domain], picture.label and class_of[picture.label]
            if (domain, label) == (picture.domain, picture.label):
                return picture
            return replace(picture, domain=domain, label=label)

        classes = tuple(sorted(set(class_of.values()), key=name_key))
        return cls(
            pictures=tuple(map(respell, pictures)),
            domains=tuple(sorted(set(domain_of.values()), key=name_key)),
            classes=classes,
            class_names=as_words(classes),
            skipped=tuple(skipped),
        )


def _commonest_spellings(names: Iterable[str]) -> dict[str, str]:
    counts = Counter(names)
    commonest_last = sorted(counts, key=lambda name: (counts[name], name))
    by_key = {cell_key(name): unicodedata.normalize("NFC", name) for name in commonest_last}
    return {name: by_key[cell_key(name)] for name in counts}


def describe_skipped(skipped: Sequence[Skipped]) -> str:
    return a_few([f"{entry.path}: {entry.reason}" for entry in skipped])


def no_pictures(folder: Path, skipped: Sequence[Skipped]) -> OvduError:
    others = f" that can be read ({describe_skipped(skipped)})" if skipped else ""
    return OvduError(f"{folder} holds no pictures{others}. Check the path.")


def warn_of_skipped(skipped: Sequence[Skipped]) -> None:
    if skipped:
        warn(f"Skipped files ({len(skipped)}): {describe_skipped(skipped)}.")
