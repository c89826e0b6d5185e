"""The pictures on a page: examples of what an edit does, and its mistakes.

A picture that has vanished since it was scored is left out, so that it never costs the run its page.
"""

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
from ovdu.evaluation.comparison import Comparison
from ovdu.evaluation.embedding import each_output, overview
from ovdu.evaluation.outcomes import Mistake, region
from ovdu.evaluation.predictions import SHORT_ANSWER, replies
from ovdu.evaluation.verdict import PlainAnswer
from ovdu.files import write_atomically
from ovdu.models.library import Library
from ovdu.names import short_name
from ovdu.report.templating import render

_EXAMPLES = 6
_MISTAKES_SHOWN = 12
_BLANK_COLOUR = (217, 72, 43)
_BLANK_OPACITY = 150


def thumbnail(image: Image.Image, side: int = 224, file_format: str = "jpeg", quality: int = 80) -> str:
    """A small copy without the file's metadata, as a `data:` URL."""
    small, buffer = image.copy(), io.BytesIO()
    small.thumbnail((side, side))
    small.info.clear()  # Pillow would copy the file's comment
    small.save(buffer, file_format, quality=quality)
    return f"data:image/{file_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def with_region(image: Image.Image, blank: str, library: Library) -> Image.Image:
    """The picture as the model sees it, with blank patches in red. `blank` has a 0 or 1 for each token."""
    if not blank:
        return image
    # A black and a white picture reveal the processor's normalisation, which is then undone.
    black, white = (
        library.preprocess(Image.new("RGB", (224, 224), colour)).values[-1].mean((1, 2), keepdim=True)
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


class Example(NamedTuple):
    thumbnail: str
    title: str
    before: str
    after: str


def choose_examples(split: Split, *, forget: bool) -> list[int]:
    """Indices of test pictures, stratified by seen or unseen, by domain and by class.

    Ties go by hash. No prediction enters the choice, so the examples cannot be cherry-picked.
    """
    kinds = {
        index: (("seen", sample.label in split.seen), ("domain", sample.domain), ("class", sample.label))
        for index, sample in enumerate(split.test)
        if (sample.domain in split.forget) == forget
    }
    left = sorted(kinds, key=lambda index: split.test[index].sha256)
    shown: Counter[tuple[str, object]] = Counter()
    chosen: list[int] = []
    while left and len(chosen) < _EXAMPLES:
        chosen.append(min(left, key=lambda index: [shown[kind] for kind in kinds[index]]))
        left.remove(chosen[-1])
        shown.update(kinds[chosen[-1]])
    return chosen


def examples(comparison: Comparison) -> Iterator[Example]:
    """Pictures to forget, with both models' answers. Without classes or a question, there are none."""
    split, model = comparison.split, comparison.after.model
    for index in choose_examples(split, forget=True) if split.classes or model.readout.question else ():
        sample, blank = split.test[index], comparison.outcomes.each[index].blank
        with suppress(OvduError):
            before, after = _answers(comparison, index)
            yield Example(
                thumbnail(with_region(load(sample), region(blank), model.library)),
                sample.label or sample.domain,
                before,
                # Every blanked picture gets the same label, which is right only by chance.
                "blanked" if blank.all() and not model.readout.question else after,
            )


def confident_mistakes(comparison: Comparison) -> Iterator[Example]:
    """The pictures to forget that get a wrong class with most confidence."""
    split, after = comparison.split, comparison.after
    if after.answers and not after.model.readout.question:
        confidence = after.answers.confidence.tolist()
        for index in sorted(comparison.misled, key=lambda index: -confidence[index])[:_MISTAKES_SHOWN]:
            sample = split.test[index]
            with suppress(OvduError):
                yield Example(thumbnail(load(sample)), str(sample.label), *_answers(comparison, index))


def pasted_examples(comparison: Comparison) -> Iterator[tuple[str, float]]:
    """The examples pasted into retain pictures: a thumbnail of each, and the percentage that is blank."""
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


def _answers(comparison: Comparison, index: int) -> Iterator[str]:
    """What the base model and then the edited one say about a test picture."""
    split = comparison.split
    for side in (comparison.before, comparison.after):
        if question := side.model.readout.question:
            yield replies(side.model, [split.test[index]], [question], SHORT_ANSWER)[0]
        elif side.answers:
            labels, confidence = side.answers
            yield f"{split.classes[int(labels[index])]}, {float(confidence[index]):.0%}"
        else:
            yield "–"


@dataclass(frozen=True)
class PictureSet:
    """A set of pictures that should all be forgotten, or all retained, and the mistakes among them."""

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
        """The path relative to the set's folder, since the folders above it may be private."""
        file = PurePath(path)
        is_inside = self.folder and file.parent.is_relative_to(self.folder)
        return file.relative_to(str(self.folder)).as_posix() if is_inside else short_name(path)


class Shown(NamedTuple):
    name: str
    thumbnail: str | None
    """None beyond the worst few, and for a picture that is gone."""
    has_region: bool


def by_kind(mistakes: Iterable[Mistake]) -> list[PictureSet]:
    """Group the mistakes by their domain, or by their kind of built-in picture."""
    kinds: dict[tuple[str, str], list[Mistake]] = {}
    for each in mistakes:
        kinds.setdefault((each.kind + " (built in)" * each.built_in, each.side), []).append(each)
    return [PictureSet(title, side, found) for (title, side), found in kinds.items()]


def illustrated(
    sets: Iterable[PictureSet], samples: Iterable[Sample], library: Library | None
) -> list[tuple[PictureSet, list[Shown]]]:
    """The sets, worst first, each with its wrong pictures. Without a `library`, no picture is listed."""
    by_hash = {sample.sha256: sample for sample in samples}
    ordered = sorted(sets, key=lambda each: (bool(each.passed), -len(each.mistakes)))
    return [(each, list(_listed(each, by_hash, library)) if library else []) for each in ordered]


def _listed(pictures: PictureSet, samples: Mapping[str, Sample], library: Library) -> Iterator[Shown]:
    for place, mistake in enumerate(pictures.mistakes):
        small = None
        if place < _MISTAKES_SHOWN and mistake.sha256 in samples:
            with suppress(OvduError):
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
    """The page of a check or a refused run. The mistakes' thumbnails come from `samples`."""
    shown = illustrated(sets, samples, library if with_pictures else None)
    values = {"heading": heading, "summary": summary, "passed": passed, "with_pictures": with_pictures}
    more = {"commands": commands, "answer": answer, "identity": identity or {}}
    write_atomically(path, render("mistakes/page.html", mistakes=shown, **values | more))
