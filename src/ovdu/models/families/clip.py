"""CLIP, whose last block is the pool: only its class token is read."""

from ovdu.models.families.names import TRANSFORMERS_BLOCK, AttentionNames, BlockNames, MlpNames, Scope
from ovdu.models.parts import Linear, Norm
from ovdu.models.tower import Block, Pool, Stem, Tower

_OPEN_CLIP_BLOCK = BlockNames(
    lambda block, values, mask: block(values, attn_mask=mask),
    "ln_1",
    AttentionNames("attn", "in_proj_", "in_proj_", "in_proj_", "out_proj"),
    MlpNames("ln_2", "mlp.c_fc", "mlp.gelu", "mlp.c_proj"),
)


def transformers_stem(vision: Scope, norm: str = "pre_layrnorm") -> Stem:
    return Stem(
        vision.borrowed(lambda module, pixels, _: getattr(module, norm)(module.embeddings(pixels))),
        vision.linear("embeddings.patch_embedding"),
        vision.tensor("embeddings.position_embedding.weight"),
        vision.tensor("embeddings.class_embedding"),
        vision.norm(norm),
    )


def in_transformers(model: Scope) -> Tower:
    vision = model / "vision_model"
    blocks = vision.blocks("encoder.layers", TRANSFORMERS_BLOCK)
    ends = vision.norm("post_layernorm"), model.linear("visual_projection")
    return _tower(transformers_stem(vision), blocks, *ends)


def in_open_clip(model: Scope) -> Tower:
    vision = model / "visual"
    stem = Stem(
        vision.borrowed(lambda module, pixels, _: module._embeds(pixels)),
        vision.linear("conv1"),
        vision.tensor("positional_embedding"),
        vision.tensor("class_embedding"),
        vision.norm("ln_pre") if hasattr(vision.get("ln_pre"), "weight") else None,
    )
    blocks = vision.blocks("transformer.resblocks", _OPEN_CLIP_BLOCK)
    return _tower(stem, blocks, vision.norm("ln_post"), Linear(vision.tensor("proj"), None, transposed=True))


def _tower(stem: Stem, blocks: tuple[Block, ...], final_norm: Norm, projection: Linear) -> Tower:
    last = blocks[-1]
    return Tower(stem, blocks[:-1], Pool(last.norm, last.attention, last.mlp, None, final_norm, projection))
