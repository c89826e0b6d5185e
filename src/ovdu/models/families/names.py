"""The terms in which a family is described: paths inside a library's model."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from torch import nn

from ovdu.models.borrowed import Borrowed, Call
from ovdu.models.parts import Attention, Linear, Mlp, Norm
from ovdu.models.tower import Block


class AttentionNames(NamedTuple):
    module: str
    query: str
    key: str
    value: str
    """Those that are fused into one tensor have the same name."""
    output: str


class MlpNames(NamedTuple):
    norm: str
    up: str
    activation: str
    down: str


class BlockNames(NamedTuple):
    call: Call
    norm: str
    attention: AttentionNames
    mlp: MlpNames


@dataclass(frozen=True)
class Scope:
    """A module of `model`, which turns the paths below it into parts."""

    model: nn.Module
    prefix: str = ""

    def __truediv__(self, path: str) -> "Scope":
        return Scope(self.model, f"{self.prefix}{path}.")

    def get(self, path: str) -> Any:
        return attrgetter(self.prefix + path)(self.model)

    def tensor(self, path: str) -> str:
        self.model.get_parameter(self.prefix + path)
        return self.prefix + path

    def borrowed(self, call: Call) -> Borrowed:
        return Borrowed(self.model.get_submodule(self.prefix[:-1]), self.prefix, call)

    def linear(self, path: str, share: tuple[int, int] = (0, 1)) -> Linear:
        """A path that ends in `_` is no module, and starts its tensors' names, as `in_proj_` does."""
        weight, bias = (path + ("" if path.endswith("_") else ".") + kind for kind in ("weight", "bias"))
        return Linear(self.tensor(weight), None if self.get(bias) is None else self.tensor(bias), share)

    def norm(self, path: str) -> Norm:
        return Norm(self.tensor(f"{path}.weight"), self.tensor(f"{path}.bias"), self.get(path).eps)

    def attention(self, names: AttentionNames) -> Attention:
        inside, paths = self / names.module, (names.query, names.key, names.value)
        query, key, value = (
            inside.linear(path, (paths[:index].count(path), paths.count(path)))
            for index, path in enumerate(paths)
        )
        return Attention(query, key, value, inside.linear(names.output), inside.get("num_heads"))

    def mlp(self, names: MlpNames) -> Mlp:
        up, down = self.linear(names.up), self.linear(names.down)
        return Mlp(self.norm(names.norm), up, self.get(names.activation), down)

    def blocks(self, path: str, names: BlockNames) -> tuple[Block, ...]:
        scopes = (self / f"{path}.{index}" for index in range(len(self.get(path))))
        return tuple(
            Block(
                at.borrowed(names.call), at.norm(names.norm), at.attention(names.attention), at.mlp(names.mlp)
            )
            for at in scopes
        )


TRANSFORMERS_BLOCK = BlockNames(
    lambda block, values, mask: block(values, mask),
    "layer_norm1",
    AttentionNames("self_attn", "q_proj", "k_proj", "v_proj", "out_proj"),
    MlpNames("layer_norm2", "mlp.fc1", "mlp.activation_fn", "mlp.fc2"),
)
