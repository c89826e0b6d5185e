"""CLIP, SigLIP and fixed-resolution SigLIP 2 from transformers."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import AutoModel, AutoProcessor, PreTrainedConfig
from transformers.utils.hub import cached_file, extract_commit_hash

from ovdu.errors import OvduError
from ovdu.models.library import Namer, unsupported
from ovdu.models.tower import Attention, Block, Mlp, Pool, Stem, Tower, Weights

_MODEL_TYPES = ("clip", "siglip")


class TransformersLibrary:
    name = "transformers"

    def __init__(self, native: Any, processor: Any) -> None:
        _require_supported(native.config.model_type)
        self.native = native
        self.vision: nn.Module = native.vision_model
        self.tower = _describe(native)
        self.preprocessing = repr(processor.image_processor)
        text = native.config.text_config
        self.text_architecture = repr((native.text_model, text.num_attention_heads, text.eos_token_id))
        self._processor = processor

    @property
    def text_blocks(self) -> Sequence[nn.Module]:
        return list(self.native.text_model.encoder.layers)

    @property
    def text_width(self) -> int:
        return int(self.native.config.text_config.hidden_size)

    def text_head(self) -> tuple[nn.LayerNorm, Tensor, Tensor | None]:
        text = self.native.text_model
        head = text.head if hasattr(text, "head") else self.native.text_projection
        return text.final_layer_norm, head.weight, head.bias

    def preprocess(self, image: Image.Image) -> Tensor:
        pixels: Tensor = self._processor.image_processor(image, return_tensors="pt").pixel_values
        return pixels[0]

    def tokenize(self, prompts: Sequence[str]) -> Tensor:
        # SigLIP was trained on lower case, padded to a fixed length, and attends to the padding.
        tokens: Tensor = self._processor.tokenizer(
            [prompt.lower() for prompt in prompts],
            padding="max_length",
            max_length=self.native.config.text_config.max_position_embeddings,
            truncation=True,
            return_tensors="pt",
        ).input_ids
        return tokens

    def encode_tokens(self, tokens: Tensor) -> Tensor:
        features: Tensor = self.native.get_text_features(input_ids=tokens).pooler_output
        return features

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
    if model_type not in _MODEL_TYPES:
        raise unsupported(model_type, f"its model type is not {' or '.join(_MODEL_TYPES)}")


def _describe(native: Any) -> Tower:
    name, vision = Namer(native), native.vision_model

    def mlp(norm: Any, module: Any) -> Mlp:
        return Mlp(name.norm(norm), name.linear(module.fc1), module.activation_fn, name.linear(module.fc2))

    def block(layer: Any) -> Block:
        module = layer.self_attn
        query, key, value, output = map(
            name.linear, (module.q_proj, module.k_proj, module.v_proj, module.out_proj)
        )
        attention = Attention(query, key, value, output, module.num_heads)
        return Block(name.norm(layer.layer_norm1), attention, mlp(layer.layer_norm2, layer.mlp))

    blocks = [block(layer) for layer in vision.encoder.layers]
    patches = name.linear(vision.embeddings.patch_embedding)
    positions = name(vision.embeddings.position_embedding.weight)
    final_norm = name.norm(vision.post_layernorm)
    if native.config.model_type == "clip":
        stem = Stem(
            patches, positions, name(vision.embeddings.class_embedding), name.norm(vision.pre_layrnorm)
        )
        last = blocks.pop()
        pool = Pool(
            last.norm, last.attention, last.mlp, None, final_norm, name.linear(native.visual_projection)
        )
        return Tower(stem, tuple(blocks), pool)
    if not vision.use_head:
        raise unsupported("siglip", "it has no pooling head")
    head, module = vision.head, vision.head.attention
    query, key, value = name.fused(module.in_proj_weight, module.in_proj_bias, 3)
    attention = Attention(query, key, value, name.linear(module.out_proj), module.num_heads)
    pool = Pool(final_norm, attention, mlp(head.layernorm, head.mlp), probe=name(head.probe))
    return Tower(Stem(patches, positions), tuple(blocks), pool)
