"""The one training loop."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ovdu.errors import NonFiniteError
from ovdu.models.devices import explaining_memory

Terms = dict[str, Tensor]
"""Named scalar losses. Training minimises `total`, and records them all."""
Curves = dict[str, list[float]]

_STEPS_BETWEEN_CHECKS = 16


def run_steps(steps: Iterable[Terms], memory_remedy: str, curves: Curves | None = None) -> Curves:
    """Take each step of a generator, and return each term's curve, appended to `curves` if those are given.

    A loss that is not finite stops the training.
    """
    curves = {} if curves is None else curves
    unread: list[Terms] = []
    with explaining_memory(memory_remedy), torch.enable_grad():
        for terms in steps:
            unread.append({name: value.detach() for name, value in terms.items()})
            # Reading a value makes the host wait for the GPU, so there it is done only now and then.
            if len(unread) == _STEPS_BETWEEN_CHECKS or all(value.is_cpu for value in terms.values()):
                _record(unread, curves)
    _record(unread, curves)
    return curves


def _record(steps: list[Terms], curves: Curves) -> None:
    """Move the terms of `steps` to `curves`."""
    for terms in steps:
        for name, value in terms.items():
            curve = curves.setdefault(name, [])
            curve.append(float(value))
            if not math.isfinite(curve[-1]):
                raise NonFiniteError(
                    f"The loss '{name}' became {curve[-1]} at step {len(curve)}, so nothing was saved. "
                    "Lower the learning rate (--set learning_rate=...)."
                )
    steps.clear()
