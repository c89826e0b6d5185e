"""What an open_clip architecture's name leaves open: the weights, their preprocessing and activation."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import open_clip
from torch import nn

from ovdu.errors import OvduError, unknown
from ovdu.files import read_json
from ovdu.models.weight_files import file_and_tag, refuse_unfitting_tensors
from ovdu.progress import warn

CONFIG = "open_clip_config.json"

_WITH_GELU = "+gelu"
"""After a tag: the architecture's activation, not the one that it was trained with. The paper ran CLIP so."""
_PREPROCESSING_KEYS = ("mean", "std", "interpolation", "resize_mode")
_NO_PART_OF_THE_SHAPE = ("quick_gelu", "hf_tokenizer_name", "patch_dropout", "timm_drop", "timm_drop_path")
_USUAL_FILES = (
    *("open_clip_model.safetensors", "open_clip_pytorch_model.safetensors", "open_clip_pytorch_model.bin"),
    *(
        "open_clip_pytorch_model.pth",
        "model.safetensors",
        "pytorch_model.bin",
        "pytorch_model.pth",
        "model.pth",
    ),
)
"""In the order in which open_clip takes them from a folder."""


def options_for(architecture: str, weights: str) -> dict[str, Any]:
    """The arguments of `create_model`, where `weights` is `TAG`, `FILE` or `FILE+TAG`."""
    tags = {
        tag: open_clip.get_pretrained_cfg(architecture, tag)
        for tag in open_clip.list_pretrained_tags_by_model(architecture)
    }
    file, rest = file_and_tag(weights)
    name = f"+{rest}".removesuffix(_WITH_GELU)[1:]
    if tag := open_clip.get_pretrained_cfg(architecture, name):
        preprocessing, is_quick = _preprocessing(tag), tag.get("quick_gelu", False)
    elif name or not file:
        raise OvduError(
            f"{unknown(f'tag of {architecture}', name, tags)} A weights file may stand for the tag."
        )
    elif file.with_name(CONFIG).is_file():
        preprocessing, is_quick = _stated_in(file.with_name(CONFIG), architecture)
    else:
        preprocessing, is_quick = _common_to(tags, architecture, file), False
        if not rest and f"{architecture}-quickgelu" in open_clip.list_models():
            warn(
                f"Running {file.name} with GELU. OpenAI's and MetaCLIP's weights need "
                f"{architecture}-quickgelu."
            )
    return {
        "pretrained": str(file or name),
        "force_preprocess_cfg": preprocessing,
        "force_quick_gelu": is_quick and rest == name,
    }


def _preprocessing(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: config[key] for key in _PREPROCESSING_KEYS if key in config}


def _stated_in(path: Path, architecture: str) -> tuple[dict[str, Any], bool]:
    """The preprocessing, and whether the activation is QuickGELU."""
    config = read_json(path)
    stated = config.get("model_cfg", {})
    if differences := list(_differences(stated, open_clip.get_model_config(architecture))):
        raise OvduError(
            f"{path} describes another architecture than {architecture}: {', '.join(differences)}. Give its "
            "folder as the model or, if it is not about these weights, add +TAG to the file's name."
        )
    preprocessing = config.get("preprocess_cfg", {})
    return {key: each for key, each in preprocessing.items() if key != "size"}, bool(stated.get("quick_gelu"))


def _differences(stated: Mapping[str, Any], named: Mapping[str, Any]) -> Iterator[str]:
    for key in sorted(stated.keys() & named.keys() - {*_NO_PART_OF_THE_SHAPE}):
        if isinstance(stated[key], Mapping) and isinstance(named[key], Mapping):
            yield from _differences(stated[key], named[key])
        elif stated[key] != named[key]:
            yield f"{key} is {stated[key]} and not {named[key]}"


def _common_to(tags: Mapping[str, Mapping[str, Any]], architecture: str, file: Path) -> dict[str, Any]:
    """A bare file says nothing of its preprocessing, and open_clip's default is wrong for many."""
    known = list(map(_preprocessing, tags.values()))
    if not known:
        warn(f"No {CONFIG} or tag gives the preprocessing of {file.name}, so it is open_clip's default.")
    elif disputed := [key for key in _PREPROCESSING_KEYS if len({str(each.get(key)) for each in known}) > 1]:
        raise OvduError(
            f"The preprocessing of {file} is unknown: the tags of {architecture} differ in "
            f"{', '.join(disputed)}. Put its {CONFIG} beside it, or name the tag that it was trained from, "
            f"as in open_clip:{architecture}/{file}+TAG. The tags are {', '.join(tags)}."
        )
    return next(iter(known), {})


def weights_in(folder: Path) -> Path:
    """The file that open_clip loads from a folder. Among others than the usual ones, it would guess."""
    files = sorted(path for path in folder.iterdir() if path.suffix in (".safetensors", ".bin", ".pth"))
    usual = [folder / name for name in _USUAL_FILES if folder / name in files]
    if not usual and len({file.stem for file in files}) > 1:
        raise OvduError(
            f"{folder} holds several files of weights: {', '.join(file.name for file in files)}. Name the "
            "one to use, as in open_clip:ARCHITECTURE/FILE."
        )
    return usual[0] if usual else max(files, key=lambda file: file.suffix == ".safetensors")


def refuse_resized_tensors(file: Path, native: nn.Module) -> None:
    """open_clip stretches a table of positions to fit, without a word, and the model is then another."""
    if file.suffix in (".npz", ".npy"):
        return
    own = {key.removeprefix("text."): tensor for key, tensor in native.state_dict().items()}
    stored = open_clip.factory.load_state_dict(str(file), weights_only=True)
    misshapen = [
        (key, tensor.shape, fitted.shape)
        for key, tensor in stored.items()
        if (fitted := own.get(key.removeprefix("text."))) is not None and fitted.numel() != tensor.numel()
    ]
    refuse_unfitting_tensors(str(file), misshapen=misshapen)
