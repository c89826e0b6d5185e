"""Choosing where a model runs, and what to say when it does not fit there."""

import re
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
def without_tf32(device: torch.device) -> Iterator[None]:
    """Compute in full fp32. CUDA uses TF32 for convolutions by default, and for matmuls if told to."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    # Since 2.9, torch refuses to read the old switches once a caller has set the new ones.
    is_new = hasattr(torch.backends, "fp32_precision")
    name, off = ("fp32_precision", "ieee") if is_new else ("allow_tf32", False)
    switches = [matmul, getattr(cudnn, "conv", cudnn)] if device.type == "cuda" else []
    before = [getattr(switch, name) for switch in switches]
    try:
        for switch in switches:
            setattr(switch, name, off)
        yield
    finally:
        for switch, value in zip(switches, before, strict=True):
            setattr(switch, name, value)


@contextmanager
def explaining_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError, MemoryError) as error:
        # Only CUDA has an exception of its own for this: the CPU and MPS raise a plain RuntimeError.
        is_named = re.search("out of memory|(can't|Cannot) allocate memory", str(error))
        if is_named or isinstance(error, torch.OutOfMemoryError | MemoryError):
            raise OvduError(f"Out of memory. {remedy}") from error
        raise
