"""Readouts turn a vision tower's tokens into answers. These are those of contrastive models and detectors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar, Protocol, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ovdu.models.devices import send
from ovdu.models.parts import Weights
from ovdu.models.tokens import Tokens
from ovdu.models.tower import Tower


class Pictures(Protocol):
    """The outputs of `Readout.read` for some pictures, as `Readout.probabilities` needs them."""

    @property
    def embeddings(self) -> Tensor: ...

    def text(self, tower: "TextReadout", names: Sequence[str], templates: Sequence[str]) -> Tensor:
        """The unit text embedding of each name."""

    def each(self, asked: object, ask: Callable[[Tensor, tuple[int, int] | None], Tensor]) -> Tensor:
        """Call `ask` on each picture's `features` and size, and stack the results. `asked` keys the cache."""


class Readout(Protocol):
    """All that differs between a contrastive model, a generative one and a detector, after the tower."""

    pipeline: ClassVar[str]
    """The hub's name for the task."""
    reader: ClassVar[str]
    """What reads the tower, for messages: "text tower", "language model" or "detection heads"."""
    manner: ClassVar[str]
    """Ends a sentence that starts with the model's name, such as "answers in words"."""
    has_one_embedding: ClassVar[bool]
    """Whether it answers by comparing one embedding with a text tower's, so that there is a `Model.text` and
    a `Tower.pool`. Otherwise it reads every token, and `embedding` is a summary for drift and probes."""
    question: ClassVar[str | None]
    """The question that makes a generative VLM name a picture. It is None for other models."""

    @property
    def architecture(self) -> str:
        """For cache keys."""

    def depth(self, tower: Tower) -> int:
        """The depth at which it reads the tower. Later blocks have no effect."""

    def consumed(self, tower: Tower, weights: Weights, tokens: Tokens) -> Tokens:
        """Given the tokens at that depth, return those that it reads, after any final norm."""

    def read(self, tower: Tower, weights: Weights, tokens: Tokens) -> list[dict[str, Tensor]]:
        """For each picture at that depth, its `embedding` and whatever else its answers need."""

    def probabilities(self, pictures: Pictures, names: Sequence[str], templates: Sequence[str]) -> Tensor:
        """(pictures, names), on the CPU. A picture's answer is its argmax."""

    def reads_like(self, other: Self, text: str) -> bool:
        """Whether both encode `text` alike, up to the rounding of half precision."""


@dataclass(frozen=True, eq=False)
class TextReadout:
    """A contrastive model compares the pooled image embedding with a frozen text tower's embeddings."""

    pipeline: ClassVar[str] = "zero-shot-image-classification"
    reader: ClassVar[str] = "text tower"
    manner: ClassVar[str] = "compares one embedding with text"
    has_one_embedding: ClassVar[bool] = True
    question: ClassVar[str | None] = None

    architecture: str
    tokenizer: Callable[[list[str]], Tensor]
    encoder: Callable[[Tensor], Tensor]
    log_scale: Tensor
    blocks: Sequence[nn.Module]
    final_norm: nn.LayerNorm
    projection: Callable[[Tensor], Tensor]

    @property
    def width(self) -> int:
        return len(self.final_norm.weight)

    def depth(self, tower: Tower) -> int:
        return tower.pool_depth

    def consumed(self, tower: Tower, weights: Weights, tokens: Tokens) -> Tokens:
        return tokens.holding(tower.final_norm(weights, tokens.values))

    def read(self, tower: Tower, weights: Weights, tokens: Tokens) -> list[dict[str, Tensor]]:
        # On a CPU each picture is pooled alone, or its embedding's last bits would depend on the batch size.
        groups = tokens.split(1 if tokens.values.is_cpu else len(tokens))
        return [{"embedding": row} for group in groups for row in tower.pool(weights, group).embedding]

    def probabilities(self, pictures: Pictures, names: Sequence[str], templates: Sequence[str]) -> Tensor:
        return self.logits(pictures.embeddings, pictures.text(self, names, templates)).softmax(-1)

    def reads_like(self, other: Self, text: str) -> bool:
        ours, theirs = (each.encode(each.tokenize([text], ["{}"])[0])[0].cpu() for each in (self, other))
        return float(ours @ theirs) > 0.995

    def tokenize(self, names: Sequence[str], templates: Sequence[str]) -> Tensor:
        """(names, templates, length). The text is lower-cased, as it was when SigLIP was trained."""
        texts = [template.replace("{}", name).lower() for name in names for template in templates]
        return self.tokenizer(texts).reshape(len(names), len(templates), -1)

    def encode(self, tokens: Tensor) -> Tensor:
        """A unit vector for each row of tokens."""
        return F.normalize(self.encoder(send(tokens, self.log_scale.device)).float(), dim=-1)

    def logits(self, embeddings: Tensor, text: Tensor) -> Tensor:
        """(pictures, labels), for a softmax. SigLIP's bias is the same for every label, and so left out."""
        return self.log_scale.exp().to(embeddings.device) * F.normalize(embeddings, dim=-1) @ text.T


@dataclass(frozen=True, eq=False)
class BoxReadout:
    """A detector's heads give each patch a box and a score. They read LayerNorm(patch ⊙ class token)."""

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
