"""Sorting pictures into piles by words, beside any labels that they have."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from ovdu.data.catalogue import UNSORTED, Sample
from ovdu.domain.classifier import Classifier, Domain
from ovdu.domain.piles import FORGET, RETAIN, UNSURE, Heap, Place, pile_of
from ovdu.domain.vocabulary import Vocabulary, too_general
from ovdu.domain.words import Words, require_legible
from ovdu.errors import OvduError
from ovdu.evaluation.embedding import embed
from ovdu.models.model import Model

_FEWEST_SHARE, _FEWEST = 0.001, 3
_FOLDS = 5
_INVERSE_PENALTY = 100
_TYPICAL_LOGIT = 4
"""Of a picture that is clearly on its side. It is the unit of the scores."""


class LopsidedError(OvduError):
    """It carries the heap, so that its page can be written."""

    def __init__(self, message: str, heap: Heap) -> None:
        super().__init__(message)
        self.heap = heap


def sort_heap(model: Model, samples: Sequence[Sample], words: Words, forget: Collection[str] = ()) -> Heap:
    """`forget` names domains. A picture that has a domain keeps its side."""
    require_legible(model, words)
    vocabulary = Vocabulary.of(model, (*words.describe, *words.unlike))
    meant = vocabulary.meant_by(model, words.describe, words.unlike)
    if not meant:
        raise OvduError("--unlike covers every style that --describe means. Give narrower words for it.")
    labels = [0 if each.domain == UNSORTED else 1 if each.domain in forget else -1 for each in samples]
    # A gate reads the tokens before the last block, and will find them in the cache.
    embeddings = embed(model, samples, through=model.tower.block_count - 1)
    scores = score_pictures(vocabulary, meant, embeddings, torch.tensor(labels))
    places = {}
    for sample, label, exact, style in zip(
        samples, labels, scores.tolist(), vocabulary.name(embeddings), strict=True
    ):
        score = round(exact, 3)
        pile = pile_of(score) if not label else FORGET if label > 0 else RETAIN
        places[sample] = Place(pile, score, "label" if label else "words", style)
    gone, kept = (embeddings[[place.pile == pile for place in places.values()]] for pile in (FORGET, RETAIN))
    return Heap(places, words, styles=Domain.of(vocabulary, gone, kept, meant).styles)


def score_pictures(
    vocabulary: Vocabulary, meant: Collection[str], embeddings: Tensor, labels: Tensor
) -> Tensor:
    """Over 0 to forget. `labels` are 1, −1, or 0 for none.

    The log-odds of the meant styles against all others give pseudo-labels, and a classifier that is fitted on
    those mends the pictures that the text tower misnames. It scores only pictures that it was not fitted on,
    and is never fitted on its own answers, so that a domain cannot creep into its neighbour.
    """
    probabilities, is_meant = vocabulary.probabilities(embeddings), vocabulary.among(meant)
    is_rival = ~is_meant & ~vocabulary.among(too_general(meant))
    by_words = (probabilities[:, is_meant].sum(1).log() - probabilities[:, is_rival].sum(1).log()).float()
    is_forget, by_pictures = torch.where(labels == 0, by_words > 0, labels > 0), by_words.clone()
    folds = torch.arange(len(embeddings)) % _FOLDS
    for fold in range(_FOLDS):
        sides = [embeddings[(folds != fold) & side] for side in (is_forget, ~is_forget)]
        if min(map(len, sides)) >= _FEWEST:
            classifier = Classifier.fit(
                [(sides[0], len(sides[0])), (sides[1], -len(sides[1]))], _INVERSE_PENALTY
            )
            by_pictures[folds == fold] = classifier.logits(embeddings[folds == fold])
    return (by_words + by_pictures) / (2 * _TYPICAL_LOGIT)


def require_both_sides(heap: Heap, fewest: int = _FEWEST) -> None:
    counts = heap.counts
    fewest = max(fewest, round(_FEWEST_SHARE * len(heap.places)))
    for pile, amount, flag in ((FORGET, "nothing", "--describe"), (RETAIN, "everything", "--unlike")):
        if counts[pile] < fewest:
            found = (
                f"{counts[FORGET]} pictures to forget, {counts[RETAIN]} to retain and {counts[UNSURE]} "
                f"unsure, where each side needs {fewest}"
            )
            if heap.is_from_manifest:
                raise OvduError(f"The manifest has {found}. Move more to {pile}, or sort more pictures.")
            raise LopsidedError(
                f"The words match almost {amount}: {found}. {heap.styles} Give {flag} other words, add "
                "pictures, or move some in the review page and unlearn from the file that it saves.",
                heap,
            )
