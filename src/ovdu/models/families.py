"""Each family of vision towers, described by the module paths of its parts in the library's model."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ovdu.models.parts import Attention, Call, Linear, Mlp, NativeModule, Norm
from ovdu.models.tower import Block, Pool, Stem, Tower


class AttentionNames(NamedTuple):
    module: str
    query: str
    key: str
    value: str
    """Projections that are fused into one tensor have the same name."""
    output: str


class MlpNames(NamedTuple):
    norm: str
    up: str
    activation: str
    down: str


class BlockNames(NamedTuple):
    call: Call
    norm: str
    attention: AttentionNames
    mlp: MlpNames


@dataclass(frozen=True)
class Scope:
    """A submodule of `model`. Its methods build parts from relative paths, and `/` descends as in pathlib."""

    model: nn.Module
    prefix: str = ""

    def __truediv__(self, path: str) -> "Scope":
        return Scope(self.model, f"{self.prefix}{path}.")

    def get(self, path: str) -> Any:
        return attrgetter(self.prefix + path)(self.model)

    def tensor(self, path: str) -> str:
        self.model.get_parameter(self.prefix + path)
        return self.prefix + path

    def native(self, call: Call) -> NativeModule:
        return NativeModule(self.model.get_submodule(self.prefix[:-1]), self.prefix, call)

    def linear(self, path: str, share: tuple[int, int] = (0, 1)) -> Linear:
        """A path that ends in `_`, such as `in_proj_`, is no module but the start of its tensors' names."""
        weight, bias = (path + ("" if path.endswith("_") else ".") + kind for kind in ("weight", "bias"))
        return Linear(self.tensor(weight), None if self.get(bias) is None else self.tensor(bias), share)

    def norm(self, path: str) -> Norm:
        return Norm(self.tensor(f"{path}.weight"), self.tensor(f"{path}.bias"), self.get(path).eps)

    def attention(self, names: AttentionNames) -> Attention:
        inside, paths = self / names.module, (names.query, names.key, names.value)
        query, key, value = (
            inside.linear(path, (paths[:index].count(path), paths.count(path)))
            for index, path in enumerate(paths)
        )
        return Attention(query, key, value, inside.linear(names.output), inside.get("num_heads"))

    def mlp(self, names: MlpNames) -> Mlp:
        up, down = self.linear(names.up), self.linear(names.down)
        return Mlp(self.norm(names.norm), up, self.get(names.activation), down)

    def blocks(self, path: str, names: BlockNames) -> tuple[Block, ...]:
        scopes = (self / f"{path}.{index}" for index in range(len(self.get(path))))
        return tuple(
            Block(
                at.native(names.call), at.norm(names.norm), at.attention(names.attention), at.mlp(names.mlp)
            )
            for at in scopes
        )


_TRANSFORMERS_BLOCK = BlockNames(
    lambda block, values: block(values, None),
    "layer_norm1",
    AttentionNames("self_attn", "q_proj", "k_proj", "v_proj", "out_proj"),
    MlpNames("layer_norm2", "mlp.fc1", "mlp.activation_fn", "mlp.fc2"),
)


_OPEN_CLIP_BLOCK = BlockNames(
    lambda block, values: block(values),
    "ln_1",
    AttentionNames("attn", "in_proj_", "in_proj_", "in_proj_", "out_proj"),
    MlpNames("ln_2", "mlp.c_fc", "mlp.gelu", "mlp.c_proj"),
)


def _clip_stem(vision: Scope, norm: str = "pre_layrnorm") -> Stem:
    return Stem(
        vision.native(lambda module, pixels: getattr(module, norm)(module.embeddings(pixels))),
        vision.linear("embeddings.patch_embedding"),
        vision.tensor("embeddings.position_embedding.weight"),
        vision.tensor("embeddings.class_embedding"),
        vision.norm(norm),
    )


def clip_in_transformers(model: Scope) -> Tower:
    vision = model / "vision_model"
    blocks = vision.blocks("encoder.layers", _TRANSFORMERS_BLOCK)
    ends = vision.norm("post_layernorm"), model.linear("visual_projection")
    return _clip_tower(_clip_stem(vision), blocks, *ends)


def clip_in_open_clip(model: Scope) -> Tower:
    vision = model / "visual"
    stem = Stem(
        vision.native(lambda module, pixels: module._embeds(pixels)),
        vision.linear("conv1"),
        vision.tensor("positional_embedding"),
        vision.tensor("class_embedding"),
        vision.norm("ln_pre") if hasattr(vision.get("ln_pre"), "weight") else None,
    )
    blocks = vision.blocks("transformer.resblocks", _OPEN_CLIP_BLOCK)
    projection = Linear(vision.tensor("proj"), None, transposed=True)
    return _clip_tower(stem, blocks, vision.norm("ln_post"), projection)


