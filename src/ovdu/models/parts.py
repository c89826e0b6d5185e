"""The parts of a layer, as functions of a mapping of weights.

A part holds the names of its tensors, and no tensors. So one description serves the base model, every edit of
it and per-picture gradients. A part's `repr` enters cache keys, so renaming a class or field empties caches.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

Weights = Mapping[str, Tensor]


@dataclass(frozen=True)
class Part:
    def parts(self) -> Iterator["Part"]:
        """This part and every part inside it."""
        yield self
        for field in fields(self):
            if isinstance(inner := getattr(self, field.name), Part):
                yield from inner.parts()

    @cached_property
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
        return self.bias_in(weights) if self.bias else None

    def bias_in(self, weights: Weights) -> Tensor:
        """The bias, for a layer that has one. Like `matrix`, it is a view."""
        return self._own_rows(weights[str(self.bias)])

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

    def mixed(self, weights: Weights, inputs: Tensor) -> Tensor:
        """The heads' concatenated outputs, before the output projection."""
        query, key, value = (
            layer(weights, inputs).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)

    def for_one_token(self, weights: Weights, query: Tensor, context: Tensor) -> Tensor:
        return self.for_few_tokens(weights, query[:, None], context)[:, 0]

    def for_few_tokens(self, weights: Weights, queries: Tensor, context: Tensor) -> Tensor:
        """Attention for a few query tokens (batch or 1, few, width), without projecting the context.

        q·(Kx) = (Kᵀq)·x and Σᵢ aᵢ(Vxᵢ) = V(Σᵢ aᵢxᵢ), so K and V are applied once a query and not once a
        token. The key bias shifts all scores alike, so softmax ignores it.
        """
        query = self.query(weights, queries).unflatten(-1, (self.heads, -1))
        key, value = (
            layer.matrix(weights).unflatten(0, (self.heads, -1)) for layer in (self.key, self.value)
        )
        directions = torch.einsum("bahd,hdw->bahw", query, key) * query.shape[-1] ** -0.5
        means = (directions.flatten(1, 2) @ context.mT).softmax(-1) @ context
        mixed = torch.einsum("bahw,hdw->bahd", means.unflatten(1, (-1, self.heads)), value).flatten(2)
        offset = self.value.offset(weights)
        return self.output(weights, mixed if offset is None else mixed + offset)


@dataclass(frozen=True)
class Mlp(Part):
    norm: Norm
    up: Linear
    activation: Callable[[Tensor], Tensor]
    down: Linear

    def __call__(self, weights: Weights, stream: Tensor) -> Tensor:
        """The residual stream with this MLP's output added."""
        return stream + self.down(weights, self.hidden(weights, stream))

    def hidden(self, weights: Weights, stream: Tensor) -> Tensor:
        return self.activation(self.up(weights, self.norm(weights, stream)))


Call = Callable[[Any, Tensor], Tensor]
"""How to call a library's module on a tensor."""


class NativeModule:
    """One of the library's own modules, called with our weights. Its tensors' names start with `prefix`."""

    def __init__(self, module: nn.Module, prefix: str, call: Call) -> None:
        self._module, self.prefix, self._call = module, prefix, call
        self._idle: list[nn.Module] = []

    def __repr__(self) -> str:
        """It enters cache keys."""
        return repr(self._module)

    def __call__(self, weights: Weights, names: Iterable[str], values: Tensor) -> Tensor:
        # `functional_call` swaps the module's tensors during the call, so each thread needs its own copy.
        try:
            replica = self._idle.pop()
        except IndexError:
            replica = _Replica(self._module, self._call)
        own = {f"module.{name.removeprefix(self.prefix)}": weights[name] for name in names}
        result: Tensor = functional_call(replica, own, (values,), tie_weights=False)
        self._idle.append(replica)
        return result


def copy_sharing_tensors(module: nn.Module) -> nn.Module:
    return copy.deepcopy(module, {id(each): each for each in chain(module.parameters(), module.buffers())})


class _Replica(nn.Module):
    def __init__(self, module: nn.Module, call: Call) -> None:
        super().__init__()
        self.module, self._call = copy_sharing_tensors(module), call

    def forward(self, values: Tensor) -> Tensor:
        return self._call(self.module, values)
