"""Judging an edit without a test picture or an unseen class."""

from ovdu.examples import Examples
from ovdu.models.edit import Edit
from ovdu.models.model import Model
from ovdu.scoring.embedding import embed_with_each
from ovdu.scoring.metrics import Scores, score
from ovdu.scoring.zero_shot import Seen, answer


def validate(base: Model, edit: Edit, validation: Examples) -> Scores:
    """The edited model's scores among the seen classes."""
    edited = edit.apply(base)
    _, embeddings = embed_with_each([base, edited], validation.samples)
    answers = answer(
        Seen(edited, validation.samples, embeddings), validation.class_names, validation.templates
    )
    return score(validation.samples, answers.labels, validation.classes, validation.forget)