def _clip_tower(stem: Stem, blocks: tuple[Block, ...], final_norm: Norm, projection: Linear) -> Tower:
    """The last block becomes the pool, since only its class token is read."""
    last = blocks[-1]
    return Tower(stem, blocks[:-1], Pool(last.norm, last.attention, last.mlp, None, final_norm, projection))


_TIMM_BLOCK = BlockNames(
    lambda block, values: block(values),
    "norm1",
    AttentionNames("attn", "qkv", "qkv", "qkv", "proj"),
    MlpNames("norm2", "mlp.fc1", "mlp.act", "mlp.fc2"),
)


def _siglip_stem(vision: Scope) -> Stem:
    embeddings = vision / "embeddings"
    return Stem(
        embeddings.native(lambda module, pixels: module(pixels)),
        embeddings.linear("patch_embedding"),
        embeddings.tensor("position_embedding.weight"),
    )


def siglip_in_transformers(model: Scope) -> Tower:
    vision = model / "vision_model"
    head = vision / "head"
    pool = Pool(
        vision.norm("post_layernorm"),
        head.attention(AttentionNames("attention", "in_proj_", "in_proj_", "in_proj_", "out_proj")),
        head.mlp(_TRANSFORMERS_BLOCK.mlp._replace(norm="layernorm")),
        head.tensor("probe"),
    )
    return Tower(_siglip_stem(vision), vision.blocks("encoder.layers", _TRANSFORMERS_BLOCK), pool)


def siglip_in_open_clip(model: Scope) -> Tower:
    trunk = model / "visual.trunk"
    stem = Stem(
        trunk.native(lambda module, pixels: module._pos_embed(module.patch_embed(pixels))),
        trunk.linear("patch_embed.proj"),
        trunk.tensor("pos_embed"),
    )
    pool = Pool(
        trunk.norm("norm"),
        trunk.attention(AttentionNames("attn_pool", "q", "kv", "kv", "proj")),
        (trunk / "attn_pool").mlp(_TIMM_BLOCK.mlp._replace(norm="norm")),
        trunk.tensor("attn_pool.latent"),
    )
    return Tower(stem, trunk.blocks("blocks", _TIMM_BLOCK), pool)


def owl_in_transformers(model: Scope) -> Tower:
    """OWL-ViT and OWLv2 have CLIP's blocks, but their detection heads read every token."""
    vision = model / model.get("base_model_prefix") / "vision_model"
    blocks = vision.blocks("encoder.layers", _TRANSFORMERS_BLOCK)
    return Tower(_clip_stem(vision, "pre_layernorm"), blocks, vision.norm("post_layernorm"))


@dataclass(frozen=True)
class Tap:
    """Where a generative VLM's connector reads the tower."""

    depth: int
    is_normed: bool = True
    first_token: int = 0


@dataclass(frozen=True)
class Family:
    """A family of generative VLMs: the paths of its tower and its connector."""

    vision: str
    connector: str
    tap: Callable[[Any], Tap] = lambda config: Tap(config.vision_config.num_hidden_layers)
    is_prefix_lm: bool = False
    """Whether attention within the prompt is bidirectional."""

    def tower(self, model: Scope) -> Tower:
        vision = model / self.vision
        stem = STEMS[vision.get("config.model_type")](vision)
        return Tower(
            stem, vision.blocks("encoder.layers", _TRANSFORMERS_BLOCK), vision.norm("post_layernorm")
        )


def _idefics_stem(vision: Scope) -> Stem:
    def embed(module: Any, pixels: Tensor) -> Tensor:
        # The processor stretches every tile to the full square, so no patch is padding.
        side = module.num_patches_per_side
        return module(pixels, pixels.new_ones(len(pixels), side, side, dtype=torch.bool))  # type: ignore[no-any-return]

    plain = _siglip_stem(vision)
    return Stem((vision / "embeddings").native(embed), plain.patches, plain.positions)


def _llava_tap(config: Any) -> Tap:
    depths = range(config.vision_config.num_hidden_layers + 1)
    drops_class_token = config.vision_feature_select_strategy == "default"
    return Tap(depths[config.vision_feature_layer], is_normed=False, first_token=int(drops_class_token))


STEMS = {
    "clip_vision_model": _clip_stem,
    "siglip_vision_model": _siglip_stem,
    **dict.fromkeys(("idefics3", "idefics3_vision", "smolvlm", "smolvlm_vision"), _idefics_stem),
}

_IDEFICS = Family("model.vision_model", "model.connector")
GENERATIVE_FAMILIES = {
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "llava": Family("model.vision_tower", "model.multi_modal_projector", _llava_tap),
    "paligemma": Family("model.vision_tower", "model.multi_modal_projector", is_prefix_lm=True),
    "gemma3": Family("model.vision_tower", "model.multi_modal_projector"),
}
