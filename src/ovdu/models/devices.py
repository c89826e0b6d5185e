"""Choosing where a model runs, and what to say when it does not fit there."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ovdu.errors import OvduError

SMALLER_MODEL = "Use a smaller model, or --device cpu."


def choose_device(name: str | None) -> torch.device:
    """The device that `name` gives, or the best one present."""
    best = torch.accelerator.current_accelerator(check_available=True)
    if name is None or name.lower() == "auto":
        return best or torch.device("cpu")
    present = ["cpu"]
    if best:
        present += [best.type, *(f"{best.type}:{index}" for index in range(torch.accelerator.device_count()))]
    if name.lower() not in present:
        raise OvduError(f"There is no device '{name}' here. Give --device one of: {', '.join(present)}.")
    return torch.device(name.lower())


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Move `tensor` without making the host wait for a GPU's queue."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@contextmanager
def explaining_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # Only CUDA has an exception of its own for this: the CPU and MPS raise a plain RuntimeError.
        said = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
        if said or isinstance(error, torch.OutOfMemoryError | MemoryError):
            raise OvduError(f"Out of memory. {remedy}") from error
        raise
