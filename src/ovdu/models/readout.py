"""What turns a tower's output into scores for labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ovdu.models.devices import send


@dataclass(frozen=True, eq=False)
class TextReadout:
    """A contrastive model's: the pool's embedding is compared with a frozen text tower's."""

    architecture: str
    """For cache keys."""
    tokenizer: Callable[[list[str]], Tensor]
    encoder: Callable[[Tensor], Tensor]
    log_scale: Tensor
    blocks: Sequence[nn.Module]
    final_norm: nn.LayerNorm
    projection: Callable[[Tensor], Tensor]

    @property
    def width(self) -> int:
        return len(self.final_norm.weight)

    def head(self) -> tuple[Tensor, Tensor]:
        """The projection's matrix (outputs, inputs) and bias."""
        bias = self.projection(self.final_norm.weight.new_zeros(self.width))
        return (self.projection(torch.eye(self.width, device=bias.device)) - bias).T, bias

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
