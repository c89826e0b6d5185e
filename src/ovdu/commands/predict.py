"""`predict`: what a model calls each picture, and where a detector finds it."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from pathlib import Path

from pydantic import Field

from ovdu.config import DEFAULT_TEMPLATE, LONGEST_ANSWER, MIN_BOX_SCORE, Labels, Settings, Templates
from ovdu.data.catalogue import PerPicture, Skipped, warn_of_skipped
from ovdu.data.pictures import require_readable
from ovdu.errors import OvduError
from ovdu.evaluation.embedding import batched, each_output, embed
from ovdu.evaluation.metrics import Figures
from ovdu.evaluation.predictions import Box, Encoded, find_boxes, probabilities, replies
from ovdu.models.readout import BoxReadout
from ovdu.names import require_utf8
from ovdu.runs.run import ModelLike, as_run, load_model

_AT_ONCE = 256


class _Options(Settings):
    labels: Labels
    templates: Templates
    min_score: float | None = Field(ge=0, le=1)


class Prediction(Figures):
    path: str
    forgotten: bool
    """Whether a gate has blanked all of it. The model then knows nothing of it, good or bad."""
    label: str | None
    """None where it is forgotten, or a detector draws no box."""
    scores: dict[str, float]
    """Each label's probability: the softmax over these labels alone, or the score of its best box."""
    boxes: list[Box] | None = Field(None, exclude_if=lambda boxes: boxes is None)
    """A detector's, best first."""


def predict(
    model: ModelLike,
    images: str | Path | Sequence[str | Path],
    *,
    labels: str | Sequence[str],
    templates: str | Sequence[str] = (),
    min_score: float | None = None,
    device: str | None = None,
) -> PerPicture[Prediction]:
    """Choose among `labels` for each of `images`, which are files or folders.

    A detector also gives its boxes that score above `min_score`, which is 0.1 by default.
    """
    skipped: list[Skipped] = []
    found = list(
        predictions(
            model,
            images,
            labels=labels,
            templates=templates,
            min_score=min_score,
            device=device,
            skipped=skipped,
        )
    )
    warn_of_skipped(skipped)
    return PerPicture(found, skipped)


def predictions(
    model: ModelLike,
    images: str | Path | Sequence[str | Path],
    *,
    labels: str | Sequence[str],
    templates: str | Sequence[str] = (),
    min_score: float | None = None,
    device: str | None = None,
    skipped: list[Skipped],
) -> Iterator[Prediction]:
    """`predict`, a few pictures at a time. The files that are no pictures are added to `skipped`."""
    run = as_run(model)
    default = run.settings.templates if run else DEFAULT_TEMPLATE
    asked = _Options.parse({"labels": labels, "templates": templates or default, "min_score": min_score})
    if not (names := asked.labels):
        raise OvduError("There are no labels to choose among. Give --labels A,B or --labels @FILE.")
    if not images:
        raise OvduError("There are no pictures. Give files or folders.")
    pictures = require_readable(images, skipped)
    loaded = load_model(model, device=device)
    draws_boxes = isinstance(loaded.readout, BoxReadout)
    if min_score is not None and not draws_boxes:
        raise OvduError(f"'{loaded.name}' draws no boxes. Leave out --min-score.")
    least = MIN_BOX_SCORE if asked.min_score is None else asked.min_score
    for samples in batched(pictures, _AT_ONCE):
        chances = probabilities(Encoded(loaded, samples, embed(loaded, samples)), names, asked.templates)
        found = find_boxes(loaded, samples, names, asked.templates, least) if draws_boxes else repeat(None)
        (blanks,) = each_output("blank", [loaded], samples)
        for sample, row, blank, boxes in zip(samples, chances, blanks, found, strict=False):
            forgotten = bool(blank.all())
            label = None if forgotten or boxes == [] else names[int(row.argmax())]
            scores = dict(zip(names, row.tolist(), strict=True))
            yield Prediction(path=sample.name, forgotten=forgotten, label=label, scores=scores, boxes=boxes)


class Answer(Figures):
    path: str
    answer: str


def ask(
    model: ModelLike,
    images: str | Path | Sequence[str | Path],
    *,
    question: str,
    max_tokens: int = LONGEST_ANSWER,
    device: str | None = None,
) -> PerPicture[Answer]:
    """Put `question` about each of `images`, which are files or folders. The likeliest words are chosen."""
    if not question.strip():
        raise OvduError("--question is empty. Give one, such as --question 'What is this?'")
    if max_tokens < 1:
        raise OvduError(f"--max-tokens is {max_tokens}. Give 1 or more.")
    require_utf8(question)
    skipped: list[Skipped] = []
    samples = list(require_readable(images, skipped))
    answers = replies(load_model(model, device=device), samples, repeat(question), max_tokens)
    pairs = zip(samples, answers, strict=True)
    return PerPicture((Answer(path=sample.name, answer=text) for sample, text in pairs), skipped)
