"""The three piles, and what is known of each picture in a heap."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from ovdu.data.catalogue import UNSORTED, Catalogue, Sample, Skipped
from ovdu.data.readers.manifest import PSEUDO_LABELS
from ovdu.domain.classifier import Classifier, Domain, Styles
from ovdu.domain.vocabulary import Vocabulary, Words, require_known_script, too_general
from ovdu.errors import OvduError
from ovdu.evaluation.embedding import embed
from ovdu.models.model import Model

FORGET, UNSURE, RETAIN = PSEUDO_LABELS
UNSURE_WITHIN = 0.25
"""Under the threshold alone, since a picture that is left out may well be kept."""
SIDES = {FORGET: 1, UNSURE: 0, RETAIN: -1}


def label_for_score(score: float) -> str:
    return FORGET if score >= 0 else RETAIN if score <= -UNSURE_WITHIN else UNSURE


@dataclass(frozen=True, slots=True)
class PseudoLabel:
    label: str
    score: float
    """By the words. A typical picture to forget has 1, and a typical one to retain −1."""
    sorted_by: Literal["words", "label", "user"] = "words"
    style: str = ""
    """What the picture looks like, such as "x-ray". Empty if that has no name."""


@dataclass(frozen=True)
class SortedPictures:
    labels: dict[Sample, PseudoLabel]
    words: Words | None
    is_from_manifest: bool = False
    styles: Styles | None = None
    """Known where the words have just sorted it."""

    @property
    def samples(self) -> list[Sample]:
        return list(self.labels)

    @property
    def counts(self) -> dict[str, int]:
        found = Counter(place.label for place in self.labels.values())
        return {pile: found[pile] for pile in PSEUDO_LABELS}

    def side(self, sample: Sample) -> int:
        return SIDES[self.labels[sample].label]

    def corrected(self) -> tuple[list[Sample], list[Sample]]:
        """Those that a reviewer put to forget, and to retain."""
        reviewed = [sample for sample, place in self.labels.items() if place.sorted_by == "user"]
        return [each for each in reviewed if self.side(each) > 0], [
            each for each in reviewed if self.side(each) < 0
        ]

    def most_doubtful_first(self) -> list[Sample]:
        """Labels that the words contradict, then by distance from the cut."""

        def certainty(sample: Sample) -> tuple[bool, float]:
            place = self.labels[sample]
            return label_for_score(place.score) in (place.label, UNSURE), abs(place.score)

        return sorted(self.labels, key=certainty)

    def as_domains(self, forget: str, skipped: Iterable[Skipped]) -> Catalogue:
        """The two piles that have a side, without classes, for a split. The third is listed as left out."""
        sided = {
            replace(each.picture, domain=forget if self.side(each) > 0 else RETAIN, label=None): each.sha256
            for each in self.labels
            if self.side(each)
        }
        examined = {picture: Sample(picture, sha256) for picture, sha256 in sided.items()}
        unsure = (
            Skipped(each.picture.location, "unsure, so left out of both sides")
            for each in self.labels
            if not self.side(each)
        )
        return replace(Catalogue.of(list(sided), (*skipped, *unsure)), examined=dict(examined))


_FEWEST_SHARE, _FEWEST = 0.001, 3
_FOLDS = 5
_INVERSE_PENALTY = 100
_TYPICAL_LOGIT = 4
"""Of a picture that is clearly on its side. It is the unit of the scores."""


class OneSidedSortError(OvduError):
    """It carries the heap, so that its page can be written."""

    def __init__(self, message: str, heap: SortedPictures) -> None:
        super().__init__(message)
        self.heap = heap


def sort_pictures(
    model: Model, samples: Sequence[Sample], words: Words, forget: Collection[str] = ()
) -> SortedPictures:
    """`forget` names domains. A picture that has a domain keeps its side."""
    require_known_script(model, words)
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
        pile = label_for_score(score) if not label else FORGET if label > 0 else RETAIN
        places[sample] = PseudoLabel(pile, score, "label" if label else "words", style)
    gone, kept = (embeddings[[place.label == pile for place in places.values()]] for pile in (FORGET, RETAIN))
    return SortedPictures(places, words, styles=Domain.of(vocabulary, gone, kept, meant).styles)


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


def require_both_sides(heap: SortedPictures, fewest: int = _FEWEST) -> None:
    counts = heap.counts
    fewest = max(fewest, round(_FEWEST_SHARE * len(heap.labels)))
    for pile, amount, flag in ((FORGET, "nothing", "--describe"), (RETAIN, "everything", "--unlike")):
        if counts[pile] < fewest:
            found = (
                f"{counts[FORGET]} pictures to forget, {counts[RETAIN]} to retain and {counts[UNSURE]} "
                f"unsure, where each side needs {fewest}"
            )
            if heap.is_from_manifest:
                raise OvduError(f"The manifest has {found}. Move more to {pile}, or sort more pictures.")
            raise OneSidedSortError(
                f"The words match almost {amount}: {found}. {heap.styles} Give {flag} other words, add "
                "pictures, or move some in the review page and unlearn from the file that it saves.",
                heap,
            )
