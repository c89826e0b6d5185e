"""`ask`: what a generative model answers about each picture."""

from collections.abc import Sequence
from itertools import repeat
from pathlib import Path

from ovdu.config import LONGEST_ANSWER
from ovdu.data.catalogue import PerPicture, Skipped
from ovdu.data.pictures import require_readable
from ovdu.errors import OvduError
from ovdu.evaluation.metrics import Figures
from ovdu.evaluation.predictions import replies
from ovdu.names import require_utf8
from ovdu.runs.run import ModelLike, load_model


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
