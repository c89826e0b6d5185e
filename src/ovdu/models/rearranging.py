"""A library's model with more blocks in its tower, or fewer."""

import copy
from collections.abc import Sequence
from itertools import chain
from typing import Any

from torch import nn

Order = Sequence[int | None]
"""For each block of the new tower: its index in the old one, or None for a new block."""


def rearranged(native: nn.Module, path: str, order: Order) -> Any:
    """A copy that shares its tensors, with the list of blocks at `path` in that order.

    A new block is all zeros, and so adds nothing to the stream.
    """
    shared = {id(tensor): tensor for tensor in chain(native.parameters(), native.buffers())}
    result = copy.deepcopy(native, shared)
    blocks: Any = result.get_submodule(path)
    chosen = [_zeroed(blocks[0]) if index is None else blocks[index] for index in order]
    del blocks[:]
    blocks.extend(chosen)
    return result


def _zeroed(block: nn.Module) -> nn.Module:
    new = copy.deepcopy(block)
    for tensor in new.parameters():
        tensor.detach().zero_()
    return new
