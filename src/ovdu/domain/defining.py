"""The domain that a method is to forget, from the pictures and words that it is given."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator

from ovdu.config import DEFAULT_MODEL, Names
from ovdu.data.builtin import KINDS
from ovdu.domain.classifier import Domain
from ovdu.domain.vocabulary import Vocabulary
from ovdu.errors import OvduError
from ovdu.evaluation.embedding import embed
from ovdu.examples import Examples
from ovdu.models.loading import load_checkpoint
from ovdu.models.model import Model
from ovdu.names import match_name
from ovdu.progress import note

_MOST_JUDGED = 32
"""Of each side, by a borrowed model. Naming the styles needs no more."""


def _known_kinds(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(match_name("kind of built-in picture", name, KINDS) for name in names)


Kinds = Annotated[Names, AfterValidator(_known_kinds)]
"""A setting that names kinds of built-in picture."""


def domain_of(
    model: Model, depth: int | None, train: Examples, takes_kinds: Sequence[str] | None, *, restyles: bool
) -> Domain | None:
    """Name the styles of both sides. The tokens at `depth` are cached on the way, for the method to use.

    A model without one embedding cannot name styles, so the default model does that on a few pictures. If the
    user has said which built-in pictures belong to the domain, that is not needed, and the result is None.
    """
    forget = [sample for sample in train.samples if sample.domain in train.forget]
    retain = [*(sample for sample in train.samples if sample.domain not in train.forget), *train.keep]
    if model.readout.has_one_embedding:
        judge, sides = model, [embed(model, side, through=depth) for side in (forget, retain)]
    elif takes_kinds is None:
        try:
            judge = load_checkpoint(DEFAULT_MODEL, device=str(model.device))
        except OvduError as error:
            raise OvduError(
                f"{error} That model names the pictures' styles. To do without it, say which kinds of "
                "built-in picture belong to the domain, with --set takes_kinds=."
            ) from error
        sides = [
            embed(judge, sorted(side, key=lambda each: each.sha256)[:_MOST_JUDGED])
            for side in (forget, retain)
        ]
    else:
        return None
    describe, unlike = train.takedown.describe, train.takedown.unlike
    vocabulary = Vocabulary.of(judge, (*describe, *unlike))
    described = vocabulary.meant_by(judge, describe, unlike)
    domain = Domain.of(vocabulary, sides[0], sides[1], described, restyles=restyles)
    note(str(domain.styles))
    return domain


def kinds_taken(domain: Domain | None, takes_kinds: tuple[str, ...] | None) -> tuple[str, ...]:
    """The kinds of built-in picture that belong to the domain. The user's list overrules its styles."""
    return domain.kinds if domain and takes_kinds is None else takes_kinds or ()
