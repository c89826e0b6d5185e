"""Pseudo-labelling an unsorted folder from a description: each picture is `forget`, `retain` or `unsure`."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from ovdu.data.catalogue import UNSORTED, Catalogue, Picture, Sample, Skipped
from ovdu.data.readers.manifest import PSEUDO_LABELS
from ovdu.domain.classifier import Classifier, Domain, Styles
from ovdu.domain.vocabulary import Vocabulary, Words, parent_styles, require_known_script
from ovdu.errors import OvduError
from ovdu.evaluation.embedding import embed
from ovdu.models.model import Model

FORGET, UNSURE, RETAIN = PSEUDO_LABELS
SIGNS = {FORGET: 1, UNSURE: 0, RETAIN: -1}
UNSURE_WITHIN = 0.25
"""Scores this far below 0 are unsure. None above 0 is, since an edit may well keep an unsure picture."""

_MIN_PICTURES, _MIN_SHARE = 3, 0.001
"""The least that each side needs, as a count and as a share of all pictures."""
_FOLDS = 5
_INVERSE_PENALTY = 100
_TYPICAL_LOGIT = 4
"""The logit of a picture that is clearly in the domain. Scores are divided by it."""


def label_for_score(score: float) -> str:
    return FORGET if score >= 0 else RETAIN if score <= -UNSURE_WITHIN else UNSURE


@dataclass(frozen=True, slots=True)
class PseudoLabel:
    label: str
    score: float
    """The score from the description: about 1 for a typical picture to forget, and −1 for one to retain."""
    sorted_by: Literal["words", "label", "user"] = "words"
    """What decided the label: the description, the data's own domain label, or a reviewer."""
    style: str = ""
    """The picture's nearest style in the vocabulary, such as "x-ray". Empty if unknown."""


@dataclass(frozen=True)
class SortedPictures:
    labels: dict[Sample, PseudoLabel]
    words: Words | None
    is_from_manifest: bool = False
    styles: Styles | None = None
    """None if the labels were read from a manifest."""

    @property
    def samples(self) -> list[Sample]:
        return list(self.labels)

    @property
    def counts(self) -> dict[str, int]:
        found = Counter(each.label for each in self.labels.values())
        return {label: found[label] for label in PSEUDO_LABELS}

    def side(self, sample: Sample) -> int:
        """1 to forget, −1 to retain, and 0 if unsure."""
        return SIGNS[self.labels[sample].label]

    def corrected(self) -> tuple[list[Sample], list[Sample]]:
        """The pictures that a reviewer moved to `forget`, and those moved to `retain`."""
        moved = [sample for sample, each in self.labels.items() if each.sorted_by == "user"]
        return [each for each in moved if self.side(each) > 0], [
            each for each in moved if self.side(each) < 0
        ]

    def most_doubtful_first(self) -> list[Sample]:
        """First the pictures whose score contradicts their label, then the rest by distance from 0."""

        def certainty(sample: Sample) -> tuple[bool, float]:
            own = self.labels[sample]
            return label_for_score(own.score) in (own.label, UNSURE), abs(own.score)

        return sorted(self.labels, key=certainty)

    def as_domains(self, forget: str, skipped: Iterable[Skipped]) -> Catalogue:
        """A catalogue with the two domains `forget` and "retain". Unsure pictures are listed as skipped."""
        examined, unsure = dict[Picture, Sample | Skipped](), []
        for sample in self.labels:
            if side := self.side(sample):
                picture = replace(sample.picture, domain=forget if side > 0 else RETAIN, label=None)
                examined[picture] = Sample(picture, sample.sha256)
            else:
                unsure.append(Skipped(sample.picture.location, "unsure, so left out of both sides"))
        return replace(Catalogue.of(list(examined), (*skipped, *unsure)), examined=examined)


class OneSidedSortError(OvduError):
    """Nearly all pictures got the same label. It carries them, so that they can still be reviewed."""

    def __init__(self, message: str, pictures: SortedPictures) -> None:
        super().__init__(message)
        self.pictures = pictures


