"""Untrained CLIP and SigLIP of ViT-B/16's size, or small ones, which need no download."""

from pathlib import Path
from typing import Any

import torch
import transformers

from tests import tiny

SIZES = {
    "full": {"width": 768, "layers": 12, "heads": 12, "mlp": 3072, "side": 224, "patch": 16},
    "small": tiny.DEEP | {"side": tiny.SIZE, "patch": 8},
}


def write_untrained(family: str, size: str, folder: Path) -> Path:
    """`family` is `clip` or `siglip`."""
    sizes, tokenizer = SIZES[size], tiny._tokenizer(with_start=family == "clip")
    shared = {
        "hidden_size": sizes["width"],
        "num_attention_heads": sizes["heads"],
        "intermediate_size": sizes["mlp"],
        "num_hidden_layers": sizes["layers"],
    }
    text = shared | {"vocab_size": len(tokenizer), "max_position_embeddings": tokenizer.model_max_length}
    text |= {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    vision = shared | {"image_size": sizes["side"], "patch_size": sizes["patch"]}

    def named(suffix: str) -> Any:
        return getattr(transformers, {"clip": "CLIP", "siglip": "Siglip"}[family] + suffix)

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        named("Model")(named("Config")(text_config=text, vision_config=vision)).save_pretrained(folder)
    square = dict.fromkeys(("height", "width"), sizes["side"])
    images = named("ImageProcessor")(size=square, **({"crop_size": square} if family == "clip" else {}))
    named("Processor")(images, tokenizer).save_pretrained(folder)
    return folder
