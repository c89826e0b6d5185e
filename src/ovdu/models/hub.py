"""Finding and checking a model's weights and processor, in a local folder or the Hugging Face hub's cache."""

import atexit
import json
import shutil
import tempfile
import zipfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from huggingface_hub import list_repo_files, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled

from ovdu.errors import OvduError, a_few, detail, refused_path
from ovdu.files import refuse_placeholders

SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja")
"""Configurations, the tokenizer and the chat template. No code is among them."""
TRANSFORMERS_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
OPEN_CLIP_WEIGHTS = ("open_clip*.safetensors", "open_clip*.bin", "*.safetensors", "*.bin", "*.pth")
"""Patterns in order of preference. Many models come in several formats, and only one is downloaded."""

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
_PROCESSOR_FILES = (
    *("*processor_config.json", "chat_template.*", "tokenizer*", "*.model"),
    *("vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
)


def folder_of(name: str, revision: str | None = None, files: Sequence[str] = SMALL_FILES) -> Path:
    """A folder with the model's files that match `files`. In the hub's cache, it is named for the commit."""
    if Path(name).is_dir():
        return Path(name)
    try:
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=[*files], ignore_patterns="*/*")
        )
    except OSError as error:
        if not _cannot_download(error):
            raise
        # What another program has left in the cache may be enough.
        with suppress(LocalEntryNotFoundError):
            folder = Path(
                snapshot_download(name, revision=revision, allow_patterns=[], local_files_only=True)
            )
            if any(path for pattern in files for path in folder.glob(pattern)):
                return folder
        raise


def _cannot_download(error: OSError) -> bool:
    """Whether nothing can be downloaded here: there is no network, or the cache cannot be written."""
    return isinstance(error, LocalEntryNotFoundError | OfflineModeIsEnabled) or bool(refused_path(error))


def folder_with_weights(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    failure = None
    for pattern in patterns:
        try:
            folder = folder_of(name, revision, [pattern])
        except OSError as error:
            if not _cannot_download(error):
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
    """Parse open_clip's `TAG`, `FILE` or `FILE+TAG`. A file's own name may hold a plus too."""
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
    found = [f"{fault} ({len(keys)}): {a_few(sorted(keys))}." for fault, keys in faults.items() if keys]
    if not found:
        return
    if any("lora" in key.lower() for key in unused):
        remedy = "Merge the LoRA into the weights, as PEFT's merge_and_unload() does, and save the result."
    elif shapes:
        remedy = "Give it the configuration that it was trained with."
    else:
        remedy = "Save the whole model and nothing else, with the configuration that it was trained with."
    raise OvduError(f"The weights of '{name}' do not fit its architecture. {' '.join(found)} {remedy}")


def refuse_other_formats(name: str, revision: str | None = None) -> None:
    """Name the format of a file, folder or hub model in which no usable checkpoint was found."""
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
    """A copy without `_orig_mod.` in its names. It lasts as long as the process, since exports read it."""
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


def load_processor(name: str, revision: str | None = None) -> Any:
    from transformers import AutoProcessor  # it takes seconds to import

    remedy = "Copy the tokenizer's and the image processor's files from the model that it was made from."
    try:
        processor = AutoProcessor.from_pretrained(name, revision=revision, trust_remote_code=False)
    except (OSError, TypeError, ValueError) as error:
        if not Path(name).is_dir() or refused_path(error):
            raise
        raise OvduError(
            f"{name} lacks its tokenizer or its image processor, or cannot load one ({detail(error)}). "
            f"{remedy}"
        ) from error
    # Without its files, transformers makes up a tokenizer that turns every prompt into the same tokens.
    tokenizer = getattr(processor, "tokenizer", None)
    if tokenizer is None or len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise OvduError(f"'{name}' lacks its tokenizer or its image processor. {remedy}")
    return processor


def save_processor(processor: Any, source: Path | None, folder: Path) -> None:
    """Copy the original files if there are any, since an older transformers may not read new ones."""
    files = (
        {path for each in _PROCESSOR_FILES for path in source.glob(each) if path.is_file()} if source else ()
    )
    if not files:
        processor.save_pretrained(folder)
    for path in files:
        shutil.copyfile(path, folder / path.name)
    if isinstance(template := processor.chat_template, str) and not any(folder.glob("chat_template.*")):
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")  # it was the tokenizer's
    if getattr(processor.image_processor, "do_image_splitting", True):
        return
    for path in folder.glob("*processor_config.json"):
        config = json.loads(path.read_bytes())
        own = config if path.name == "preprocessor_config.json" else config.get("image_processor", {})
        own["do_image_splitting"] = False
        path.write_text(json.dumps(config, indent=2))
