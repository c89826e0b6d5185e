"""`model/`: an ordinary checkpoint with its model card, which appears whole or not at all."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ovdu.errors import OvduError
from ovdu.models.guards import quietly
from ovdu.models.model import Model
from ovdu.progress import working
from ovdu.store.folder import writing_to
from ovdu.store.record import Checkpoint, Dtype


def checkpoint_bytes(model: Model) -> int:
    return sum(tensor.nbytes for tensor in model.library.native.parameters())


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A hidden folder to fill, which then takes the place of `target`."""
    staging, replaced = (target.with_name(f".{target.name}.{role}.partial") for role in ("new", "old"))
    try:
        with writing_to(target):
            for folder in (staging, replaced):
                shutil.rmtree(folder, ignore_errors=True)
            staging.mkdir(parents=True)
            yield staging
            if target.exists():
                target.rename(replaced)
            staging.rename(target)
    finally:
        if replaced.exists() and not target.exists():
            replaced.rename(target)
        for folder in (staging, replaced):
            shutil.rmtree(folder, ignore_errors=True)


def save_checkpoint(folder: Path, model: Model, dtype: Dtype) -> Checkpoint:
    torch_dtype = getattr(torch, dtype)
    if any(tensor.abs().max() > torch.finfo(torch_dtype).max for tensor in model.weights.values()):
        raise OvduError(f"Some weights are too large for {dtype}. Export as bfloat16 or float32.")
    with working("Saving the checkpoint"), quietly():
        model.library.save(folder, model.weights, torch_dtype)
        for path in folder.glob("*.safetensors"):
            path.chmod(folder.stat().st_mode & 0o666)  # safetensors leaves it readable by its owner alone
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        return Checkpoint(dtype=dtype, sha256=weights_sha256(folder))


def weights_sha256(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()
