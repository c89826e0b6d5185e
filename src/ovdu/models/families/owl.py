"""OWL-ViT and OWLv2: CLIP's blocks, of which detection heads read every token."""

from ovdu.models.families import clip
from ovdu.models.families.names import TRANSFORMERS_BLOCK, Scope
from ovdu.models.tower import Tower


def in_transformers(model: Scope) -> Tower:
    vision = model / model.get("base_model_prefix") / "vision_model"
    blocks = vision.blocks("encoder.layers", TRANSFORMERS_BLOCK)
    return Tower(clip.transformers_stem(vision, "pre_layernorm"), blocks, vision.norm("post_layernorm"))
