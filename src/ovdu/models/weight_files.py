"""Finding a checkpoint's weights, in a form that its library loads."""

import atexit
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch
from huggingface_hub import list_repo_files

from ovdu.errors import OvduError
from ovdu.models.hub import folder_of

OF_TRANSFORMERS = ("model*.safetensors", "pytorch_model*.bin")
OF_OPEN_CLIP = ("open_clip*.safetensors", "open_clip*.bin", "*.safetensors", "*.bin", "*.pth")
"""Best first. Many models come in several, and only one is downloaded."""

_OTHER_FORMATS = {
    ".gguf": "GGUF",
    ".onnx": "ONNX",
    ".h5": "TensorFlow",
    ".tflite": "LiteRT",
    ".msgpack": "Flax",
    ".npz": "NumPy",
    ".mlmodel": "Core ML",
    ".engine": "TensorRT",
    ".xml": "OpenVINO",
}
_COMPILED = "_orig_mod."
"""What `torch.compile` puts into the name of each tensor."""
_HEADER_BYTES = 2**20
"""Both safetensors and PyTorch's files list their tensors' names at the start."""


def folder_with_weights(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    for pattern in patterns:
        folder = folder_of(name, revision, [pattern])
        if files := list(folder.glob(pattern)):
            return _uncompiled(folder, files) if any(map(_is_compiled, files)) else folder
    refuse_other_formats(name, revision)
    raise FileNotFoundError(f"it has no file of weights, such as {patterns[0].replace('*', '')}")


def refuse_other_formats(name: str, revision: str | None = None) -> None:
    """For a file, a folder or a hub id in which no checkpoint was found."""
    files = [Path(name), *Path(name).rglob("*")]
    if not Path(name).exists():
        with suppress(Exception):  # with no network, the caller's own error is the better one
            files = list(map(Path, list_repo_files(name, revision=revision)))
    if found := {_OTHER_FORMATS[file.suffix] for file in files if file.suffix in _OTHER_FORMATS}:
        raise OvduError(
            f"'{name}' is in {' and '.join(sorted(found))} format, which ovdu does not read. Edit the "
            "transformers or open_clip checkpoint that it was converted from, and convert the export."
        )


def _is_compiled(path: Path) -> bool:
    with path.open("rb") as file:
        return _COMPILED.encode() in file.read(_HEADER_BYTES)


def _uncompiled(folder: Path, weights: Sequence[Path]) -> Path:
    """A copy under the ordinary names. It lasts as long as the process, since an export reads it again."""
    copy = Path(tempfile.mkdtemp(prefix="ovdu-"))
    atexit.register(shutil.rmtree, copy, ignore_errors=True)
    for path in filter(Path.is_file, folder.iterdir()):
        if path in weights:
            is_pickle = path.suffix != ".safetensors"
            tensors = (
                torch.load(path, "cpu", weights_only=True) if is_pickle else safetensors.torch.load_file(path)
            )
            renamed = {name.replace(_COMPILED, ""): tensor for name, tensor in tensors.items()}
            (torch.save if is_pickle else safetensors.torch.save_file)(renamed, copy / path.name)
        elif path.name.endswith(".index.json"):
            (copy / path.name).write_text(path.read_text().replace(_COMPILED, ""))
        else:
            (copy / path.name).symlink_to(path)
    return copy
