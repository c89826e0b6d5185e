"""What turns a tower's output into answers, and a contrastive model's: a pool and a text tower."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol, Self

import torch.nn.functional as F
from torch import Tensor, nn

from ovdu.models.devices import send
from ovdu.models.parts import Weights
from ovdu.models.tokens import Tokens
from ovdu.models.tower import Tower


class Pictures(Protocol):
    """Pictures that a model has read, from which its readout takes what it scores names with."""

    @property
    def embeddings(self) -> Tensor: ...

    def text(self, tower: "TextReadout", names: Sequence[str], templates: Sequence[str]) -> Tensor:
        """That text tower's unit vector for each name."""

    def each(self, asked: object, ask: Callable[[Tensor, tuple[int, int] | None], Tensor]) -> Tensor:
        """`ask` of each picture's `features` and size, stacked on the CPU. It is cached under `asked`."""


class Readout(Protocol):
    """All that differs between a contrastive model, a generative one and a detector, after the tower."""

    pipeline: ClassVar[str]
    """The hub's name for the task."""
    reader: ClassVar[str]
    """What reads the tower, for sentences: "text tower", "language model" or "detection heads"."""
    manner: ClassVar[str]
    """Ends a sentence that starts with the model's name, such as "answers in words"."""
    has_one_embedding: ClassVar[bool]
    """Whether it answers by comparing one embedding with a text tower's, so that there is a `Model.text` and
    a `Tower.pool`. Otherwise it reads every token, and `embedding` is a summary for drift and probes."""
    question: ClassVar[str | None]
    """What it is asked, to have it name a picture. None where it takes no questions and says nothing."""

    @property
    def architecture(self) -> str:
        """For cache keys."""

    def depth(self, tower: Tower) -> int:
        """Where it reads the tower. Later blocks have no effect."""

    def consumed(self, tower: Tower, weights: Weights, tokens: Tokens) -> Tokens:
        """The tokens at that depth as it is given them: those that it reads, after any final norm."""

    def read(self, tower: Tower, weights: Weights, tokens: Tokens) -> list[dict[str, Tensor]]:
        """For each picture at that depth, its `embedding` and whatever else its answers need."""

    def probabilities(self, pictures: Pictures, names: Sequence[str], templates: Sequence[str]) -> Tensor:
        """(pictures, names), on the CPU. A picture's largest is its answer."""

    def reads_like(self, other: Self, text: str) -> bool:
        """Whether both make the same of `text`, but for half precision's rounding."""


@dataclass(frozen=True, eq=False)
class TextReadout:
    """The pool's embedding is compared with a frozen text tower's."""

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
        # A batch's pooled vectors are few rows, whose last bits would depend on how many came together.
        groups = tokens.split(1 if tokens.values.is_cpu else len(tokens))
        return [{"embedding": row} for group in groups for row in tower.pool(weights, group).embedding]

    def probabilities(self, pictures: Pictures, names: Sequence[str], templates: Sequence[str]) -> Tensor:
        return self.logits(pictures.embeddings, pictures.text(self, names, templates)).softmax(-1)

    def reads_like(self, other: Self, text: str) -> bool:
        ours, theirs = (each.encode(each.tokenize([text], ["{}"])[0])[0].cpu() for each in (self, other))
        return float(ours @ theirs) > 0.995

    def tokenize(self, names: Sequence[str], templates: Sequence[str]) -> Tensor:
        """(names, templates, length). In lower case, which SigLIP was trained on."""
        texts = [template.replace("{}", name).lower() for name in names for template in templates]
        return self.tokenizer(texts).reshape(len(names), len(templates), -1)

    def encode(self, tokens: Tensor) -> Tensor:
        """A unit vector for each row of tokens."""
        return F.normalize(self.encoder(send(tokens, self.log_scale.device)).float(), dim=-1)

    def logits(self, embeddings: Tensor, text: Tensor) -> Tensor:
        """(pictures, labels), for a softmax. SigLIP's bias is the same for every label, and so left out."""
        return self.log_scale.exp().to(embeddings.device) * F.normalize(embeddings, dim=-1) @ text.T
