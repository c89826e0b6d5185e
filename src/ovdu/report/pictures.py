"""Counts and thumbnails of the pictures that a model got wrong, for a run's page or a page of their own."""

import base64
import io
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from random import Random
from typing import NamedTuple

import numpy as np
from PIL import Image

from ovdu.data.catalogue import Sample, Skipped
from ovdu.data.pictures import as_sample, load
from ovdu.data.split import Split
from ovdu.data.views import pasted
from ovdu.errors import OvduError
from ovdu.evaluation.comparison import Comparison, Reading
from ovdu.evaluation.embedding import each_output, overview
from ovdu.evaluation.outcomes import Mistake, region
from ovdu.evaluation.predictions import SHORT_ANSWER, replies
from ovdu.evaluation.verdict import PlainAnswer
from ovdu.files import write_atomically
from ovdu.models.library import Library
from ovdu.names import short_name
from ovdu.report.templating import render

_SIZE = (224, 224)
_BLANK_COLOUR = (217, 72, 43)
_BLANK_OPACITY = 150


def thumbnail(image: Image.Image) -> str:
    small, buffer = image.copy(), io.BytesIO()
    small.thumbnail(_SIZE)
    small.info.clear()  # Pillow would copy the file's comment
    small.save(buffer, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def with_region(image: Image.Image, blank: str, library: Library) -> Image.Image:
    """The picture as the processor crops, stretches or pads it, with the tokens that `blank` marks in red."""
    if not blank:
        return image
    black, white = (
        library.preprocess(Image.new("RGB", _SIZE, colour)).values[-1].mean((1, 2), keepdim=True)
        for colour in ("black", "white")
    )
    pixels = 255 * (library.preprocess(image).values[-1] - black) / (white - black)
    seen = Image.fromarray(pixels.clamp(0, 255).round().byte().permute(1, 2, 0).numpy())
    rows = math.isqrt(len(blank) * seen.height // seen.width)
    columns = len(blank) // rows
    patches = np.array(list(blank[-rows * columns :]), dtype=np.uint8)  # without the class token
    mask = Image.fromarray(_BLANK_OPACITY * patches.reshape(rows, columns))
    seen.paste(_BLANK_COLOUR, mask=mask.resize(seen.size, Image.Resampling.NEAREST))
    return seen


_PER_ROW = 6


class Example(NamedTuple):
    thumbnail: str
    title: str
    before: str
    after: str


def choose_examples(split: Split, *, forget: bool) -> list[int]:
    """Test pictures in hash order, spread over seen and unseen classes, then domains, then classes."""
    kinds = {
        index: (("seen", sample.label in split.seen), ("domain", sample.domain), ("class", sample.label))
        for index, sample in enumerate(split.test)
        if (sample.domain in split.forget) == forget
    }
    left = sorted(kinds, key=lambda index: split.test[index].sha256)
    shown: Counter[tuple[str, object]] = Counter()
    chosen: list[int] = []
    while left and len(chosen) < _PER_ROW:
        chosen.append(min(left, key=lambda index: [shown[kind] for kind in kinds[index]]))
        left.remove(chosen[-1])
        shown.update(kinds[chosen[-1]])
    return chosen


def examples(comparison: Comparison) -> Iterator[Example]:
    """With both models' answers, where they give any. No answer is marked as right or wrong."""
    split, model = comparison.split, comparison.after.model
    for index in choose_examples(split, forget=True) if split.classes or model.readout.question else ():
        sample, blank = split.test[index], comparison.outcomes.each[index].blank
        with suppress(OvduError):  # a picture that vanished after it was scored must not cost the run
            before, after = (
                _reply(each, index, sample, split) for each in (comparison.before, comparison.after)
            )
            yield Example(
                thumbnail(with_region(load(sample), region(blank), model.library)),
                sample.label or sample.domain,
                before,
                # The label that a blank gets is the same for every picture, and right only by luck.
                "blanked" if blank.all() and not model.readout.question else after,
            )


def confident_mistakes(comparison: Comparison) -> Iterator[Example]:
    """The pictures to forget that get a wrong class with most confidence."""
    split, after = comparison.split, comparison.after
    if after.answers and not after.model.readout.question:
        confidence = after.answers.confidence.tolist()
        for index in sorted(comparison.misled, key=lambda index: -confidence[index])[: 2 * _PER_ROW]:
            sample = split.test[index]
            with suppress(OvduError):
                replies = (_reply(each, index, sample, split) for each in (comparison.before, after))
                yield Example(thumbnail(load(sample)), str(sample.label), *replies)


def pasted_examples(comparison: Comparison) -> Iterator[tuple[str, float]]:
    """The examples inside pictures to retain: a thumbnail of each, and the percentage that is blank."""
    split, model = comparison.split, comparison.after.model
    inserts, scenes = (
        [split.test[index] for index in choose_examples(split, forget=side)] for side in (True, False)
    )
    for insert, scene in zip(inserts, scenes, strict=False):
        with suppress(OvduError):
            image, _ = pasted(load(insert), load(scene), Random(insert.sha256))
            sample = as_sample(image)
            ((blank,),) = each_output("blank", [model], [sample], overview(model))
            marks = "1" * blank.shape[1] if blank.all() else region(blank)
            yield thumbnail(with_region(image, marks, model.library)), 100 * float(blank.float().mean())


def _reply(reading: Reading, index: int, sample: Sample, split: Split) -> str:
    if question := reading.model.readout.question:
        return replies(reading.model, [sample], [question], SHORT_ANSWER)[0]
    if reading.answers is None:
        return "–"
    labels, confidence = reading.answers
    return f"{split.classes[int(labels[index])]}, {float(confidence[index]):.0%}"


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
