"""A batch's exact gradient in bounded memory: the loss sees all features, and the backward pass computes
one chunk's activations again at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

T = TypeVar("T")
U = TypeVar("U")


def in_chunks(forward: Callable[[T], U], chunks: Sequence[T], room_bytes: int = 0) -> list[U]:
    """`forward` of each chunk. Chunks keep their matrix products until `room_bytes` are spent.

    Those are nearly all of a transformer's arithmetic and under half of its activations. So a batch that
    fits costs little more than one that is never computed again.
    """

    def keeps(context: Any, operation: Any, *operands: Any, **_options: Any) -> bool:
        nonlocal room_bytes
        is_product = operation is torch.ops.aten.addmm.default
        if is_product and not context.is_recompute:
            _, rows, columns = operands
            room_bytes -= len(rows) * columns.shape[1] * rows.element_size()
        return is_product

    def early(chunk: T) -> U:
        contexts = partial(create_selective_checkpoint_contexts, keeps) if room_bytes > 0 else noop_context_fn
        result: U = checkpoint(forward, chunk, use_reentrant=False, context_fn=contexts)
        return result

    return [*map(early, chunks[:-1]), forward(chunks[-1])]
