"""Calling a library's own module on our weights."""

import copy
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call

from ovdu.models.parts import Weights

Call = Callable[[Any, Tensor, Tensor | None], Tensor]
"""(module, values, mask) → values."""


class Borrowed:
    """`prefix` is what the module's tensors are named under in the whole model."""

    def __init__(self, module: nn.Module, prefix: str, call: Call) -> None:
        self._module, self.prefix, self._call = module, prefix, call
        self._idle: list[nn.Module] = []

    def __repr__(self) -> str:
        """Enters cache keys."""
        return repr(self._module)

    def __call__(self, weights: Weights, names: Iterable[str], values: Tensor, mask: Tensor | None) -> Tensor:
        # A call swaps the module's tensors while it lasts, so each thread needs a shell of its own.
        try:
            shell = self._idle.pop()
        except IndexError:
            shell = _Shell(self._module, self._call)
        own = {f"module.{name.removeprefix(self.prefix)}": weights[name] for name in names}
        result: Tensor = functional_call(shell, own, (values, mask), tie_weights=False)
        self._idle.append(shell)
        return result


class _Shell(nn.Module):
    """A copy of a module that shares its tensors."""

    def __init__(self, module: nn.Module, call: Call) -> None:
        super().__init__()
        shared = {id(tensor): tensor for tensor in chain(module.parameters(), module.buffers())}
        self.module, self._call = copy.deepcopy(module, shared), call

    def forward(self, values: Tensor, mask: Tensor | None) -> Tensor:
        return self._call(self.module, values, mask)
