"""A checkpoint's weight files. An export copies them, and rewrites only those that hold a changed tensor.

The tower's tensors are named by how their keys end: what comes before differs between a family's releases.
"""

import json
import shutil
from collections.abc import Collection, Iterable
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
        found = {}
        for name in filter(self.stamps.get, self.stamps):
            with safe_open(self.folder / name, "pt") as file:
                for key, ending in _of_the_tower(file.keys(), endings).items():
                    stored = file.get_slice(key)
                    if stored.get_dtype() == "F32" and len(stored.get_shape()) == 1:
                        found[ending] = file.get_tensor(key)
        return found

    def write(
        self, folder: Path, changed: Weights, dtype: torch.dtype | None, exact: Collection[str]
    ) -> None:
        """A shard at a time. Without `dtype` each tensor keeps its own. Those in `exact` stay fp32."""
        left = dict(changed)
        for name in track(self.stamps, "Copying the weights"):
            with safe_open(self.folder / name, "pt") as file:
                own = _of_the_tower(file.keys(), left)
            if own or dtype:
                tensors = safetensors.torch.load_file(self.folder / name)
                for key, stored in tensors.items():
                    new = left.pop(own[key]).cpu() if key in own else stored
                    is_cast = stored.is_floating_point() and own.get(key) not in exact
                    tensors[key] = new.to(dtype or stored.dtype) if is_cast else new
                with staged(folder / name, durable=False) as path:
                    safetensors.torch.save_file(tensors, path, {"format": "pt"})
            elif folder != self.folder:
                shutil.copyfile(self.folder / name, folder / name)
        if left:
            raise OvduError(f"The checkpoint has no tensor of the tower whose name ends in {min(left)}.")
        if _SINGLE not in self.stamps:
            index = json.loads((self.folder / _INDEX).read_bytes())
            size = sum((folder / name).stat().st_size for name in self.stamps)
            (folder / _INDEX).write_text(json.dumps(index | {"metadata": {"total_size": size}}, indent=2))


def fits(tensor: Tensor, dtype: torch.dtype) -> bool:
    return torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)


def _of_the_tower(keys: Iterable[str], endings: Iterable[str]) -> dict[str, str]:
    return {key: ending for key in keys if "vision" in key for ending in endings if key.endswith(ending)}


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None
