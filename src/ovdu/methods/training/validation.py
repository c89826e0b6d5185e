"""Judging an edit without a test picture or an unseen class."""

from ovdu.evaluation.embedding import embed_with_each
from ovdu.evaluation.metrics import Scores, score
from ovdu.evaluation.predictions import Encoded, answer
from ovdu.examples import Examples
from ovdu.models.edit import Edit
from ovdu.models.model import Model


def validate(base: Model, edit: Edit, validation: Examples) -> Scores:
    """The edited model's scores among the seen classes."""
    edited = edit.apply(base)
    _, embeddings = embed_with_each([base, edited], validation.samples)
    answers = answer(
        Encoded(edited, validation.samples, embeddings), validation.class_names, validation.templates
    )
    return score(validation.samples, answers.labels, validation.classes, validation.forget)
