"""What a method returns, and the file that keeps it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ovdu.errors import OvduError
from ovdu.files import require_known_version, write_atomically
from ovdu.models.model import Model
from ovdu.models.prompts import prompted

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Edit:
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    """Replacements for tensors of the vision tower, by their names in `Model.weights`."""
    diagnostics: Mapping[str, Any] = field(default_factory=dict)
    """Plain JSON values, which `run.json` keeps."""
    add_ons: Mapping[str, Tensor] = field(default_factory=dict)
    """Learned prompts. An edit that has any is no ordinary checkpoint."""

    def noting(self, **diagnostics: Any) -> "Edit":
        return replace(self, diagnostics={**self.diagnostics, **diagnostics})

    def apply(self, base: Model) -> Model:
        for name, tensor in self.tensors.items():
            if name not in base.weights or tensor.shape != base.weights[name].shape:
                raise OvduError(
                    f"The edit replaces '{name}' with shape {tuple(tensor.shape)}, and the vision tower has "
                    "no such tensor. A method may replace only entries of model.weights."
                )
        given = {**self.tensors, **self.add_ons}
        for name, tensor in given.items():
            if not tensor.isfinite().all():
                raise OvduError(f"The edit leaves '{name}' non-finite. Lower the learning_rate.")
        return prompted(base, {name: tensor.detach().float().contiguous() for name, tensor in given.items()})


def write_edit(path: Path, base: Model, edited: Model) -> None:
    """Keep only what changed: a tensor's changed positions and values, or all of it where that is less."""
    stored = {f"add_on/{name}": tensor for name, tensor in edited.add_ons.items()}
    for name, tensor in edited.weights.items():
        if name in edited.add_ons or edited.digests[name] == base.digests[name]:
            continue
        # As integers, so that a zero which only changed its sign counts too.
        changed = (tensor.view(torch.int32) != base.weights[name].view(torch.int32)).flatten().nonzero()[:, 0]
        if 2 * len(changed) < tensor.numel():
            stored |= {f"index/{name}": changed.int(), f"value/{name}": tensor.flatten()[changed]}
        else:
            stored[f"whole/{name}"] = tensor
    metadata = {"format_version": str(FORMAT_VERSION), "base": base.fingerprint, "result": edited.fingerprint}
    write_atomically(path, safetensors.torch.save(stored, metadata))


def read_edit_header(path: Path) -> dict[str, str]:
    """Refuses a file that is cut short, foreign or too new, without reading its tensors."""
    try:
        with safe_open(path, "pt") as file:
            metadata: dict[str, str] = file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise OvduError(f"{path} is missing, truncated or damaged ({error}). Copy it again.") from error
    require_known_version(path, metadata.get("format_version"), FORMAT_VERSION)
    return metadata


def apply_saved_edit(path: Path, base: Model) -> Model:
    metadata = read_edit_header(path)
    if metadata.get("base") != base.fingerprint:
        raise OvduError(
            f"{path} was made for another base model: the weights of '{base.name}' have a different "
            "fingerprint. Give the model that the run started from with --base."
        )
    damaged = OvduError(
        f"{path} is damaged: it does not give the weights that it was saved from. Copy it again."
    )
    stored = safetensors.torch.load_file(path)
    tensors, add_ons = {}, {}
    try:
        for key, tensor in stored.items():
            kind, _, name = key.partition("/")
            if kind == "add_on":
                add_ons[name] = tensor
            elif kind == "whole":
                tensors[name] = tensor
            elif kind == "index":
                tensors[name] = base.weights[name].cpu().put(tensor.long(), stored[f"value/{name}"])
    except (KeyError, IndexError, RuntimeError) as error:
        raise damaged from error
    edited = Edit(tensors, add_ons=add_ons).apply(base)
    if edited.fingerprint != metadata.get("result"):
        raise damaged
    return edited
