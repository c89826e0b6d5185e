"""Loading any model from transformers, and the adapter for those with a text tower: CLIP, SigLIP and OWL."""

import copy
from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForImageTextToText,
    AutoModelForZeroShotObjectDetection,
)

from ovdu.errors import OvduError
from ovdu.models.families import (
    GENERATIVE_FAMILIES,
    clip_in_transformers,
    owl_in_transformers,
    siglip_in_transformers,
)
from ovdu.models.generative.library import GenerativeLibrary, require_editable
from ovdu.models.hub import (
    TRANSFORMERS_WEIGHTS,
    folder_with_weights,
    load_processor,
    refuse_unfitting_tensors,
    save_processor,
)
from ovdu.models.library import Library, Order, describe, unsupported, without_text_tower
from ovdu.models.parts import Weights
from ovdu.models.readout import BoxReadout, TextReadout
from ovdu.models.tokens import Tokens

_DETECTORS = ("owlvit", "owlv2")
_FAMILIES = {
    "clip": clip_in_transformers,
    "siglip": siglip_in_transformers,
    **dict.fromkeys(_DETECTORS, owl_in_transformers),
}


class TransformersLibrary(Library):
    def __init__(self, native: Any, processor: Any, source: Path | None = None) -> None:
        self.native = native
        is_detector = native.config.model_type in _DETECTORS
        towers = native.get_submodule(native.base_model_prefix) if is_detector else native
        self.vision = towers.vision_model
        self.tower = describe(_FAMILIES[native.config.model_type], native, native.config.model_type)
        self.preprocessing = repr(processor.image_processor)
        self._processor, self._source = processor, source
        text, config = towers.text_model, native.config.text_config
        readout = TextReadout(
            architecture=repr((text, config.num_attention_heads, config.eos_token_id)),
            tokenizer=self._tokenize,
            encoder=lambda tokens: towers.get_text_features(input_ids=tokens).pooler_output,
            log_scale=towers.logit_scale,
            blocks=text.encoder.layers,
            final_norm=text.final_layer_norm,
            projection=text.head if hasattr(text, "head") else towers.text_projection,
        )
        self.readout = BoxReadout(readout, native, processor.image_processor) if is_detector else readout

    def with_blocks(self, order: Order) -> Self:
        native = self._rearranged(order)
        native.config.vision_config.num_hidden_layers = len(order)
        return type(self)(native, self._processor, self._source)

    def preprocess(self, image: Image.Image) -> Tokens:
        return Tokens.of(self._processor.image_processor(image, return_tensors="pt").pixel_values)

    def _tokenize(self, prompts: list[str]) -> Tensor:
        # SigLIP was trained on a fixed length, and attends to the padding.
        length = self.native.config.text_config.max_position_embeddings
        tokens: Tensor = self._processor.tokenizer(
            prompts, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
        ).input_ids
        return tokens

    def save(self, folder: Path, vision_weights: Weights, dtype: torch.dtype, exact: Collection[str]) -> None:
        # The saved configuration takes its dtype from the model, whatever the state holds.
        native = self.native if dtype == torch.float32 else copy.deepcopy(self.native).to(dtype)
        edited = {name: each if name in exact else each.to(dtype) for name, each in vision_weights.items()}
        native.save_pretrained(folder, state_dict=native.state_dict() | edited)
        save_processor(self._processor, self._source, folder)


def load(name: str, commit: str | None, folder: Path, config: dict[str, Any]) -> Library:
    """`folder` holds the model's small files. Its weights are downloaded only once those pass the checks."""
    auto_class = model_class(name, config)
    is_generative = auto_class is AutoModelForImageTextToText
    if is_generative:
        require_editable(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    processor = load_processor(str(folder))
    folder = folder_with_weights(name, commit, TRANSFORMERS_WEIGHTS)
    native, report = auto_class.from_pretrained(
        folder,
        dtype="auto" if is_generative else torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # they are refused below, by name
        trust_remote_code=False,
    )
    missing = report["missing_keys"]
    if "text_model.final_layer_norm.weight" in missing and not any("vision_model" in key for key in missing):
        raise without_text_tower(name)
    refuse_unfitting_tensors(name, missing, report["unexpected_keys"], report["mismatched_keys"])
    return wrap(native, processor, folder)


def wrap(native: Any, processor: Any, folder: Path | None = None) -> Library:
    """This may change the dtype of `native` in place. `folder` holds the files that it was loaded from."""
    if native.config.model_type in GENERATIVE_FAMILIES:
        return GenerativeLibrary(native, processor, folder)
    return TransformersLibrary(native.float(), processor, folder)


def model_class(name: str, config: dict[str, Any]) -> Any:
    """The class that loads a model with this configuration. Refuses one that cannot be edited."""
    model_type = config.get("model_type", "unknown")
    if model_type.endswith("_vision_model") or "pretrained_cfg" in config:  # the latter is timm's
        raise without_text_tower(name)
    if "mm_vision_tower" in config and "vision_config" not in config:
        raise OvduError(
            f"'{name}' is a LLaVA in its authors' original format, which loads its tower from another model "
            f"({config['mm_vision_tower']}), and so would not use an edited one. Use its conversion to "
            "transformers' own LLaVA, such as those of llava-hf."
        )
    if model_type not in (known := (*_FAMILIES, *GENERATIVE_FAMILIES)):
        raise unsupported(model_type, f"its model type is none of {', '.join(known)}")
    if config.get("quantization_config") or config.get("quantization"):  # the latter is MLX's
        raise OvduError(
            "This checkpoint is quantised, and an edit needs the tower's real weights. "
            "Edit the checkpoint that it was made from, and quantise the result."
        )
    if model_type in GENERATIVE_FAMILIES:
        return AutoModelForImageTextToText
    return AutoModelForZeroShotObjectDetection if model_type in _DETECTORS else AutoModel
