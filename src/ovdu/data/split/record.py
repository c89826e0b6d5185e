"""A split as `run.json` keeps it, and finding its pictures again."""

import hashlib
from dataclasses import replace
from typing import Self

from pydantic import BaseModel, ConfigDict

from ovdu.data.catalogue import Catalogue, Picture, Sample, Skipped
from ovdu.data.messages import a_few
from ovdu.data.pictures import map_pictures
from ovdu.errors import OvduError


class RecordedPicture(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    domain: str
    label: str | None
    sha256: str

    @classmethod
    def of(cls, sample: Sample) -> Self:
        return cls(name=sample.name, domain=sample.domain, label=sample.label, sha256=sample.sha256)


class SplitRecord(BaseModel):
    model_config = ConfigDict(frozen=True)

    forget: tuple[str, ...]
    domains: tuple[str, ...]
    classes: tuple[str, ...]
    class_names: dict[str, str]
    seen: tuple[str, ...]
    train: tuple[RecordedPicture, ...]
    validation: tuple[RecordedPicture, ...]
    test: tuple[RecordedPicture, ...]
    skipped: tuple[Skipped, ...]

    @property
    def pictures(self) -> tuple[RecordedPicture, ...]:
        return self.train + self.validation + self.test


def holds_split(record: SplitRecord, catalogue: Catalogue) -> bool:
    """Whether this is the run's own data, judged by names alone.

    Most of the pictures are enough. Data that lost a few should be reported as incomplete, not taken
    for a new set and scored on the run's own training pictures.
    """
    present = {(picture.name, picture.domain) for picture in catalogue.pictures}
    found = sum((picture.name, picture.domain) in present for picture in record.pictures)
    return 2 * found > len(record.pictures)


def find_recorded(record: SplitRecord, catalogue: Catalogue) -> dict[RecordedPicture, Sample]:
    """Each recorded picture in `catalogue`. The same bytes decoded before, so they are only hashed."""
    by_name = {picture.name: picture for picture in catalogue.pictures}
    recorded = record.pictures
    _refuse("are missing", [entry.name for entry in recorded if entry.name not in by_name], len(recorded))
    pictures = [replace(by_name[entry.name], domain=entry.domain, label=entry.label) for entry in recorded]
    hashes = map_pictures(_sha256, pictures, "Checking pictures")
    changed = [entry.name for entry, found in zip(recorded, hashes, strict=True) if found != entry.sha256]
    _refuse("have changed or cannot be read", changed, len(recorded))
    return {entry: Sample(picture, entry.sha256) for entry, picture in zip(recorded, pictures, strict=True)}


def _sha256(picture: Picture) -> str | None:
    try:
        return hashlib.sha256(picture.read_bytes()).hexdigest()
    except OvduError:
        return None


def _refuse(problem: str, names: list[str], total: int) -> None:
    if names:
        raise OvduError(
            f"{len(names)} of the run's {total} pictures {problem}: {a_few(names)}. Give the data that the "
            "run was made from as DATA, restore those pictures, or make a new run on the data as it is now."
        )
