"""Loading CLIP and SigLIP from open_clip, and the adapter for them.

An architecture's name does not determine the preprocessing or the activation. Those come from the pretrained
tag, or from the configuration beside a file of weights.
"""

import copy
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import open_clip
import safetensors.torch
import torch
from open_clip.push_to_hf_hub import HF_SAFE_WEIGHTS_NAME, save_for_hf
from open_clip.transform import PreprocessCfg, image_transform_v2
from PIL import Image
from torch import nn

from ovdu.errors import OvduError, unknown
from ovdu.files import read_json
from ovdu.models.families import clip_in_open_clip, siglip_in_open_clip
from ovdu.models.hub import file_and_tag, folder_of, refuse_unfitting_tensors, require_tensor_files
from ovdu.models.library import Library, Order, describe, unsupported
from ovdu.models.parts import Weights
from ovdu.models.readout import TextReadout
from ovdu.models.tokens import Tokens
from ovdu.models.tower import Tower
from ovdu.progress import warn

_CONFIG = "open_clip_config.json"
_SELF_DESCRIBING = ("local-dir:", "hf-hub:")
_WITH_GELU = "+gelu"
"""After a tag, it runs the weights with GELU even if they were trained with QuickGELU, as the paper did."""
_PREPROCESSING_KEYS = ("mean", "std", "interpolation", "resize_mode")
_IGNORED_KEYS = ("quick_gelu", "hf_tokenizer_name", "patch_dropout", "timm_drop", "timm_drop_path")
"""Configurations that differ only in these still have the same tensors."""
_USUAL_FILES = (
    *("open_clip_model.safetensors", "open_clip_pytorch_model.safetensors", "open_clip_pytorch_model.bin"),
    *("open_clip_pytorch_model.pth", "model.safetensors", "pytorch_model.bin", "pytorch_model.pth"),
    "model.pth",
)
"""In the order in which open_clip takes them from a folder."""


class OpenClipLibrary(Library):
    name = "open_clip"

    def __init__(self, native: Any, architecture: str, tokenizer: Any = None) -> None:
        self._config = _read_config(architecture)
        self.native = native
        self.vision = native.visual
        self.tower = _describe(native, architecture)
        # The tag decides the activation, and the architecture's own configuration does not record it.
        self._config["quick_gelu"] = any(
            isinstance(module, open_clip.transformer.QuickGELU) for module in native.modules()
        )
        preprocessing = PreprocessCfg(**native.visual.preprocess_cfg)
        self.preprocessing = repr(preprocessing)
        size = preprocessing.size  # force_image_size changes the model, and not its configuration
        self._config["vision_cfg"]["image_size"] = (
            size if isinstance(size, int) or size[0] != size[1] else size[0]
        )
        self._transform = image_transform_v2(preprocessing, is_train=False)
        self._tokenizer = tokenizer or _load_tokenizer(architecture, self._config["text_cfg"])
        text = getattr(native, "text", native)
        head = text.text_projection
        self.readout = TextReadout(
            architecture=repr(self._config),
            tokenizer=self._tokenizer,
            encoder=native.encode_text,
            log_scale=native.logit_scale,
            blocks=text.transformer.resblocks,
            final_norm=text.ln_final,
            projection=head if isinstance(head, nn.Linear) else lambda features: features @ head,
        )

    def with_blocks(self, order: Order) -> Self:
        library = copy.copy(self)
        library.native = self._rearranged(order)
        library.vision, library.tower = library.native.visual, _describe(library.native, self.name)
        library._config = copy.deepcopy(self._config)
        vision = library._config["vision_cfg"]
        if vision.get("timm_model_name"):
            vision["timm_model_kwargs"] = {**(vision.get("timm_model_kwargs") or {}), "depth": len(order)}
        else:
            vision["layers"] = len(order)
        return library

    def preprocess(self, image: Image.Image) -> Tokens:
        return Tokens.of(self._transform(image)[None])

    def save(self, folder: Path, vision_weights: Weights, dtype: torch.dtype, exact: Collection[str]) -> None:
        save_for_hf(self.native, self._tokenizer, self._config, folder, skip_weights=True)
        state = self.native.state_dict() | dict(vision_weights)
        cast = {
            name: tensor.to(dtype) if tensor.is_floating_point() and name not in exact else tensor
            for name, tensor in state.items()
        }
        safetensors.torch.save_file(cast, folder / HF_SAFE_WEIGHTS_NAME)


