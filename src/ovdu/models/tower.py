"""A vision transformer as pure functions of named weights.

The classes here hold the names of tensors, never tensors. So one description serves the base model, every
edit of it and per-picture gradients, and says nothing of the library that the weights came from.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Weights = Mapping[str, Tensor]


@dataclass(frozen=True)
class Part:
    def parts(self) -> Iterator["Part"]:
        """This part and every part inside it."""
        yield self
        for field in fields(self):
            if isinstance(inner := getattr(self, field.name), Part):
                yield from inner.parts()

    @property
    def names(self) -> tuple[str, ...]:
        """The tensors that this part reads."""
        values = (getattr(part, field.name) for part in self.parts() for field in fields(part))
        return tuple(dict.fromkeys(value for value in values if isinstance(value, str)))


@dataclass(frozen=True)
class Linear(Part):
    weight: str
    bias: str | None
    share: tuple[int, int] = (0, 1)
    """(i, n): this layer is the i-th of n that are fused into one tensor."""
    transposed: bool = False

    def matrix(self, weights: Weights) -> Tensor:
        """(outputs, inputs). A view, so writing to it writes to `weights`."""
        stored = weights[self.weight]
        return self._own_rows(stored.T if self.transposed else stored.flatten(1))

    def offset(self, weights: Weights) -> Tensor | None:
        return self._own_rows(weights[self.bias]) if self.bias else None

    def _own_rows(self, fused: Tensor) -> Tensor:
        index, count = self.share
        rows = len(fused) // count
        return fused if count == 1 else fused[index * rows : (index + 1) * rows]

    def __call__(self, weights: Weights, inputs: Tensor) -> Tensor:
        return F.linear(inputs, self.matrix(weights), self.offset(weights))


@dataclass(frozen=True)
class Norm(Part):
    weight: str
    bias: str
    epsilon: float

    def __call__(self, weights: Weights, inputs: Tensor) -> Tensor:
        return F.layer_norm(inputs, inputs.shape[-1:], weights[self.weight], weights[self.bias], self.epsilon)


@dataclass(frozen=True)
class Attention(Part):
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    heads: int

    def __call__(self, weights: Weights, askers: Tensor, context: Tensor) -> Tensor:
        query, key, value = (
            layer(weights, tokens).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for layer, tokens in ((self.query, askers), (self.key, context), (self.value, context))
        )
        mixed = F.scaled_dot_product_attention(query, key, value)
        return self.output(weights, mixed.transpose(1, 2).flatten(2))

    def for_one_token(self, weights: Weights, asker: Tensor, context: Tensor) -> Tensor:
        """The same for one asking token (batch, width), with no key or value computed for any token.

        q·(Kx) is (Kᵀq)·x, and a weighted mean of Vx is V of the weighted mean. The key bias shifts all
        scores alike, so softmax ignores it.
        """
        query = self.query(weights, asker).unflatten(-1, (self.heads, -1))
        key, value = (
            layer.matrix(weights).unflatten(0, (self.heads, -1)) for layer in (self.key, self.value)
        )
        directions = torch.einsum("bhd,hdw->bhw", query, key) * query.shape[-1] ** -0.5
        means = (directions @ context.mT).softmax(-1) @ context
        mixed = torch.einsum("bhw,hdw->bhd", means, value).flatten(1)
        offset = self.value.offset(weights)
        return self.output(weights, mixed if offset is None else mixed + offset)


@dataclass(frozen=True)
class Mlp(Part):
    norm: Norm
    up: Linear
    activation: Callable[[Tensor], Tensor]
    down: Linear

    def __call__(self, weights: Weights, stream: Tensor) -> Tensor:
        """The stream with this MLP's output added."""
        return stream + self.down(weights, self.activation(self.up(weights, self.norm(weights, stream))))


@dataclass(frozen=True)
class Stem(Part):
    patches: Linear
    positions: str
    class_token: str | None = None
    norm: Norm | None = None

    def __call__(self, weights: Weights, pixels: Tensor, extra_tokens: Tensor | None = None) -> Tensor:
        size = weights[self.patches.weight].shape[-2:]
        tokens = self.patches(weights, F.unfold(pixels, size, stride=size).mT)
        if self.class_token:
            tokens = torch.cat([weights[self.class_token].expand(len(tokens), 1, -1), tokens], dim=1)
        tokens = tokens + weights[self.positions]
        if extra_tokens is not None:
            tokens = torch.cat([tokens, extra_tokens.expand(len(tokens), -1, -1)], dim=1)
        return self.norm(weights, tokens) if self.norm else tokens


@dataclass(frozen=True)
class Block(Part):
    norm: Norm
    attention: Attention
    mlp: Mlp

    def __call__(self, weights: Weights, tokens: Tensor) -> Tensor:
        normed = self.norm(weights, tokens)
        return self.mlp(weights, tokens + self.attention(weights, normed, normed))


class Pooled(NamedTuple):
    feature: Tensor
    """Before the projection, where the model has one."""
    embedding: Tensor
    """Not normalised."""


@dataclass(frozen=True)
class Pool(Part):
    """The last layer, which turns tokens into one vector.

    SigLIP's is its attention head, where a learned `probe` asks. CLIP's is its last block, where the class
    token asks: nothing reads that block's other tokens, so they are never computed.
    """

    norm: Norm
    attention: Attention
    mlp: Mlp
    probe: str | None = None
    final_norm: Norm | None = None
    projection: Linear | None = None

    def gather(self, weights: Weights, tokens: Tensor) -> Tensor:
        """The one token that enters the MLP."""
        normed = self.norm(weights, tokens)
        if self.probe:
            return self.attention.for_one_token(weights, weights[self.probe].flatten(1), normed)
        return tokens[:, 0] + self.attention.for_one_token(weights, normed[:, 0], normed)

    def finish(self, weights: Weights, gathered: Tensor) -> Pooled:
        feature = self.mlp(weights, gathered)
        if self.final_norm:
            feature = self.final_norm(weights, feature)
        embedding = self.projection(weights, feature) if self.projection else feature
        return Pooled(feature.float(), embedding.float())

    def __call__(self, weights: Weights, tokens: Tensor) -> Pooled:
        return self.finish(weights, self.gather(weights, tokens))


PIXELS = -1
"""The depth of the stem's input. Depth d ≥ 0 is the tokens that enter block d, or the pool after the last."""


@dataclass(frozen=True)
class Tower:
    stem: Stem
    blocks: tuple[Block, ...]
    pool: Pool

    @property
    def pool_depth(self) -> int:
        return len(self.blocks)

    def layers(self, start: int = PIXELS) -> dict[int, Part]:
        """The layers from `start` on, by the depth of their input."""
        numbered = enumerate((self.stem, *self.blocks, self.pool), PIXELS)
        return {depth: layer for depth, layer in numbered if depth >= start}

    def names(self, start: int = PIXELS) -> tuple[str, ...]:
        return tuple(name for layer in self.layers(start).values() for name in layer.names)

    def layer_name(self, depth: int) -> str:
        return {PIXELS: "stem", self.pool_depth: "pool"}.get(depth, f"block {depth + 1}")
