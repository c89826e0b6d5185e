"""Counts and thumbnails of the pictures that a model got wrong, for a run's page or a page of their own."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePath
from typing import NamedTuple

from ovdu.data.catalogue import Sample, Skipped
from ovdu.data.pictures import load
from ovdu.errors import OvduError
from ovdu.files import write_atomically
from ovdu.models.library import Library
from ovdu.report.templating import render
from ovdu.report.thumbnails import thumbnail, with_region
from ovdu.scoring.mistakes import Mistake

_SHOWN = 12
"""Of a set's wrong pictures, and as many again of those that are blanked in part."""


@dataclass(frozen=True)
class PictureSet:
    """Pictures that all belong on one side."""

    title: str
    side: str
    mistakes: Sequence[Mistake]
    """Worst first."""
    pictures: int | None = None
    unreadable: Sequence[Skipped] = ()
    passed: bool | None = None

    @property
    def partly(self) -> int:
        return sum(each.partly for each in self.mistakes)

    @property
    def wrong(self) -> int:
        return len(self.mistakes) - self.partly


class Shown(NamedTuple):
    name: str
    thumbnail: str
    partly: bool


def by_kind(mistakes: Iterable[Mistake]) -> list[PictureSet]:
    """A set for each kind that has any."""
    kinds: dict[tuple[str, str], list[Mistake]] = {}
    for each in mistakes:
        kinds.setdefault((each.kind + " (built in)" * each.built_in, each.side), []).append(each)
    return [PictureSet(title, side, found) for (title, side), found in kinds.items()]


def illustrated(
    sets: Iterable[PictureSet], samples: Iterable[Sample], library: Library | None
) -> list[tuple[PictureSet, list[Shown]]]:
    """The worst set first, each with its worst pictures among `samples`. Without a `library`, with none."""
    by_hash = {sample.sha256: sample for sample in samples}
    ordered = sorted(sets, key=lambda each: (bool(each.passed), -each.wrong, -each.partly))
    return [(each, list(_worst(each, by_hash, library)) if library else []) for each in ordered]


def _worst(pictures: PictureSet, samples: Mapping[str, Sample], library: Library) -> Iterator[Shown]:
    for partly in (False, True):
        at_hand = (each for each in pictures.mistakes if each.partly == partly and each.sha256 in samples)
        for mistake in islice(at_hand, _SHOWN):
            with suppress(OvduError):  # a picture that vanished after it was scored must not cost the page
                image = with_region(load(samples[mistake.sha256]), mistake.blank, library)
                yield Shown(PurePath(mistake.name).name, thumbnail(image), partly)


def write_mistakes_page(
    path: Path,
    heading: str,
    summary: str,
    sets: Iterable[PictureSet],
    samples: Iterable[Sample],
    library: Library,
    *,
    with_pictures: bool,
    passed: bool = False,
) -> None:
    """`samples` hold the mistakes' pictures, and `library` is the model's, whose tokens the regions mark."""
    shown = illustrated(sets, samples, library if with_pictures else None)
    values = {"heading": heading, "summary": summary, "passed": passed, "with_pictures": with_pictures}
    write_atomically(path, render("mistakes/page.html", mistakes=shown, **values))
