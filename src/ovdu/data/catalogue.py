"""The catalogue that every data source is read into: pictures, each with a domain and perhaps a class."""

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
from ovdu.progress import warn_of

T = TypeVar("T")

MAX_PICTURE_BYTES = 2**30

UNSORTED = "unsure"
"""The domain given to an unlabelled picture, until a description in words pseudo-labels it."""

Side = Literal["train", "validation", "test"]
"""One part of a data set's official split."""

SIDE_WORDS: Mapping[str, Side] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "crossval", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout"), "test"),
}
SIDE_PATTERN = re.compile(rf"(?<![a-z])({'|'.join(SIDE_WORDS)})(?:set|list)?(?![a-z])")


def side_in(name: str) -> Side | None:
    """The side that a name such as `seg_test` or `val2017` mentions, if it mentions exactly one."""
    found = {SIDE_WORDS[word] for word in SIDE_PATTERN.findall(name.lower())}
    return found.pop() if len(found) == 1 else None


def read_picture_file(path: Path) -> bytes:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # reading a pipe or a device may never end
        raise OvduError("not a regular file")
    if status.st_size > MAX_PICTURE_BYTES:
        raise OvduError(f"over the limit of {MAX_PICTURE_BYTES // 2**20} MB for a picture")
    return path.read_bytes()


class Readable(Protocol):
    """A `Path`, or something else that holds a picture. Reads are thread-safe, and `str` says where it is."""

    def read_bytes(self) -> bytes: ...


@dataclass(frozen=True, slots=True)
class Picture:
    name: str
    """Identifies the picture inside its source, wherever the source is moved."""
    domain: str
    label: str | None
    side: Side | None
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

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


def describe_skipped(skipped: Sequence[Skipped]) -> str:
    return a_few(list(map(str, skipped)))


def warn_of_skipped(skipped: Sequence[Skipped]) -> None:
    warn_of("Skipped files", list(map(str, skipped)))


def no_pictures(folder: Path, skipped: Sequence[Skipped]) -> OvduError:
    others = f" that can be read ({describe_skipped(skipped)})" if skipped else ""
    return OvduError(f"{folder} holds no pictures{others}. Check the path.")


class PerPicture(list[T]):
    """A list with one result for each picture. Its attribute `skipped` names the files that gave none."""

    def __init__(self, results: Iterable[T], skipped: Iterable[Skipped]) -> None:
        super().__init__(results)
        self.skipped = tuple(skipped)


@dataclass(frozen=True)
class Catalogue:
    """The pictures of a source, not yet decoded. Either all that have a domain have a class, or none has."""

    pictures: tuple[Picture, ...]
    domains: tuple[str, ...]
    classes: tuple[str, ...]
    class_names: Mapping[str, str]
    """How each class reads in a prompt."""
    skipped: tuple[Skipped, ...]
    examined: dict[Picture, Sample | Skipped] = field(default_factory=dict, compare=False, repr=False)
    """A memo that is filled as splits are drawn, so that a sweep's many splits decode each picture once."""

    @classmethod
    def of(cls, pictures: Sequence[Picture], skipped: Iterable[Skipped] = ()) -> "Catalogue":
        """Build a catalogue that has unique picture names, and one spelling of each domain and class."""
        domain_of = _commonest_spellings(picture.domain for picture in pictures)
        class_of = _commonest_spellings(picture.label for picture in pictures if picture.label)
        counts, normalised = Counter[str](), []
        for picture in pictures:
            name = picture.name
            counts[name] += 1
            if counts[name] > 1:  # two files whose names differ only in how accents are encoded
                name = f"{name} ({counts[name]})"
            label = picture.label and class_of[picture.label]
            normalised.append(Picture(name, domain_of[picture.domain], label, picture.side, picture.file))
        domains, classes = (tuple(sorted(set(each.values()), key=name_key)) for each in (domain_of, class_of))
        return cls(tuple(normalised), domains, classes, as_words(classes), tuple(skipped))


def _commonest_spellings(names: Iterable[str]) -> dict[str, str]:
    counts = Counter(names)
    commonest_last = sorted(counts, key=lambda name: (counts[name], name))
    by_key = {cell_key(name): unicodedata.normalize("NFC", name) for name in commonest_last}
    return {name: by_key[cell_key(name)] for name in counts}