def sort_pictures(
    model: Model, samples: Sequence[Sample], words: Words, forget: Collection[str] = ()
) -> SortedPictures:
    """A picture that already has a domain is labelled by whether that is in `forget`, whatever its score."""
    require_known_script(model, words)
    vocabulary = Vocabulary.of(model, (*words.describe, *words.unlike))
    meant = vocabulary.meant_by(model, words.describe, words.unlike)
    if not meant:
        raise OvduError("--unlike covers every style that --describe means. Give narrower words for it.")
    given = [
        UNSURE if each.domain == UNSORTED else FORGET if each.domain in forget else RETAIN for each in samples
    ]
    # This also caches the input of the last block, which an edit will need next.
    embeddings = embed(model, samples, through=model.tower.block_count - 1)
    scores = score_pictures(vocabulary, meant, embeddings, torch.tensor([SIGNS[each] for each in given]))
    labels = {}
    for sample, label, exact, style in zip(
        samples, given, scores.tolist(), vocabulary.name(embeddings), strict=True
    ):
        score = round(exact, 3)
        if label == UNSURE:
            labels[sample] = PseudoLabel(label_for_score(score), score, "words", style)
        else:
            labels[sample] = PseudoLabel(label, score, "label", style)
    gone, kept = (embeddings[[each.label == side for each in labels.values()]] for side in (FORGET, RETAIN))
    return SortedPictures(labels, words, styles=Domain.of(vocabulary, gone, kept, meant).styles)


def score_pictures(
    vocabulary: Vocabulary, meant: Collection[str], embeddings: Tensor, labels: Tensor
) -> Tensor:
    """Scores above 0 mean forget. `labels` are 1 to forget, −1 to retain, and 0 where none is known.

    A score is the mean of two logits. The first is zero-shot: log p(meant styles) − log p(other styles). The
    second comes from a classifier that is fitted on the first one's signs, and it corrects pictures whose
    style the text tower gets wrong. It is cross-validated and never fitted on its own predictions, so that
    the domain cannot drift into a neighbouring style.
    """
    probabilities, is_meant = vocabulary.probabilities(embeddings), vocabulary.mask_of(meant)
    is_other = ~vocabulary.mask_of({*meant, *parent_styles(meant)})
    zero_shot = (probabilities[:, is_meant].sum(1).log() - probabilities[:, is_other].sum(1).log()).float()
    is_forget, fitted = torch.where(labels == 0, zero_shot > 0, labels > 0), zero_shot.clone()
    folds = torch.arange(len(embeddings)) % _FOLDS
    for fold in range(_FOLDS):
        forget, retain = (embeddings[(folds != fold) & side] for side in (is_forget, ~is_forget))
        if min(len(forget), len(retain)) >= _MIN_PICTURES:
            classifier = Classifier.fit([(forget, len(forget)), (retain, -len(retain))], _INVERSE_PENALTY)
            fitted[folds == fold] = classifier.logits(embeddings[folds == fold])
    return (zero_shot + fitted) / (2 * _TYPICAL_LOGIT)


def require_both_sides(pictures: SortedPictures, fewest: int = _MIN_PICTURES) -> None:
    counts, fewest = pictures.counts, max(fewest, round(_MIN_SHARE * len(pictures.labels)))
    found = (
        f"{counts[FORGET]} pictures to forget, {counts[RETAIN]} to retain and {counts[UNSURE]} unsure, where "
        f"each side needs {fewest}"
    )
    for label, amount, flag in ((FORGET, "nothing", "--describe"), (RETAIN, "everything", "--unlike")):
        if counts[label] < fewest and pictures.is_from_manifest:
            raise OvduError(f"The manifest has {found}. Move more to {label}, or sort more pictures.")
        if counts[label] < fewest:
            raise OneSidedSortError(
                f"The words match almost {amount}: {found}. {pictures.styles} Give {flag} other words, add "
                "pictures, or move some in the review page and unlearn from the file that it saves.",
                pictures,
            )
