"""Finding a checkpoint's weights, in a form that its library loads."""

import atexit
import shutil
import tempfile
import zipfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch
from huggingface_hub import list_repo_files

from ovdu.data.messages import a_few
from ovdu.errors import OvduError
from ovdu.files import refuse_placeholders
from ovdu.models.hub import folder_of, is_out_of_reach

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
    failure = None
    for pattern in patterns:
        try:
            folder = folder_of(name, revision, [pattern])
        except OSError as error:
            if not is_out_of_reach(error):
                raise
            failure = failure or error  # the cache may hold the weights in a later form
            continue
        if files := list(folder.glob(pattern)):
            require_tensor_files(files)
            return _uncompiled(folder, files) if any(map(_is_compiled, files)) else folder
    if failure:
        raise failure
    refuse_other_formats(name, revision)
    raise OvduError(f"'{name}' has no file of weights, such as {patterns[0].replace('*', '')}.")


def file_and_tag(weights: str) -> tuple[Path | None, str]:
    """Of open_clip's `TAG`, `FILE` or `FILE+TAG`. A file's own name may hold a plus too."""
    parts = weights.split("+")
    for count in range(len(parts), 0, -1):
        if (file := Path("+".join(parts[:count])).expanduser()).is_file():
            return file.absolute(), "+".join(parts[count:])
    return None, weights


def require_tensor_files(files: Sequence[Path]) -> None:
    refuse_placeholders(files)
    for file in files:
        if not file.stat().st_size:
            raise OvduError(f"{file} is empty. Copy or save it again.")
        if file.suffix != ".safetensors" and zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                if any(each.endswith("/constants.pkl") for each in archive.namelist()):
                    raise OvduError(
                        f"{file} is a TorchScript archive, which holds code, and ovdu runs none. For "
                        "OpenAI's CLIP, use its tag, as in open_clip:ViT-B-16/openai. Otherwise save the "
                        "model's state_dict() as a .safetensors file."
                    )


def refuse_unfitting_tensors(
    name: str,
    missing: Collection[str] = (),
    unused: Collection[str] = (),
    misshapen: Collection[tuple[str, Sequence[int], Sequence[int]]] = (),
) -> None:
    """Each of `misshapen` is a tensor's name, its shape in the file, and its shape in the model."""
    shapes = [f"{key} is {list(stored)} in place of {list(own)}" for key, stored, own in misshapen]
    faults = {
        "Tensors that have another shape than its configuration gives": shapes,
        "Tensors that the model has no place for, and that would be lost": unused,
        "Tensors that it lacks, and that would be random": missing,
    }
    if not (
        found := [f"{fault} ({len(keys)}): {a_few(sorted(keys))}." for fault, keys in faults.items() if keys]
    ):
        return
    if any("lora" in key.lower() for key in unused):
        remedy = "Merge the LoRA into the weights, as PEFT's merge_and_unload() does, and save the result."
    elif shapes:
        remedy = "Give it the configuration that it was trained with."
    else:
        remedy = "Save the whole model and nothing else, with the configuration that it was trained with."
    raise OvduError(f"The weights of '{name}' do not fit its architecture. {' '.join(found)} {remedy}")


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
