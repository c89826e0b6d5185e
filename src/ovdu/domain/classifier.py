"""The classifier that defines a domain: a logistic regression, which is also shown the styles that must stay.

Two sides alone do not define a style: beside photos, a sketch is as much a cartoon as a cartoon is. So the
negatives include built-in pictures of other styles, and the pictures to forget as they would be in each of
the vocabulary's other styles: x + (that style − x's own), with both from the text tower.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

from ovdu.data.builtin import KINDS
from ovdu.domain.vocabulary import STYLES, Vocabulary, families_of, too_general, with_families
from ovdu.evaluation.metrics import Figures

_COVERED = 0.8
"""The domain's styles name so many of its pictures. The rest are mostly misnamed."""
_RESTYLED_PER_PHRASE = 4
_RETAINED, _BUILT_IN, _RESTYLED = 0.4, 0.4, 0.2
"""The weight of each kind of negative, where the pictures to forget weigh 1."""
_INVERSE_PENALTY = 3000
_MARGIN, _MARGIN_PER_DOUBLING = 0.4, 0.25
"""Logits that are added for a false positive rate of 1%, and for each doubling of that. New pictures of the
domain score lower than those of the fit, which are few beside the negatives."""
_WIDE_FROM, _WIDE_MARGIN = 3, 1.0
"""A domain of so many families, such as all artwork, is sampled more thinly, and leaves fewer neighbours."""
_NEAREST = 5


class Styles(Figures):
    """What a takedown removes, in the vocabulary's words. A text tower names some pictures wrongly."""

    forget: dict[str, int]
    retain: dict[str, int]
    """How many of each side's pictures look like each style, commonest first."""
    go: tuple[str, ...]
    stay: tuple[str, ...]
    """The styles of the domain, and the nearest of those that the classifier is fitted to keep."""

    def __str__(self) -> str:
        return f"To forget: {counted(self.forget)}. To retain: {counted(self.retain)}."


def counted(styles: Mapping[str, int], most: int = 8) -> str:
    shown = [f"{count} {name}" for name, count in list(styles.items())[:most]]
    rest = sum(list(styles.values())[most:])
    return ", ".join([*shown, *[f"{rest} of other styles"] * bool(rest)]) or "none"


@dataclass(frozen=True)
class Classifier:
    weight: Tensor
    bias: Tensor

    @classmethod
    def fit(cls, groups: Sequence[tuple[Tensor, float]], inverse_penalty: float = _INVERSE_PENALTY) -> Self:
        """Each group is some features and their total weight, which is negative outside the domain."""
        from sklearn.linear_model import LogisticRegression  # it takes a second to import

        groups = [(rows, weight) for rows, weight in groups if len(rows)]
        features = torch.cat([rows for rows, _ in groups]).double()
        weights = torch.cat([torch.full((len(rows),), weight) / len(rows) for rows, weight in groups])
        centre = features.mean(0)
        fitted = LogisticRegression(C=inverse_penalty, tol=1e-6, max_iter=1000).fit(
            (features - centre).numpy(), (weights > 0).numpy(), weights.abs().numpy()
        )
        weight = torch.from_numpy(fitted.coef_[0])
        return cls(weight.float(), (fitted.intercept_[0] - centre @ weight).float())

    def logits(self, features: Tensor) -> Tensor:
        """Positive inside the domain."""
        return features @ self.weight + self.bias


@dataclass(frozen=True)
class Domain:
    vocabulary: Vocabulary
    styles: Styles

    @classmethod
    def of(
        cls,
        vocabulary: Vocabulary,
        forget: Tensor,
        retain: Tensor,
        described: Collection[str] = (),
        *,
        restyles: bool = True,
    ) -> Self:
        """From both sides' unit embeddings, and the styles that a takedown's words mean.

        Without `restyles`, the gate will be fitted on real pictures alone, and keeps only their styles.
        """
        ours, theirs = (Counter(sorted(vocabulary.name(side))) for side in (forget, retain))
        likeness = dict(zip(vocabulary.names, vocabulary.probabilities(forget).sum(0).tolist(), strict=True))
        ranked = sorted(likeness, key=lambda name: (-ours[name], -likeness[name]))
        covered = dict(zip(ranked, accumulate((ours[name] for name in ranked), initial=0), strict=False))

        def is_meant(name: str) -> bool:
            # The pictures overrule the words, as where a reviewer has moved a whole style.
            if name in described:
                return ours[name] >= theirs[name]
            # Any other name that is not the vocabulary's is one of the words for what must stay.
            is_common = name in STYLES and covered[name] < _COVERED * len(forget)
            return is_common and ours[name] * len(retain) > 2 * theirs[name] * len(forget)

        go = tuple(filter(is_meant, ranked))
        others = STYLES.keys() - with_families(go) - too_general(go)
        if not restyles:
            others &= {*theirs, *(kind.style for kind in KINDS.values())}
        stay = tuple(name for name in ranked if name in others and ours[name] <= theirs[name])[:_NEAREST]
        counts = {"forget": dict(ours.most_common()), "retain": dict(theirs.most_common())}
        return cls(vocabulary, Styles(**counts, go=go, stay=stay))

    @property
    def meant(self) -> set[str]:
        return set(self.styles.go)

    @property
    def kinds(self) -> tuple[str, ...]:
        """The kinds of built-in picture that belong to it, and so are no negatives."""
        taken = with_families(self.meant) | too_general(self.meant)
        return tuple(name for name, kind in KINDS.items() if kind.style in taken)

    def fit(
        self, forget: Tensor, embeddings: Tensor, retain: Tensor, built_in: Tensor, false_alarm_percent: float
    ) -> Classifier:
        """On the embedding, or on an estimate of it. `embeddings` are the true ones of `forget`."""
        vocabulary = self.vocabulary
        is_rival = ~vocabulary.among({*self.meant, *too_general(self.meant)})[vocabulary.owners]
        rivals = vocabulary.phrases[is_rival].repeat(_RESTYLED_PER_PHRASE, 1)
        chosen = torch.randint(len(forget), (len(rivals),), generator=torch.Generator().manual_seed(0))
        restyled = (forget - vocabulary.expected_phrase(embeddings))[chosen] + rivals
        fitted = Classifier.fit(
            [(forget, 1), (retain, -_RETAINED), (built_in, -_BUILT_IN), (restyled, -_RESTYLED)]
        )
        is_wide = len(families_of(self.meant)) >= _WIDE_FROM
        margin = (_WIDE_MARGIN if is_wide else _MARGIN) + _MARGIN_PER_DOUBLING * math.log2(
            false_alarm_percent
        )
        return replace(fitted, bias=fitted.bias + margin)
