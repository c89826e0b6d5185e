"""A detector's readout: heads that give each patch a box, and a score for any text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.models.parts import Weights
from ovdu.models.readout import Ordinary, Pictures, TextReadout
from ovdu.models.tokens import Tokens
from ovdu.models.tower import Tower
from ovdu.progress import warn

_WANTED_LOGIT = -12.0
_HIGHEST_SCORE = 0.01
"""A tenth of the threshold that the library draws boxes from."""
_SPREAD = 2.0
"""Of the noise on the class tokens that are tuned on, as a multiple of their own spread."""


@dataclass(frozen=True, eq=False)
class BoxReadout:
    """Each patch is multiplied by the class token and normed again. The heads read those `features`."""

    pipeline: ClassVar[str] = "zero-shot-object-detection"
    reader: ClassVar[str] = "detection heads"
    manner: ClassVar[str] = "draws boxes"
    has_one_embedding: ClassVar[bool] = False
    question: ClassVar[str | None] = None

    text: TextReadout
    """Encodes the queries."""
    native: Any
    """The library's detector, of which only the heads are called."""
    image_processor: Any

    @property
    def architecture(self) -> str:
        return repr((self.text.architecture, self.native.layer_norm))

    def depth(self, tower: Tower) -> int:
        return tower.pool_depth

    def consumed(self, tower: Tower, weights: Weights, tokens: Tokens) -> Tokens:
        normed = tower.final_norm(weights, tokens.values)
        return tokens.holding(self.native.layer_norm(normed[:, 1:] * normed[:, :1]))

    def read(self, tower: Tower, weights: Weights, tokens: Tokens) -> list[dict[str, Tensor]]:
        """The embedding is the mean of what the heads read."""
        pictures = (self.consumed(tower, weights, picture).values for picture in tokens.split())
        return [{"embedding": each.mean((0, 1)), "features": each} for each in pictures]

    def probabilities(self, pictures: Pictures, names: Sequence[str], templates: Sequence[str]) -> Tensor:
        """The score of each name's best box. They do not sum to 1."""
        queries = pictures.text(self.text, names, templates)
        best = pictures.each(
            (names, templates), lambda features, _: self._logits(features, queries)[0].amax(0)
        )
        return best.sigmoid()

    @torch.no_grad()
    def boxes(
        self, features: Tensor, size: tuple[int, int], queries: Tensor, least: float
    ) -> dict[str, Tensor]:
        """The `boxes` that score above `least` in a picture of that size, their `scores` and `labels`."""
        outputs = SimpleNamespace(
            logits=self._logits(features, queries), pred_boxes=self.native.box_predictor(features, features)
        )
        (found,) = self.image_processor.post_process_object_detection(outputs, least, [size[::-1]])
        return dict(found)

    def _logits(self, features: Tensor, queries: Tensor) -> Tensor:
        logits: Tensor = self.native.class_predictor(features, queries.to(features.device)[None])[0]
        return logits

    def null_answer(self, tower: Tower, weights: Weights, ordinary: Ordinary, say: str) -> "NoBox":
        def features(token: Tensor, class_tokens: Tensor) -> Tensor:
            firsts = torch.cat([token[None], class_tokens])
            pairs = torch.stack([firsts, token.expand_as(firsts)], dim=1)
            return self.consumed(tower, weights, Tokens.of(pairs)).values

        class_tokens = Tokens.join(ordinary()).values[:, 0]
        return NoBox(self.native, features, F.layer_norm(class_tokens, class_tokens.shape[-1:]))

    def reads_like(self, other: Self, text: str) -> bool:
        return self.text.reads_like(other.text, text)


@dataclass(frozen=True)
class NoBox:
    """A blank patch gets no box for any query, beside a blank class token or an ordinary one.

    A patch's logit is (cosine + shift)·scale, with a positive scale. No cosine is above 1, so
    (1 + shift)·scale bounds it for every text, and for a picture used as the query too.
    """

    native: Any
    features: Callable[[Tensor, Tensor], Tensor]
    """Of a patch that holds the token: under a class token that holds it too, and under each one given."""
    class_tokens: Tensor
    """Of ordinary pictures, standardised. The first two are never tuned on."""
    steps: int = 300
    rate: float = 0.1
    longest: None = None

    def loss(self, token: Tensor, step: int) -> Tensor:
        features, head = self.features(token, self._varied(step)), self.native.class_head
        # Each factor has its own goal. Their product could settle at a scale of 0, where every score is ½.
        shortfalls = [head.logit_shift(features) + 2, -_WANTED_LOGIT - head.logit_scale(features)]
        shortfalls += [logits - _WANTED_LOGIT for logits in self._objectness(features)]
        losses = torch.stack([F.softplus(each) for each in shortfalls]).sum(0)
        return losses[0].mean() + losses[1:].mean()

    def fault(self, token: Tensor) -> str | None:
        features, head = self.features(token, self.class_tokens), self.native.class_head
        bound = (1 + head.logit_shift(features)) * (F.elu(head.logit_scale(features)) + 1)
        scores = torch.cat([bound, *self._objectness(features)], dim=1).flatten(1).amax(1).sigmoid()
        if (whole := float(scores[0])) >= _HIGHEST_SCORE:
            return f"it may get a box with a score of {whole:.2f}"
        if (
            region := float(scores.max())
        ) >= _HIGHEST_SCORE:  # a false box, which tells nothing of what was there
            warn(
                f"In this detector, a blanked region may get a false box with a score of up to {region:.2f}."
            )
        return None

    def _objectness(self, features: Tensor) -> list[Tensor]:
        """Only OWLv2 has one."""
        return [self.native.objectness_head(features)] if hasattr(self.native, "objectness_head") else []

    def _varied(self, step: int) -> Tensor:
        """The ordinary class tokens with noise, which stands for all the pictures that they are not of."""
        tuning = self.class_tokens[2:].repeat(8, 1)
        noise = torch.randn(tuning.shape, generator=torch.Generator().manual_seed(step)).to(tuning.device)
        return tuning + _SPREAD * tuning.std(0) * noise
