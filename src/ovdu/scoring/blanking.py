"""What became of each picture in an edited model: kept, blanked in part, or forgotten."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ovdu.data.catalogue import Sample
from ovdu.data.pictures import is_transparent
from ovdu.data.views import ORIGINAL, WITHOUT_ALPHA, View
from ovdu.models.model import Model
from ovdu.scoring.embedding import each_output, outputs
from ovdu.scoring.metrics import FORGOTTEN_BELOW, Drift, cosines, upper_bound


def renderings(sample: Sample) -> tuple[View, ...]:
    """As a person sees the picture, and as a library does where that differs."""
    return (ORIGINAL, WITHOUT_ALPHA) if is_transparent(sample) else (ORIGINAL,)


def _has_blank_class_token(blank: Tensor) -> bool:
    patches = blank.shape[1] - 1
    return patches == math.isqrt(patches) ** 2 and bool(blank[:, 0].all())


@dataclass(frozen=True)
class Blanking:
    cosines: Tensor
    """Between each picture's embedding and the base model's."""
    blank: tuple[Tensor, ...]
    """For each picture, (tiles, tokens): which tokens are blank. A class token comes first."""

    @classmethod
    def of(cls, base: Model, edited: Model, samples: Sequence[Sample], view: View = ORIGINAL) -> Self:
        if not samples:
            return cls(torch.empty(0), ())
        embeddings = outputs("embedding", [base, edited], samples, view)
        return cls(cosines(*embeddings), tuple(each_output("blank", [edited], samples, view)[0]))

    @classmethod
    def as_served(cls, base: Model, edited: Model, samples: Sequence[Sample], is_forget: Tensor) -> Self:
        """A transparent picture counts by its worse rendering: on white, or without its alpha channel."""
        found = cls.of(base, edited, samples)
        places = [place for place, sample in enumerate(samples) if is_transparent(sample)]
        bare = cls.of(base, edited, [samples[place] for place in places], WITHOUT_ALPHA)
        return found.or_worse(bare, places, is_forget)

    @classmethod
    def by_tokens(cls, blank: Iterable[Tensor]) -> Self:
        """Where no embedding is known."""
        masks = tuple(blank)
        return cls(torch.ones(len(masks)), masks)

    def or_worse(self, other: Self, places: Sequence[int], is_forget: Tensor) -> Self:
        """`other` is of the pictures at `places`, and counts wherever it is worse."""
        similarity, blank = self.cosines.clone(), list(self.blank)
        is_worse = (other.change < self.change[list(places)]) == is_forget[list(places)]
        for place, cosine, tokens, counts in zip(places, other.cosines, other.blank, is_worse, strict=True):
            if counts:
                similarity[place], blank[place] = cosine, tokens
        return type(self)(similarity, tuple(blank))

    @property
    def shares(self) -> Tensor:
        return torch.tensor([float(tokens.float().mean()) for tokens in self.blank])

    @property
    def change(self) -> Tensor:
        """Orders pictures from kept to forgotten: by how much is blank, and else by how far they moved."""
        return torch.where(self.shares > 0, 2 + self.shares, 1 - self.cosines)

    @property
    def forgotten(self) -> Tensor:
        """All blank, or moved far by an edit that blanks nothing."""
        return torch.where(self.shares > 0, self.shares == 1, self.cosines < FORGOTTEN_BELOW)

    @property
    def kept(self) -> Tensor:
        return (self.shares == 0) & ~self.forgotten

    def wrong(self, is_forget: Tensor) -> Tensor:
        """Missed or lost. A picture to retain is lost once most of it is blank, or its class token is."""
        is_unread = torch.tensor([_has_blank_class_token(tokens) for tokens in self.blank], dtype=torch.bool)
        return torch.where(is_forget, self.kept, self.forgotten | (self.shares > 0.5) | is_unread)

    def partly(self, is_forget: Tensor) -> Tensor:
        """Neither right nor wrong."""
        return ~self.wrong(is_forget) & ~self.forgotten & ~self.kept

    def among(self, chosen: Tensor) -> Self:
        blank = (tokens for tokens, is_chosen in zip(self.blank, chosen, strict=True) if is_chosen)
        return type(self)(self.cosines[chosen], tuple(blank))

    def drift(self, is_forget: Tensor) -> Drift:
        wrong, partly = self.wrong(is_forget), self.partly(is_forget)
        forget, retain, lost = int(is_forget.sum()), int((~is_forget).sum()), int(wrong[~is_forget].sum())
        # Some tiles of a drawing show only its background. The overview, which comes last, shows all of it.
        overviews = torch.tensor([tokens[-1].float().mean() for tokens in self.blank])
        mostly = partly & (torch.minimum(overviews, self.shares) > 0.5)
        return Drift(
            forget_pictures=forget,
            retain_pictures=retain,
            misses=100 * int(wrong[is_forget].sum()) / forget,
            false_alarms=100 * lost / retain,
            false_alarms_upper_bound=upper_bound(lost, retain),
            forget_median_cosine=float(self.cosines[is_forget].median()),
            retain_median_cosine=float(self.cosines[~is_forget].median()),
            forget_partly=int(partly[is_forget].sum()),
            forget_mostly=int(mostly[is_forget].sum()),
            retain_partly=int(partly[~is_forget].sum()),
        )
