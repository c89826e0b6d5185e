"""A batch's exact gradient in bounded memory: the loss sees all features, and the backward pass computes
one chunk's activations again at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

T = TypeVar("T")
U = TypeVar("U")


def in_chunks(forward: Callable[[T], U], chunks: Sequence[T], kept_bytes: int = 0) -> list[U]:
    """`forward` of each chunk. Up to `kept_bytes` of matrix products are kept, and not computed again.

    Products wider than their input take the most room for the work that they save, so they are never kept.
    The others are two thirds of a transformer's arithmetic, and a third of its activations.
    """

    def keeps(_context: Any, operation: Any, *operands: Any, **_options: Any) -> bool:
        nonlocal kept_bytes
        if operation is not torch.ops.aten.addmm.default or operands[2].shape[1] > operands[2].shape[0]:
            return False
        _, rows, columns = operands
        kept_bytes -= len(rows) * columns.shape[1] * rows.element_size()
        return bool(kept_bytes >= 0)

    contexts = partial(create_selective_checkpoint_contexts, keeps) if kept_bytes else noop_context_fn
    early = [checkpoint(forward, chunk, use_reentrant=False, context_fn=contexts) for chunk in chunks[:-1]]
    return [*early, forward(chunks[-1])]
