"""`model/`: an ordinary checkpoint, with its model card."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from ovdu.audit.results import Audit
from ovdu.errors import OvduError
from ovdu.files import flush, write_atomically
from ovdu.models.guards import quietly
from ovdu.models.model import Model
from ovdu.progress import working
from ovdu.report.templating import render
from ovdu.store.record import Checkpoint, Dtype, RunRecord


def checkpoint_bytes(model: Model) -> int:
    return sum(tensor.nbytes for tensor in model.library.native.parameters())


def save_checkpoint(folder: Path, model: Model, dtype: Dtype) -> Checkpoint:
    torch_dtype = getattr(torch, dtype)
    largest = torch.finfo(torch_dtype).max
    if dtype != "float32" and any(tensor.abs().max() > largest for tensor in model.weights.values()):
        raise OvduError(f"Some weights are too large for {dtype}. Export as bfloat16 or float32.")
    with working("Saving the checkpoint"), quietly(), ThreadPoolExecutor() as background:
        folder.mkdir(exist_ok=True)
        model.library.save(folder, model.weights, torch_dtype)
        for path in folder.glob("*.safetensors"):
            path.chmod(folder.stat().st_mode & 0o666)  # safetensors leaves it readable by its owner alone
        sha256 = background.submit(weights_sha256, folder)
        flush(folder)
        return Checkpoint(dtype=dtype, sha256=sha256.result())


def weights_sha256(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def write_card(folder: Path, record: RunRecord, audit: Audit | None = None) -> None:
    write_atomically(folder / "README.md", render("card.md", run=record, audit=audit))
