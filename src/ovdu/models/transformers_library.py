"""CLIP, SigLIP and fixed-resolution SigLIP 2 from transformers."""

import copy
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import AutoModel, AutoProcessor, PreTrainedConfig
from transformers.utils.hub import cached_file, extract_commit_hash

from ovdu.errors import OvduError
from ovdu.models.families import clip, siglip
from ovdu.models.library import describe, unsupported
from ovdu.models.parts import Weights
from ovdu.models.readout import TextReadout
from ovdu.models.tokens import Tokens

_FAMILIES = {"clip": clip.in_transformers, "siglip": siglip.in_transformers}


class TransformersLibrary:
    name = "transformers"

    def __init__(self, native: Any, processor: Any) -> None:
        _require_supported(native.config.model_type)
        self.native = native
        self.vision: nn.Module = native.vision_model
        self.tower = describe(_FAMILIES[native.config.model_type], native, native.config.model_type)
        self.preprocessing = repr(processor.image_processor)
        self._processor = processor
        text, config = native.text_model, native.config.text_config
        self.readout = TextReadout(
            architecture=repr((text, config.num_attention_heads, config.eos_token_id)),
            tokenizer=self._tokenize,
            encoder=lambda tokens: native.get_text_features(input_ids=tokens).pooler_output,
            log_scale=native.logit_scale,
            blocks=text.encoder.layers,
            final_norm=text.final_layer_norm,
            projection=text.head if hasattr(text, "head") else native.text_projection,
        )

    def preprocess(self, image: Image.Image) -> Tokens:
        return Tokens.of(self._processor.image_processor(image, return_tensors="pt").pixel_values)

    def _tokenize(self, prompts: list[str]) -> Tensor:
        # SigLIP was trained on a fixed length, and attends to the padding.
        length = self.native.config.text_config.max_position_embeddings
        tokens: Tensor = self._processor.tokenizer(
            prompts, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
        ).input_ids
        return tokens

    def save(self, folder: Path, vision_weights: Weights, dtype: torch.dtype) -> None:
        # The saved configuration takes its dtype from the model, whatever the state holds.
        native = self.native if dtype == torch.float32 else copy.deepcopy(self.native).to(dtype)
        edited = {name: tensor.to(dtype) for name, tensor in vision_weights.items()}
        native.save_pretrained(folder, state_dict=native.state_dict() | edited)
        self._processor.save_pretrained(folder)


def load(name: str, revision: str | None) -> tuple[TransformersLibrary, str | None]:
    """The model, and the hub commit that it came from."""
    revision = extract_commit_hash(cached_file(name, "config.json", revision=revision), None)
    config, _ = PreTrainedConfig.get_config_dict(name, revision=revision)
    _require_supported(config.get("model_type", "unknown"))
    options = {"revision": revision, "trust_remote_code": False}
    native, report = AutoModel.from_pretrained(name, dtype=torch.float32, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise OvduError(
            f"The checkpoint '{name}' lacks {len(missing)} tensors, such as {missing[0]}, which would be "
            "random. Use a complete checkpoint, with both its towers."
        )
    return TransformersLibrary(native, load_processor(name, revision)), revision


def load_processor(name: str, revision: str | None = None) -> Any:
    return AutoProcessor.from_pretrained(name, revision=revision, trust_remote_code=False)


def _require_supported(model_type: str) -> None:
    if model_type not in _FAMILIES:
        raise unsupported(model_type, f"its model type is not {' or '.join(_FAMILIES)}")
