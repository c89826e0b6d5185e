"""What a method returns, and the file that keeps it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ovdu.errors import OvduError
from ovdu.files import require_known_version, write_atomically
from ovdu.models.differences import differences, prefixed, restored, under
from ovdu.models.ledger import Ledger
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
    ledger: Ledger | None = None
    """The gates that the edited model holds. Unset: those of the model that it starts from."""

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
        edited = prompted(base, {name: each.detach().float().contiguous() for name, each in given.items()})
        return replace(edited, ledger=self.ledger or base.ledger)


def write_edit(path: Path, base: Model, edited: Model) -> None:
    changed = {
        name: tensor
        for name, tensor in edited.weights.items()
        if name not in edited.add_ons and edited.digests[name] != base.digests[name]
    }
    stored = prefixed("add_on", edited.add_ons) | differences(changed, base.weights)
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
    try:
        tensors = restored(stored, base.weights)
    except (KeyError, IndexError, RuntimeError) as error:
        raise damaged from error
    edited = Edit(tensors, add_ons=under("add_on", stored)).apply(base)
    if edited.fingerprint != metadata.get("result"):
        raise damaged
    return edited
