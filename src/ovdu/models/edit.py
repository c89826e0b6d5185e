"""What a method returns, and the file that keeps it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ovdu.data.catalogue import Sample
from ovdu.errors import OvduError
from ovdu.files import require_known_version, write_atomically
from ovdu.models.model import Model
from ovdu.models.parts import Weights
from ovdu.models.prompts import prompted

if TYPE_CHECKING:
    from ovdu.domain.classifier import Classifier, Styles

FORMAT_VERSION = 2
"""2 may add blocks, and may hold the values that it replaces. 1 is the same without either."""


@dataclass(frozen=True)
class Edit:
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    """Replacements for tensors of the vision tower, by their names in `Model.weights`."""
    diagnostics: Mapping[str, Any] = field(default_factory=dict)
    """Plain JSON values, which `run.json` keeps."""
    add_ons: Mapping[str, Tensor] = field(default_factory=dict)
    """Learned prompts. An edit that has any is no ordinary checkpoint."""
    styles: "Styles | None" = None
    """The named styles that the forgotten domain covers, and the nearest that stay."""
    takes_kinds: tuple[str, ...] | None = None
    """The kinds of built-in picture that belong to the domain. If given, the run scores the other kinds."""
    classifier: "Classifier | None" = None
    """The domain's classifier on the model's unit embedding, which the run saves as `classifier.npz`."""
    held_out: Mapping[Sample, Tensor] = field(default_factory=dict)
    """From a method that cross-validates: for each training picture, a (tiles, tokens) mask of the tokens
    that were erased by the fit that left the picture out."""

    def noting(self, **diagnostics: Any) -> Self:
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
        return prompted(base, {name: each.detach().float().contiguous() for name, each in given.items()})


def write_edit(path: Path, base: Model, edited: Model, added: range, *, reversible: bool) -> None:
    """`added` are the blocks that `base` lacks. A `reversible` file also gives `base` back from `edited`."""
    grown = base.with_new_blocks(added)
    changed = {
        name: tensor
        for name, tensor in edited.weights.items()
        if name not in edited.add_ons and edited.digests[name] != grown.digests[name]
    }
    stored = prefixed("add_on", edited.add_ons) | differences(changed, grown.weights)
    if reversible:
        new = {name for depth in added for name in edited.tower.blocks[depth].names}
        replaced = {name: grown.weights[name] for name in changed if name not in new}
        stored |= prefixed("was", differences(replaced, edited.weights))
    metadata = {"format_version": str(FORMAT_VERSION), "base": base.fingerprint, "result": edited.fingerprint}
    metadata["added_blocks"] = json.dumps([added.start, added.stop])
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
        grown = base.with_new_blocks(_added_blocks(metadata))
        tensors = restored(stored, grown.weights)
    except (KeyError, IndexError, RuntimeError) as error:
        raise damaged from error
    edited = Edit(tensors, add_ons=under("add_on", stored)).apply(grown)
    if edited.fingerprint != metadata.get("result"):
        raise damaged
    return edited


def undo_saved_edit(path: Path, edited: Model) -> Model:
    """The base, if the file is reversible. Its fingerprint tells."""
    replaced = restored(under("was", safetensors.torch.load_file(path)), edited.weights)
    return edited.with_weights(replaced).without_blocks(_added_blocks(read_edit_header(path)))


def _added_blocks(metadata: Mapping[str, str]) -> range:
    return range(*json.loads(metadata.get("added_blocks", "[0]")))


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
