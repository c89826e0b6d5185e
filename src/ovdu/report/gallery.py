"""Example pictures, chosen without looking at what either model makes of them."""

import base64
import io
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ovdu.data.catalogue import Sample
from ovdu.data.pictures import load
from ovdu.data.split.drawing import Split
from ovdu.errors import OvduError
from ovdu.models.generative.readout import NAMING_QUESTION
from ovdu.scoring.comparison import Comparison, Reading
from ovdu.scoring.metrics import cosines
from ovdu.scoring.speech import SHORT_ANSWER, replies

_PER_ROW = 6
_THUMBNAIL_SIZE = (256, 256)


class Reply(NamedTuple):
    label: str
    percent: float


class Example(NamedTuple):
    sample: Sample
    thumbnail: str
    """A `data:` address."""
    before: Reply | None
    after: Reply | None
    cosine: float
    said: dict[str, str]
    """By a model that talks, before and after."""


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


def examples(comparison: Comparison, *, forget: bool) -> Iterator[Example]:
    split, before, after = comparison.split, comparison.before, comparison.after
    for index in choose_examples(split, forget=forget):
        with suppress(OvduError):  # a picture that vanished after it was scored must not cost the run
            yield Example(
                split.test[index],
                _thumbnail(split.test[index]),
                _reply(before, index, split),
                _reply(after, index, split),
                float(cosines(before.embeddings[index], after.embeddings[index])),
                _said(comparison, split.test[index]),
            )


def _said(comparison: Comparison, sample: Sample) -> dict[str, str]:
    models = {"Before": comparison.before.model, "After": comparison.after.model}
    return {
        title: replies(model, [sample], [NAMING_QUESTION], SHORT_ANSWER)[0]
        for title, model in models.items()
        if model.talks
    }


def _reply(reading: Reading, index: int, split: Split) -> Reply | None:
    if reading.answers is None:
        return None
    labels, confidence = reading.answers
    return Reply(split.classes[int(labels[index])], 100 * float(confidence[index]))


def _thumbnail(sample: Sample) -> str:
    image, buffer = load(sample), io.BytesIO()
    image.thumbnail(_THUMBNAIL_SIZE)
    image.info.clear()  # Pillow would copy the file's comment
    image.save(buffer, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
