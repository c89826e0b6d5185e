"""Example pictures to forget, chosen without looking at what either model makes of them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from random import Random
from typing import NamedTuple

from ovdu.data.catalogue import Sample
from ovdu.data.ordinary import as_sample
from ovdu.data.pasting import pasted
from ovdu.data.pictures import load
from ovdu.data.split.drawing import Split
from ovdu.errors import OvduError
from ovdu.evaluation.comparison import Comparison, Reading
from ovdu.evaluation.embedding import each_output, overview
from ovdu.evaluation.outcomes import region
from ovdu.evaluation.predictions import SHORT_ANSWER, replies
from ovdu.report.thumbnails import thumbnail, with_region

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
