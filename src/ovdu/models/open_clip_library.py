"""CLIP and SigLIP from open_clip, whose SigLIP tower is a timm model."""

import copy
from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

import open_clip
import safetensors.torch
import torch
from open_clip.push_to_hf_hub import HF_SAFE_WEIGHTS_NAME, save_for_hf
from open_clip.transform import PreprocessCfg, image_transform_v2
from PIL import Image
from torch import nn

from ovdu.errors import unknown
from ovdu.models.families import clip, siglip
from ovdu.models.hub import folder_of
from ovdu.models.library import describe, unsupported
from ovdu.models.open_clip_weights import options_for, refuse_resized_tensors, weights_in
from ovdu.models.parts import Weights
from ovdu.models.readout import TextReadout
from ovdu.models.rearranging import Order, rearranged
from ovdu.models.tokens import Tokens
from ovdu.models.tower import Tower
from ovdu.models.weight_files import file_and_tag, require_tensor_files

_SELF_DESCRIBING = ("local-dir:", "hf-hub:")


class OpenClipLibrary:
    name = "open_clip"
    dtype = torch.float32

    def __init__(self, native: Any, architecture: str, tokenizer: Any = None) -> None:
        self._config = _read_config(architecture)
        self.native = native
        self.vision: nn.Module = native.visual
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

    def without_tiles(self) -> Self:
        return self

    def with_blocks(self, order: Order) -> Self:
        library = copy.copy(self)
        library.native = rearranged(self.native, self.tower.blocks_path, order)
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
    options = {} if name.startswith(_SELF_DESCRIBING) else options_for(architecture, weights)
    folder = name.removeprefix("local-dir:")
    file = file_and_tag(weights)[0] if folder == name else weights_in(Path(folder))
    require_tensor_files([file] if file else [])
    native = open_clip.create_model(architecture, require_pretrained=True, weights_only=True, **options)
    if file:
        refuse_resized_tensors(file, native)
    return OpenClipLibrary(native, architecture)


def _load_tokenizer(architecture: str, text: dict[str, Any]) -> Any:
    """One from transformers is made here: open_clip would let it offer to run the model's own code."""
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
        return describe(clip.in_open_clip, native, architecture)
    if getattr(getattr(visual, "trunk", None), "global_pool", None) == "map":
        return describe(siglip.in_open_clip, native, architecture)
    raise unsupported(architecture, "it pools neither a class token nor by an attention head")
