"""The classifier that defines a domain: a logistic regression on image embeddings.

The user's two sets do not define a style: a classifier of cartoons against photos also takes sketches for
cartoons. So there are two more kinds of negatives. One is the built-in pictures of other styles. The other is
the pictures to forget, restyled in embedding space as x + t(another style) − t(x's own style), where t is the
text embedding.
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
from ovdu.domain.vocabulary import STYLES, Vocabulary, families_of, parent_styles, with_families
from ovdu.evaluation.metrics import Figures

_COVERED = 0.8
"""The domain is the commonest styles that cover this share of its pictures. The rest are mostly misnamed."""
_RESTYLED_PER_PHRASE = 4
"""Each phrase restyles several pictures, so that the fit depends less on which ones are drawn."""
_RETAINED, _BUILT_IN, _RESTYLED = 0.4, 0.4, 0.2
"""The total sample weight of each kind of negative. That of the positives is 1."""
_INVERSE_PENALTY = 3000
"""scikit-learn's C. It is large, since the embeddings have unit length and the sample weights sum to 2."""
_MARGIN, _MARGIN_PER_DOUBLING = 0.4, 0.25
"""The bias grows by margin + 0.25·log₂(false positive rate in percent). The positives are few beside the
negatives, so new pictures of the domain score lower than those that were fitted."""
_WIDE_FROM, _WIDE_MARGIN = 3, 1.0
"""A domain of this many style families, such as all artwork, gets a larger margin: its pictures cover it more
sparsely, and it has fewer neighbours to lose."""
_NEAREST = 5


class Styles(Figures):
    """What an edit removes, in the vocabulary's terms. The names are zero-shot, so some are wrong."""

    forget: dict[str, int]
    retain: dict[str, int]
    """How many of each side's pictures look like each style, commonest first."""
    go: tuple[str, ...]
    stay: tuple[str, ...]
    """The styles of the domain, and the nearest of those that the classifier is fitted to keep."""

    def __str__(self) -> str:
        return f"To forget: {_describe_counts(self.forget)}. To retain: {_describe_counts(self.retain)}."


def _describe_counts(styles: Mapping[str, int], most: int = 8) -> str:
    shown = [f"{count} {name}" for name, count in list(styles.items())[:most]]
    rest = sum(list(styles.values())[most:])
    return ", ".join([*shown, *[f"{rest} of other styles"] * bool(rest)]) or "none"


@dataclass(frozen=True)
class Classifier:
    weight: Tensor
    bias: Tensor

    @classmethod
    def fit(cls, groups: Sequence[tuple[Tensor, float]], inverse_penalty: float = _INVERSE_PENALTY) -> Self:
        """Each group is some features and their total sample weight, with a minus sign for negatives."""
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
        """Find the domain's styles from each side's unit embeddings, and from those that were `described`.

        Pass `restyles=False` if the method has no restyled negatives. Then only styles of which there are
        real pictures are said to stay.
        """
        in_forget, in_retain = (Counter(sorted(vocabulary.name(side))) for side in (forget, retain))
        mass = dict(zip(vocabulary.names, vocabulary.probabilities(forget).sum(0).tolist(), strict=True))
        ranked = sorted(mass, key=lambda name: (-in_forget[name], -mass[name]))
        covered = dict(zip(ranked, accumulate((in_forget[name] for name in ranked), initial=0), strict=False))

        def is_meant(name: str) -> bool:
            # The pictures overrule the description, since a reviewer may have moved a whole style.
            if name in described:
                return in_forget[name] >= in_retain[name]
            # A style that was not described must be common, and twice as frequent here as in the retain set.
            # A name outside `STYLES` is a word of --unlike.
            is_common = name in STYLES and covered[name] < _COVERED * len(forget)
            return is_common and in_forget[name] * len(retain) > 2 * in_retain[name] * len(forget)

        go = tuple(filter(is_meant, ranked))
        others = STYLES.keys() - with_families(go) - parent_styles(go)
        if not restyles:
            others &= {*in_retain, *(kind.style for kind in KINDS.values())}
        stay = tuple(name for name in ranked if name in others and in_forget[name] <= in_retain[name])
        counts = {"forget": dict(in_forget.most_common()), "retain": dict(in_retain.most_common())}
        return cls(vocabulary, Styles(**counts, go=go, stay=stay[:_NEAREST]))

    @property
    def meant(self) -> set[str]:
        return set(self.styles.go)

    @property
    def kinds(self) -> tuple[str, ...]:
        """The kinds of built-in picture that belong to the domain, and so must not serve as negatives."""
        taken = with_families(self.meant) | parent_styles(self.meant)
        return tuple(name for name, kind in KINDS.items() if kind.style in taken)

    def fit(
        self, forget: Tensor, embeddings: Tensor, retain: Tensor, built_in: Tensor, false_alarm_percent: float
    ) -> Classifier:
        """The features may be estimates of the embeddings. `embeddings` are the exact ones of `forget`."""
        vocabulary = self.vocabulary
        is_other = ~vocabulary.mask_of({*self.meant, *parent_styles(self.meant)})[vocabulary.style_indices]
        others = vocabulary.phrases[is_other].repeat(_RESTYLED_PER_PHRASE, 1)
        chosen = torch.randint(len(forget), (len(others),), generator=torch.Generator().manual_seed(0))
        restyled = (forget - vocabulary.expected_phrase(embeddings))[chosen] + others
        fitted = Classifier.fit(
            [(forget, 1), (retain, -_RETAINED), (built_in, -_BUILT_IN), (restyled, -_RESTYLED)]
        )
        margin = _WIDE_MARGIN if len(families_of(self.meant)) >= _WIDE_FROM else _MARGIN
        margin += _MARGIN_PER_DOUBLING * math.log2(false_alarm_percent)
        return replace(fitted, bias=fitted.bias + margin)
