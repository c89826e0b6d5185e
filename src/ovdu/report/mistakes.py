"""Counts and thumbnails of the pictures that a model got wrong, for a run's page or a page of their own."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import NamedTuple

from ovdu.data.catalogue import Sample, Skipped
from ovdu.data.pictures import load
from ovdu.errors import OvduError
from ovdu.evaluation.outcomes import Mistake
from ovdu.evaluation.verdict import PlainAnswer
from ovdu.files import write_atomically
from ovdu.models.library import Library
from ovdu.names import short_name
from ovdu.report.templating import render
from ovdu.report.thumbnails import thumbnail, with_region

_SHOWN = 12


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
    limit: float | None = None
    folder: str | None = None

    def name_of(self, path: str) -> str:
        """With its subfolders, and without the folders above the set."""
        file = PurePath(path)
        is_inside = self.folder and file.parent.is_relative_to(self.folder)
        return file.relative_to(str(self.folder)).as_posix() if is_inside else short_name(path)


class Shown(NamedTuple):
    name: str
    thumbnail: str | None
    """None beyond the worst few, and for a picture that is gone."""
    has_region: bool


def by_kind(mistakes: Iterable[Mistake]) -> list[PictureSet]:
    """A set for each kind that has any."""
    kinds: dict[tuple[str, str], list[Mistake]] = {}
    for each in mistakes:
        kinds.setdefault((each.kind + " (built in)" * each.built_in, each.side), []).append(each)
    return [PictureSet(title, side, found) for (title, side), found in kinds.items()]


def illustrated(
    sets: Iterable[PictureSet], samples: Iterable[Sample], library: Library | None
) -> list[tuple[PictureSet, list[Shown]]]:
    """The worst set first, each with all its wrong pictures. Without a `library`, with none."""
    by_hash = {sample.sha256: sample for sample in samples}
    ordered = sorted(sets, key=lambda each: (bool(each.passed), -len(each.mistakes)))
    return [(each, list(_listed(each, by_hash, library)) if library else []) for each in ordered]


def _listed(pictures: PictureSet, samples: Mapping[str, Sample], library: Library) -> Iterator[Shown]:
    for place, mistake in enumerate(pictures.mistakes):
        small = None
        if place < _SHOWN and mistake.sha256 in samples:
            with suppress(OvduError):  # a picture that vanished after it was scored must not cost the page
                small = thumbnail(with_region(load(samples[mistake.sha256]), mistake.blank, library))
        yield Shown(pictures.name_of(mistake.name), small, bool(small and mistake.blank))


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
    commands: Sequence[str] = (),
    answer: PlainAnswer | None = None,
    identity: Mapping[str, object] | None = None,
) -> None:
    """`samples` hold the mistakes' pictures, and `library` is the model's, whose tokens the regions mark."""
    shown = illustrated(sets, samples, library if with_pictures else None)
    values = {"heading": heading, "summary": summary, "passed": passed, "with_pictures": with_pictures}
    more = {"commands": commands, "answer": answer, "identity": identity or {}}
    write_atomically(path, render("mistakes/page.html", mistakes=shown, **values | more))
