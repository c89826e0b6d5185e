"""A checkpoint's weight files. An export copies them, and rewrites only those that hold a part of the tower.

The tower's tensors are named by how their keys end: what comes before differs between a family's releases.
"""

import json
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor

from ovdu.errors import OvduError
from ovdu.files import staged
from ovdu.models.parts import Weights
from ovdu.progress import track

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_BLOCKS = "encoder.layers."
_LAST = "post_layernorm.weight"


@dataclass(frozen=True)
class Shards:
    folder: Path
    stamps: dict[str, tuple[int, int] | None]
    """Each file's size and time, by its name."""

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        names = [_SINGLE]
        if not (folder / _SINGLE).is_file() and (folder / _INDEX).is_file():
            names = sorted(set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()))
        return cls(folder, {Path(name).name: _stamp(folder / Path(name).name) for name in names})

    def are_unchanged(self) -> bool:
        """Whether they exist, and still hold what was loaded."""
        return all(stamp and stamp == _stamp(self.folder / name) for name, stamp in self.stamps.items())

    def float32_vectors(self, endings: Iterable[str]) -> dict[str, Tensor]:
        """Those of the tower, which the library rounds to the checkpoint's type as it loads them."""
        found, homes = {}, self._homes()
        for ending in endings if homes else ():
            key = _tower_prefix(homes) + ending
            with safe_open(self.folder / homes[key], "pt") as file:
                stored = file.get_slice(key)
                if stored.get_dtype() == "F32" and len(stored.get_shape()) == 1:
                    found[ending] = file.get_tensor(key)
        return found

    def write(self, folder: Path, tower: Weights, dtype: torch.dtype | None) -> None:
        """With `tower` in place of their own, which may have other blocks. `dtype` is for the rest."""
        old = self._homes()
        prefix = _tower_prefix(old)
        new = {prefix + ending: tensor for ending, tensor in tower.items()}
        homes = {key: name for key, name in old.items() if not key.startswith(prefix + _BLOCKS)}
        homes |= {key: old.get(key, old[prefix + _LAST]) for key in new}
        with_tower = {name for key, name in old.items() if key.startswith(prefix)}
        for name in track(sorted(set(homes.values())), "Copying the weights"):
            if dtype or name in with_tower:
                tensors = {
                    key: stored.to(dtype) if dtype and stored.is_floating_point() else stored
                    for key, stored in safetensors.torch.load_file(self.folder / name).items()
                    if key in homes
                } | {key: tensor.cpu().clone() for key, tensor in new.items() if homes[key] == name}
                with staged(folder / name, durable=False) as path:
                    safetensors.torch.save_file(tensors, path, {"format": "pt"})
            elif folder != self.folder:
                shutil.copyfile(self.folder / name, folder / name)
        if _SINGLE not in self.stamps:
            size = sum((folder / name).stat().st_size for name in set(homes.values()))
            index = {"metadata": {"total_size": size}, "weight_map": homes}
            (folder / _INDEX).write_text(json.dumps(index, indent=2, sort_keys=True))

    def _homes(self) -> dict[str, str]:
        """The file of each tensor, by its key."""
        homes: dict[str, str] = {}
        for name in filter(self.stamps.get, self.stamps):
            with safe_open(self.folder / name, "pt") as file:
                homes |= dict.fromkeys(file.keys(), name)
        return homes


def _tower_prefix(keys: Iterable[str]) -> str:
    for key in keys:
        if "vision" in key and key.endswith(_LAST):
            return key.removesuffix(_LAST)
    raise OvduError(f"The checkpoint has no tensor of the tower whose name ends in {_LAST}.")


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None