def load(name: str) -> OpenClipLibrary:
    """`name` is `local-dir:FOLDER`, `hf-hub:ID`, or `ARCHITECTURE/` and then `TAG`, `FILE` or `FILE+TAG`."""
    architecture, _, weights = (name, "", "") if name.startswith(_SELF_DESCRIBING) else name.partition("/")
    _read_config(architecture)
    options = {} if name.startswith(_SELF_DESCRIBING) else _create_options(architecture, weights)
    folder = name.removeprefix("local-dir:")
    file = file_and_tag(weights)[0] if folder == name else _weights_in(Path(folder))
    require_tensor_files([file] if file else [])
    native = open_clip.create_model(architecture, require_pretrained=True, weights_only=True, **options)
    if file:
        _refuse_resized_tensors(file, native)
    return OpenClipLibrary(native, architecture)


def _load_tokenizer(architecture: str, text: dict[str, Any]) -> Any:
    """A Hugging Face tokenizer is built here, since open_clip would let it offer to run remote code."""
    if not (source := text.get("hf_tokenizer_name")):
        return open_clip.get_tokenizer(architecture)
    if architecture.startswith("local-dir:"):
        source = architecture.removeprefix("local-dir:")
    return open_clip.tokenizer.HFTokenizer(
        str(folder_of(source)),
        context_length=text.get("context_length", open_clip.tokenizer.DEFAULT_CONTEXT_LENGTH),
        tokenizer_mode=text.get("tokenizer_mode"),
        **text.get("tokenizer_kwargs", {}) | {"trust_remote_code": False},
    )


def _read_config(architecture: str) -> dict[str, Any]:
    config: dict[str, Any] | None = open_clip.get_model_config(architecture)
    if config is None:
        raise unknown("open_clip architecture", architecture, open_clip.list_models())
    if "hf_model_name" in config.get("text_cfg", {}) or "multimodal_cfg" in config:
        raise unsupported(architecture, "its text tower is not CLIP's or SigLIP's")
    return config


def _describe(native: Any, architecture: str) -> Tower:
    visual = native.visual
    if getattr(visual, "pool_type", None) == "tok" and visual.attn_pool is None:
        return describe(clip_in_open_clip, native, architecture)
    if getattr(getattr(visual, "trunk", None), "global_pool", None) == "map":
        return describe(siglip_in_open_clip, native, architecture)
    raise unsupported(architecture, "it pools neither a class token nor by an attention head")


def _create_options(architecture: str, weights: str) -> dict[str, Any]:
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
    elif file.with_name(_CONFIG).is_file():
        preprocessing, is_quick = _stated_in(file.with_name(_CONFIG), architecture)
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
    for key in sorted(stated.keys() & named.keys() - {*_IGNORED_KEYS}):
        if isinstance(stated[key], Mapping) and isinstance(named[key], Mapping):
            yield from _differences(stated[key], named[key])
        elif stated[key] != named[key]:
            yield f"{key} is {stated[key]} and not {named[key]}"


def _common_to(tags: Mapping[str, Mapping[str, Any]], architecture: str, file: Path) -> dict[str, Any]:
    """The preprocessing that all tags share. A lone file states none, and the default is often wrong."""
    known = list(map(_preprocessing, tags.values()))
    if not known:
        warn(f"No {_CONFIG} or tag gives the preprocessing of {file.name}, so it is open_clip's default.")
    elif disputed := [key for key in _PREPROCESSING_KEYS if len({str(each.get(key)) for each in known}) > 1]:
        raise OvduError(
            f"The preprocessing of {file} is unknown: the tags of {architecture} differ in "
            f"{', '.join(disputed)}. Put its {_CONFIG} beside it, or name the tag that it was trained from, "
            f"as in open_clip:{architecture}/{file}+TAG. The tags are {', '.join(tags)}."
        )
    return next(iter(known), {})


def _weights_in(folder: Path) -> Path:
    """The file that open_clip will load from a folder. Refuses a folder in which it would have to guess."""
    files = sorted(path for path in folder.iterdir() if path.suffix in (".safetensors", ".bin", ".pth"))
    usual = [folder / name for name in _USUAL_FILES if folder / name in files]
    if not usual and len({file.stem for file in files}) > 1:
        raise OvduError(
            f"{folder} holds several files of weights: {', '.join(file.name for file in files)}. Name the "
            "one to use, as in open_clip:ARCHITECTURE/FILE."
        )
    return usual[0] if usual else max(files, key=lambda file: file.suffix == ".safetensors")


def _refuse_resized_tensors(file: Path, native: nn.Module) -> None:
    """open_clip silently interpolates position embeddings of the wrong size, which changes the model."""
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
