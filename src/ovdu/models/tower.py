"""A vision tower: a stem, blocks and a pool or a norm, which run on whichever weights they are given."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ovdu.errors import OvduError
from ovdu.models.parts import Attention, Linear, Mlp, NativeModule, Norm, Part, Weights
from ovdu.models.tokens import Tokens

PIXELS = -1
"""The depth of the stem's input. Depth d ≥ 0 is the tokens that enter block d, or the pool after the last."""


@dataclass(frozen=True)
class Stem(Part):
    module: NativeModule = field(repr=False)
    """It is kept out of cache keys, since it may hold the blocks too, and their number does not affect it."""
    patches: Linear
    positions: str
    class_token: str | None = None
    norm: Norm | None = None

    def __call__(self, weights: Weights, pixels: Tokens) -> Tokens:
        # The convolution's output is transposed, and every residual sum would keep that slow layout.
        return pixels.holding(self.module(weights, self.names, pixels.values).contiguous())


@dataclass(frozen=True)
class Block(Part):
    module: NativeModule
    norm: Norm
    attention: Attention
    mlp: Mlp

    def __call__(self, weights: Weights, tokens: Tokens) -> Tokens:
        return tokens.holding(self.module(weights, self.names, tokens.values))

    def attend(self, weights: Weights, stream: Tensor) -> tuple[Tensor, Tensor]:
        """The heads' concatenated outputs, and the residual stream that then enters the MLP."""
        mixed = self.attention.mixed(weights, self.norm(weights, stream))
        return mixed, stream + self.attention.output(weights, mixed)


class Pooled(NamedTuple):
    feature: Tensor
    """Before the projection, where the model has one."""
    embedding: Tensor
    """Not normalised."""


@dataclass(frozen=True)
class Pool(Part):
    """The last layer, which turns tokens into one vector.

    In SigLIP it is the attention pooling head, whose query is a learned `probe`. In CLIP it is the last block
    with the class token as its only query. Nothing reads that block's other tokens, so they are not computed.
    """

    norm: Norm
    attention: Attention
    mlp: Mlp
    probe: str | None = None
    final_norm: Norm | None = None
    projection: Linear | None = None

    def gather(self, weights: Weights, tokens: Tokens) -> Tensor:
        """The one token that enters the MLP."""
        normed = self.norm(weights, tokens.values)
        if self.probe:
            return self.attention.for_one_token(weights, weights[self.probe].flatten(1), normed)
        return tokens.values[:, 0] + self.attention.for_one_token(weights, normed[:, 0], normed)

    def finish(self, weights: Weights, gathered: Tensor) -> Pooled:
        feature = self.mlp(weights, gathered)
        if self.final_norm:
            feature = self.final_norm(weights, feature)
        embedding = self.projection(weights, feature) if self.projection else feature
        return Pooled(feature.float(), embedding.float())

    def __call__(self, weights: Weights, tokens: Tokens) -> Pooled:
        return self.finish(weights, self.gather(weights, tokens))


@dataclass(frozen=True)
class Tower:
    stem: Stem
    blocks: tuple[Block, ...]
    end: Pool | Norm
    """The tower of a generative model or a detector ends in a norm, and passes on every token."""
    add_on_depth: int = PIXELS
    """The first layer that reads add-ons: tensors, such as learned prompts, that the architecture lacks."""

    @property
    def pool(self) -> Pool:
        if not isinstance(self.end, Pool):
            raise OvduError(
                "This needs a pooling head, and this tower passes on every token. Use CLIP or SigLIP."
            )
        return self.end

    @property
    def final_norm(self) -> Norm:
        """The layer norm that every token passes through after the blocks."""
        return self.end.norm if isinstance(self.end, Pool) else self.end

    @property
    def pool_depth(self) -> int:
        return len(self.blocks)

    @property
    def block_count(self) -> int:
        """The number of blocks in the library's model, which includes the one that is CLIP's pool."""
        return len(self.blocks) + (isinstance(self.end, Pool) and self.end.probe is None)

    @property
    def blocks_path(self) -> str:
        """The module path of the list of blocks in the library's model."""
        return self.blocks[0].module.prefix.removesuffix(".0.")

    def layers(self, start: int = PIXELS) -> dict[int, Part]:
        """The layers from `start` on, by the depth of their input."""
        numbered = enumerate((self.stem, *self.blocks, self.end), PIXELS)
        return {depth: layer for depth, layer in numbered if depth >= start}

    def names(self, start: int = PIXELS) -> tuple[str, ...]:
        return tuple(name for layer in self.layers(start).values() for name in layer.names)

    def mlps(self) -> dict[int, Mlp]:
        return {depth: layer.mlp for depth, layer in self.layers().items() if isinstance(layer, Block | Pool)}

    def layer_name(self, depth: int) -> str:
        end = "pool" if isinstance(self.end, Pool) else "final norm"
        return {PIXELS: "stem", self.pool_depth: end}.get(depth, f"block {depth + 1}")

    def width(self, weights: Weights) -> int:
        return weights[self.stem.positions].shape[-1]

    def tokens_per_tile(self, weights: Weights) -> int:
        return weights[self.stem.positions].shape[-2]

    def added_tokens(self, weights: Weights, depth: int) -> int:
        """How many of the last tokens at `depth` are add-ons, and no part of the picture."""
        return 0

    def advance(self, weights: Weights, tokens: Tokens, start: int, stop: int) -> Tokens:
        """The tokens at depth `stop`, from the pixels or tokens at depth `start`."""
        for depth in range(start, stop):
            tokens = (self.stem if depth == PIXELS else self.blocks[depth])(weights, tokens)
        return tokens
