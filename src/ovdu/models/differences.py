"""Tensors stored as what sets them apart from others: an edit beside its base."""

import torch
from torch import Tensor

from ovdu.models.parts import Weights


def differences(tensors: Weights, others: Weights) -> dict[str, Tensor]:
    """Each tensor's changed positions and values, or all of it where that is less."""
    stored: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        # As integers, so that a zero which only changed its sign counts too.
        changed = (tensor.view(torch.int32) != others[name].view(torch.int32)).flatten().nonzero()[:, 0]
        if 2 * len(changed) < tensor.numel():
            stored |= {f"index/{name}": changed.int(), f"value/{name}": tensor.flatten()[changed]}
        else:
            stored[f"whole/{name}"] = tensor
    return stored


def restored(stored: Weights, others: Weights) -> dict[str, Tensor]:
    """The inverse of `differences`, on the CPU."""
    patched = {
        name: others[name].cpu().put(places.long(), stored[f"value/{name}"])
        for name, places in under("index", stored).items()
    }
    return patched | under("whole", stored)


def under(prefix: str, tensors: Weights) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix/`, by the rest of their names."""
    start = f"{prefix}/"
    return {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}


def prefixed(prefix: str, tensors: Weights) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}
