"""A detector's readout: heads that give each patch a box, and a score for any text."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from ovdu.models.parts import Weights
from ovdu.models.readout import Pictures, TextReadout
from ovdu.models.tokens import Tokens
from ovdu.models.tower import Tower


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

    def reads_like(self, other: Self, text: str) -> bool:
        return self.text.reads_like(other.text, text)
