"""SigLIP and fixed-resolution SigLIP 2, whose pool is an attention head. In open_clip, timm holds them."""

from ovdu.models.families.names import TRANSFORMERS_BLOCK, AttentionNames, BlockNames, MlpNames, Scope
from ovdu.models.tower import Pool, Stem, Tower

_TIMM_BLOCK = BlockNames(
    lambda block, values, mask: block(values, attn_mask=mask),
    "norm1",
    AttentionNames("attn", "qkv", "qkv", "qkv", "proj"),
    MlpNames("norm2", "mlp.fc1", "mlp.act", "mlp.fc2"),
)


def transformers_stem(vision: Scope) -> Stem:
    embeddings = vision / "embeddings"
    return Stem(
        embeddings.borrowed(lambda module, pixels, _: module(pixels)),
        embeddings.linear("patch_embedding"),
        embeddings.tensor("position_embedding.weight"),
    )


def in_transformers(model: Scope) -> Tower:
    vision = model / "vision_model"
    head = vision / "head"
    pool = Pool(
        vision.norm("post_layernorm"),
        head.attention(AttentionNames("attention", "in_proj_", "in_proj_", "in_proj_", "out_proj")),
        head.mlp(TRANSFORMERS_BLOCK.mlp._replace(norm="layernorm")),
        head.tensor("probe"),
    )
    return Tower(transformers_stem(vision), vision.blocks("encoder.layers", TRANSFORMERS_BLOCK), pool)


def in_open_clip(model: Scope) -> Tower:
    trunk = model / "visual.trunk"
    stem = Stem(
        trunk.borrowed(lambda module, pixels, _: module._pos_embed(module.patch_embed(pixels))),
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
