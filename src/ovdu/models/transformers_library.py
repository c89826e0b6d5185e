"""Loading from transformers, and its contrastive models: CLIP, SigLIP and fixed-resolution SigLIP 2."""

import copy
from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText, PreTrainedConfig
from transformers.utils.hub import cached_file, extract_commit_hash

from ovdu.errors import OvduError
from ovdu.models.families import clip, generative, siglip
from ovdu.models.generative.library import GenerativeLibrary, require_editable
from ovdu.models.hub import model_file
from ovdu.models.library import Library, describe, unmerged_adapter, unsupported
from ovdu.models.parts import Weights
from ovdu.models.processor_files import load_processor, save_processor
from ovdu.models.readout import TextReadout
from ovdu.models.rearranging import Order, rearranged
from ovdu.models.tokens import Tokens

_FAMILIES = {"clip": clip.in_transformers, "siglip": siglip.in_transformers}


class TransformersLibrary:
    name = "transformers"
    dtype = torch.float32

    def __init__(self, native: Any, processor: Any, source: Path | None = None) -> None:
        self.native = native
        self.vision: nn.Module = native.vision_model
        self.tower = describe(_FAMILIES[native.config.model_type], native, native.config.model_type)
        self.preprocessing = repr(processor.image_processor)
        self._processor, self._source = processor, source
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

    def without_tiles(self) -> Self:
        return self

    def with_blocks(self, order: Order) -> Self:
        native = rearranged(self.native, self.tower.blocks_path, order)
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


def load(name: str, revision: str | None) -> tuple[Library, str | None]:
    """The model, and the hub commit that it came from."""
    config_file = cached_file(name, "config.json", revision=revision)
    revision = extract_commit_hash(config_file, None)
    options = {"revision": revision, "trust_remote_code": False}
    if talks := _talks(PreTrainedConfig.get_config_dict(name, revision=revision)[0]):
        require_editable(AutoConfig.from_pretrained(name, **options))
    if model_file(name, "adapter_config.json", revision):
        raise unmerged_adapter(name)
    processor = load_processor(name, revision)
    kind, dtype = (AutoModelForImageTextToText, "auto") if talks else (AutoModel, torch.float32)
    native, report = kind.from_pretrained(name, dtype=dtype, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise OvduError(
            f"The checkpoint '{name}' lacks {len(missing)} tensors, such as {missing[0]}, which would be "
            "random. Use a complete checkpoint, with both its towers."
        )
    return wrap(native, processor, Path(config_file).parent), revision


def wrap(native: Any, processor: Any, folder: Path | None = None) -> Library:
    """`native` may change its type. `folder` holds the files that it was loaded from."""
    if _talks(native.config.to_dict()):
        return GenerativeLibrary(native, processor, folder)
    return TransformersLibrary(native.float(), processor, folder)


def _talks(config: dict[str, Any]) -> bool:
    """Refuses a model that is of neither kind."""
    model_type = config.get("model_type", "unknown")
    if model_type not in (known := (*_FAMILIES, *generative.FAMILIES)):
        raise unsupported(model_type, f"its model type is none of {', '.join(known)}")
    if config.get("quantization_config"):
        raise OvduError(
            "This checkpoint is quantised, and an edit needs the tower's real weights. "
            "Edit the checkpoint that it was made from, and quantise the result."
        )
    return model_type in generative.FAMILIES
