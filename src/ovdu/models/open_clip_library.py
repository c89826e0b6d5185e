"""CLIP and SigLIP from open_clip, whose SigLIP tower is a timm model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import open_clip
import safetensors.torch
import torch
from open_clip.push_to_hf_hub import HF_SAFE_WEIGHTS_NAME, save_for_hf
from open_clip.transform import PreprocessCfg, image_transform_v2
from PIL import Image
from torch import Tensor, nn

from ovdu.errors import OvduError, unknown
from ovdu.models.library import Namer, unsupported
from ovdu.models.tower import Attention, Block, Linear, Mlp, Pool, Stem, Tower, Weights
from ovdu.progress import warn

_SELF_DESCRIBING = ("local-dir:", "hf-hub:")
_PREPROCESSING_KEYS = ("mean", "std", "interpolation", "resize_mode")


class OpenClipLibrary:
    name = "open_clip"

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
        self.text_architecture = repr(self._config)
        self._transform = image_transform_v2(preprocessing, is_train=False)
        self._tokenizer = tokenizer or open_clip.get_tokenizer(architecture)
        self._text = getattr(native, "text", native)

    @property
    def text_blocks(self) -> Sequence[nn.Module]:
        return list(self._text.transformer.resblocks)

    @property
    def text_width(self) -> int:
        return int(self._text.transformer.width)

    def text_head(self) -> tuple[nn.LayerNorm, Tensor, Tensor | None]:
        head = self._text.text_projection
        if isinstance(head, nn.Linear):
            return self._text.ln_final, head.weight, head.bias
        return self._text.ln_final, head.T, None

    def preprocess(self, image: Image.Image) -> Tensor:
        pixels: Tensor = self._transform(image)
        return pixels

    def tokenize(self, prompts: Sequence[str]) -> Tensor:
        tokens: Tensor = self._tokenizer([prompt.lower() for prompt in prompts])
        return tokens

    def encode_tokens(self, tokens: Tensor) -> Tensor:
        features: Tensor = self.native.encode_text(tokens)
        return features

    def save(self, folder: Path, vision_weights: Weights, dtype: torch.dtype) -> None:
        save_for_hf(self.native, self._tokenizer, self._config, folder, skip_weights=True)
        state = self.native.state_dict() | dict(vision_weights)
        cast = {
            name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in state.items()
        }
        safetensors.torch.save_file(cast, folder / HF_SAFE_WEIGHTS_NAME)


def load(name: str) -> OpenClipLibrary:
    """`name` is `ARCHITECTURE/TAG`, `ARCHITECTURE/FILE`, `local-dir:FOLDER` or `hf-hub:ID`."""
    architecture, _, weights = (name, "", "") if name.startswith(_SELF_DESCRIBING) else name.partition("/")
    _read_config(architecture)
    options = {} if name.startswith(_SELF_DESCRIBING) else _options_for(architecture, weights)
    native = open_clip.create_model(architecture, require_pretrained=True, weights_only=True, **options)
    return OpenClipLibrary(native, architecture)


def _read_config(architecture: str) -> dict[str, Any]:
    config: dict[str, Any] | None = open_clip.get_model_config(architecture)
    if config is None:
        raise unknown("open_clip architecture", architecture, open_clip.list_models())
    if "hf_model_name" in config.get("text_cfg", {}) or "multimodal_cfg" in config:
        raise unsupported(architecture, "its text tower is not CLIP's or SigLIP's")
    return config


def _options_for(architecture: str, weights: str) -> dict[str, Any]:
    tags = open_clip.list_pretrained_tags_by_model(architecture)
    if tag := open_clip.get_pretrained_cfg(architecture, weights):
        return {"pretrained": weights, "force_quick_gelu": tag.get("quick_gelu", False)}
    if not Path(weights).is_file():
        hint = unknown(f"tag of {architecture}", weights, tags)
        raise OvduError(f"{hint} A weights file may stand for the tag.")
    # A bare file says nothing of its preprocessing, and open_clip's default is wrong for SigLIP.
    known = [open_clip.get_pretrained_cfg(architecture, name) for name in tags]
    preprocessing = {key: known[0][key] for key in _PREPROCESSING_KEYS} if known else {}
    if f"{architecture}-quickgelu" in open_clip.list_models():
        warn(f"Running {weights} with GELU. OpenAI's and MetaCLIP's weights need {architecture}-quickgelu.")
    return {"pretrained": weights, "force_preprocess_cfg": preprocessing}


def _describe(native: Any, architecture: str) -> Tower:
    visual = native.visual
    if getattr(visual, "pool_type", None) == "tok" and visual.attn_pool is None:
        describe = _describe_clip
    elif getattr(getattr(visual, "trunk", None), "global_pool", None) == "map":
        describe = _describe_siglip
    else:
        raise unsupported(architecture, "it pools neither a class token nor by an attention head")
    try:
        return describe(visual, Namer(native))
    except (AttributeError, KeyError) as error:
        raise unsupported(architecture, f"its layers differ from CLIP's and SigLIP's ({error})") from error


def _describe_clip(visual: Any, name: Namer) -> Tower:
    def block(layer: Any) -> Block:
        query, key, value = name.fused(layer.attn.in_proj_weight, layer.attn.in_proj_bias, 3)
        attention = Attention(query, key, value, name.linear(layer.attn.out_proj), layer.attn.num_heads)
        mlp = Mlp(
            name.norm(layer.ln_2), name.linear(layer.mlp.c_fc), layer.mlp.gelu, name.linear(layer.mlp.c_proj)
        )
        return Block(name.norm(layer.ln_1), attention, mlp)

    *blocks, last = map(block, visual.transformer.resblocks)
    first_norm = None if isinstance(visual.ln_pre, nn.Identity) else name.norm(visual.ln_pre)
    stem = Stem(
        name.linear(visual.conv1), name(visual.positional_embedding), name(visual.class_embedding), first_norm
    )
    projection = Linear(name(visual.proj), None, transposed=True)
    return Tower(
        stem,
        tuple(blocks),
        Pool(last.norm, last.attention, last.mlp, None, name.norm(visual.ln_post), projection),
    )


def _describe_siglip(visual: Any, name: Namer) -> Tower:
    def mlp(norm: Any, module: Any) -> Mlp:
        return Mlp(name.norm(norm), name.linear(module.fc1), module.act, name.linear(module.fc2))

    def block(layer: Any) -> Block:
        query, key, value = name.fused(layer.attn.qkv.weight, layer.attn.qkv.bias, 3)
        attention = Attention(query, key, value, name.linear(layer.attn.proj), layer.attn.num_heads)
        return Block(name.norm(layer.norm1), attention, mlp(layer.norm2, layer.mlp))

    trunk, head = visual.trunk, visual.trunk.attn_pool
    key, value = name.fused(head.kv.weight, head.kv.bias, 2)
    attention = Attention(name.linear(head.q), key, value, name.linear(head.proj), head.num_heads)
    pool = Pool(name.norm(trunk.norm), attention, mlp(head.norm, head.mlp), probe=name(head.latent))
    stem = Stem(name.linear(trunk.patch_embed.proj), name(trunk.pos_embed))
    return Tower(stem, tuple(map(block, trunk.blocks)), pool)
