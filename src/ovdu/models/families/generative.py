"""The towers of models that answer in words, and which of their tokens reach the language model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ovdu.models.families import clip, siglip
from ovdu.models.families.names import TRANSFORMERS_BLOCK, Scope
from ovdu.models.tower import Stem, Tower


@dataclass(frozen=True)
class Tap:
    """Where the connector reads the tower."""

    depth: int
    is_normed: bool = True
    first_token: int = 0


@dataclass(frozen=True)
class Family:
    vision: str
    connector: str
    tap: Callable[[Any], Tap] = lambda config: Tap(config.vision_config.num_hidden_layers)
    reads_prompt_whole: bool = False
    """Whether every token of the prompt attends to every other."""

    def tower(self, model: Scope) -> Tower:
        vision = model / self.vision
        stem = STEMS[vision.get("config.model_type")](vision)
        return Tower(stem, vision.blocks("encoder.layers", TRANSFORMERS_BLOCK), vision.norm("post_layernorm"))


def _idefics_stem(vision: Scope) -> Stem:
    def embed(module: Any, pixels: Tensor, _: Tensor | None) -> Tensor:
        # The processor stretches every tile to the full square, so no patch is padding.
        side = module.num_patches_per_side
        return module(pixels, pixels.new_ones(len(pixels), side, side, dtype=torch.bool))  # type: ignore[no-any-return]

    plain = siglip.transformers_stem(vision)
    return Stem((vision / "embeddings").borrowed(embed), plain.patches, plain.positions)


def _llava_tap(config: Any) -> Tap:
    depths = range(config.vision_config.num_hidden_layers + 1)
    drops_class_token = config.vision_feature_select_strategy == "default"
    return Tap(depths[config.vision_feature_layer], is_normed=False, first_token=int(drops_class_token))


STEMS = {
    "clip_vision_model": clip.transformers_stem,
    "siglip_vision_model": siglip.transformers_stem,
    **dict.fromkeys(("idefics3", "idefics3_vision", "smolvlm", "smolvlm_vision"), _idefics_stem),
}

_IDEFICS = Family("model.vision_model", "model.connector")
FAMILIES = {
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "llava": Family("model.vision_tower", "model.multi_modal_projector", _llava_tap),
    "paligemma": Family("model.vision_tower", "model.multi_modal_projector", reads_prompt_whole=True),
    "gemma3": Family("model.vision_tower", "model.multi_modal_projector"),
}
