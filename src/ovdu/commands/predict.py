"""`predict` and `ask`: what a model calls each picture, where a detector finds it, and what a VLM answers."""

from collections.abc import Iterator
from itertools import repeat

from pydantic import Field

from ovdu.commands import arguments
from ovdu.commands.arguments import takes
from ovdu.config import DEFAULT_TEMPLATE, MIN_BOX_SCORE
from ovdu.data.catalogue import PerPicture, Skipped, warn_of_skipped
from ovdu.data.pictures import require_readable
from ovdu.errors import OvduError
from ovdu.evaluation.embedding import batched, each_output, embed
from ovdu.evaluation.metrics import Figures
from ovdu.evaluation.predictions import Box, Encoded, find_boxes, probabilities, replies
from ovdu.models.readout import BoxReadout
from ovdu.names import require_utf8
from ovdu.runs.run import as_run, load_model

_AT_ONCE = 256


class Prediction(Figures):
    path: str
    forgotten: bool
    """Whether a gate has blanked the whole picture. The model then says nothing about it, good or bad."""
    label: str | None
    """None where it is forgotten, or a detector draws no box."""
    scores: dict[str, float]
    """Each label's probability: the softmax over these labels alone, or the score of its best box."""
    boxes: list[Box] | None = Field(None, exclude_if=lambda boxes: boxes is None)
    """A detector's boxes, best first."""


@takes(arguments.Predict)
def predict(asked: arguments.Predict) -> PerPicture[Prediction]:
    """Choose among `labels` for each of `images`, which are files or folders. A detector also gives boxes."""
    skipped: list[Skipped] = []
    found = list(predictions(asked, skipped))
    warn_of_skipped(skipped)
    return PerPicture(found, skipped)


def predictions(asked: arguments.Predict, skipped: list[Skipped]) -> Iterator[Prediction]:
    """`predict` as a stream. The files that are not pictures are added to `skipped`."""
    run = as_run(asked.model)
    templates = asked.templates or (run.settings.templates if run else (DEFAULT_TEMPLATE,))
    if not (names := asked.labels):
        raise OvduError("There are no labels to choose among. Give --labels A,B or --labels @FILE.")
    if not asked.images:
        raise OvduError("There are no pictures. Give files or folders.")
    pictures = require_readable(asked.images, skipped)
    loaded = load_model(asked.model, device=asked.device)
    draws_boxes = isinstance(loaded.readout, BoxReadout)
    if asked.min_score is not None and not draws_boxes:
        raise OvduError(f"'{loaded.name}' draws no boxes. Leave out --min-score.")
    least = MIN_BOX_SCORE if asked.min_score is None else asked.min_score
    for samples in batched(pictures, _AT_ONCE):
        scored = probabilities(Encoded(loaded, samples, embed(loaded, samples)), names, templates)
        found = find_boxes(loaded, samples, names, templates, least) if draws_boxes else repeat(None)
        (blanks,) = each_output("blank", [loaded], samples)
        for sample, row, blank, boxes in zip(samples, scored, blanks, found, strict=False):
            forgotten = bool(blank.all())
            label = None if forgotten or boxes == [] else names[int(row.argmax())]
            scores = dict(zip(names, row.tolist(), strict=True))
            yield Prediction(path=sample.name, forgotten=forgotten, label=label, scores=scores, boxes=boxes)


class Answer(Figures):
    path: str
    answer: str


@takes(arguments.Ask)
def ask(asked: arguments.Ask) -> PerPicture[Answer]:
    """Put `question` to a generative model about each of `images`, and decode its answers greedily."""
    if not asked.question.strip():
        raise OvduError("--question is empty. Give one, such as --question 'What is this?'")
    require_utf8(asked.question)
    skipped: list[Skipped] = []
    samples = list(require_readable(asked.images, skipped))
    answers = replies(
        load_model(asked.model, device=asked.device), samples, repeat(asked.question), asked.max_tokens
    )
    pairs = zip(samples, answers, strict=True)
    return PerPicture((Answer(path=sample.name, answer=text) for sample, text in pairs), skipped)
