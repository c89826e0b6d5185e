"""What a split holds, and how `run.json` keeps it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ovdu.data.catalogue import Catalogue, Skipped

P = TypeVar("P")


@dataclass(frozen=True)
class SplitOf(Generic[P]):
    """No two pictures have the same bytes, and no two roles near copies. Only the test has unseen classes."""

    forget: tuple[str, ...]
    domains: tuple[str, ...]
    classes: tuple[str, ...]
    class_names: Mapping[str, str]
    seen: tuple[str, ...]
    train: tuple[P, ...]
    validation: tuple[P, ...]
    test: tuple[P, ...]
    skipped: tuple[Skipped, ...]

    @property
    def pictures(self) -> tuple[P, ...]:
        return self.train + self.validation + self.test

    def converted(self, convert: Callable[[P], object]) -> dict[str, Any]:
        """The fields of the same split, with each picture in another form."""
        roles = {"train": self.train, "validation": self.validation, "test": self.test}
        return vars(self) | {role: tuple(map(convert, pictures)) for role, pictures in roles.items()}


@dataclass(frozen=True)
class RecordedPicture:
    name: str
    domain: str
    label: str | None
    sha256: str


SplitRecord = SplitOf[RecordedPicture]


def holds_split(record: SplitRecord, catalogue: Catalogue) -> bool:
    """Whether this is the run's own data, judged by names alone.

    Most of the pictures are enough. Data that lost a few should be reported as incomplete, not taken
    for a new set and scored on the run's own training pictures.
    """
    present = {(picture.name, picture.domain) for picture in catalogue.pictures}
    found = sum((picture.name, picture.domain) in present for picture in record.pictures)
    return 2 * found > len(record.pictures)
