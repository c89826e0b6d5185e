"""`model/`: an ordinary checkpoint, which is loaded again to prove that it is the model that was measured."""

import gc
import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import cast

import torch

from ovdu.data.demo import draw_emoji
from ovdu.errors import OvduError
from ovdu.evaluation.embedding import read_out
from ovdu.files import flush
from ovdu.models.loading import open_checkpoint, quietly
from ovdu.models.model import Model
from ovdu.models.tower import PIXELS
from ovdu.progress import working
from ovdu.runs.migrate import kept_in_fp32
from ovdu.runs.record import Checkpoint, Dtype

INDEX = "model.safetensors.index.json"

_PROBE_TEXT = "A photo of 2 dogs' bars, and dots."


def own_dtype(model: Model) -> Dtype:
    return cast(Dtype, str(model.library.dtype).removeprefix("torch."))


def checkpoint_bytes(model: Model) -> int:
    return sum(tensor.numel() for tensor in model.library.native.parameters()) * model.library.dtype.itemsize


def save_checkpoint(folder: Path, model: Model, dtype: Dtype) -> Checkpoint:
    torch_dtype, exact = getattr(torch, dtype), kept_in_fp32(model)
    largest = torch.finfo(torch_dtype).max
    if dtype != "float32" and any(tensor.abs().max() > largest for tensor in model.weights.values()):
        raise OvduError(f"Some weights are too large for {dtype}. Export as bfloat16 or float32.")
    with working("Saving the checkpoint"), quietly(), ThreadPoolExecutor() as background:
        folder.mkdir(exist_ok=True)
        model.library.save(folder, model.weights, torch_dtype, exact)
        # safetensors leaves a file readable by its owner alone. Some mounts refuse a chmod.
        with suppress(OSError):
            for path in weight_files(folder):
                path.chmod(folder.stat().st_mode & 0o666)
        sha256 = background.submit(weights_sha256, folder)
        rounded = {
            name: each.to(torch_dtype).float() for name, each in model.weights.items() if name not in exact
        }
        _require_same(model.with_weights(rounded), folder)
        flush(folder)
        return Checkpoint(dtype=dtype, sha256=sha256.result())


@torch.no_grad()
def _require_same(measured: Model, folder: Path) -> None:
    """The folder is opened once for each half of the model, so that only one half is in memory twice."""
    for difference in (_difference_in_tower, _difference_in_readout):
        if part := difference(measured, open_checkpoint(folder, device="cpu")):
            raise OvduError(
                f"Loaded again by {measured.library.name}, the checkpoint has other {part} than the model "
                "that was measured, so it was not kept. Save the model with its own library, check that it "
                "loads as it should, and give ovdu that folder."
            )
        gc.collect()


def _difference_in_tower(measured: Model, loaded: Model) -> str | None:
    if not all(torch.equal(each.cpu(), loaded.weights[name]) for name, each in measured.weights.items()):
        return "weights"
    picture = draw_emoji("🐈").resize((150, 100))
    pixels = measured.library.preprocess(picture)
    if not torch.equal(pixels.values, loaded.library.preprocess(picture).values):
        return "pixels"
    ours, theirs = (
        read_out(model, pixels.of(pixels.values[-1:]).to(model.device), PIXELS)[0]["embedding"]
        for model in (measured, loaded)
    )
    return None if torch.cosine_similarity(ours, theirs, dim=0) > 0.999 else "embeddings"


def _difference_in_readout(measured: Model, loaded: Model) -> str | None:
    return None if measured.readout.reads_like(loaded.readout, _PROBE_TEXT) else "prompts"


def weight_files(folder: Path) -> list[Path]:
    """The weight files that the library reads, and not those that the user has put beside them."""
    index = (folder / INDEX).read_text(errors="replace") if (folder / INDEX).is_file() else ""
    names = {"model.safetensors", "open_clip_model.safetensors", *re.findall(r'"([^"]+)"', index)}
    return sorted(path for path in folder.glob("*.safetensors") if path.name in names)


def weights_sha256(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in weight_files(folder):
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()
