"""Small instances of the real architectures, briefly trained so that they recognise small drawn pictures.

A picture's class is the direction or form of its pattern, and its domain is the pair of colours.
"""

import json
import string
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from tests.once import trained_once

DOMAINS = ("ink", "neon", "sand")
CLASSES = ("bars", "checks", "dots", "rungs")
KINDS = ("siglip", "clip", "open_clip", "open_clip_siglip")
SIZE = 32
RECIPE = {"layers": 1, "steps": 24, "learning_rate": 3e-3, "batch_size": 32, "anchor": 30, "token_noise": 0}
"""Training settings under which the tiny models forget, whatever the defaults are."""
TMS = {"method": "tms", **RECIPE, "cap_each": False, "averaged_share": 0, "edit_scale": 1}

_COLOURS = {
    "ink": ((20, 20, 20), (235, 235, 235)),
    "neon": ((20, 20, 160), (240, 60, 200)),
    "sand": ((110, 70, 20), (230, 200, 90)),
}
_PATCH, _CONTEXT = 8, 32
SMALL = {"width": 32, "layers": 3, "heads": 2, "mlp": 512}
DEEP = {"width": 64, "layers": 6, "heads": 8, "mlp": 256}
"""Large enough for a token gate."""
_STEPS = 50


def draw(domain, label, generator):
    rows, columns = np.indices((SIZE, SIZE)) // 2 % 2
    pattern = {"bars": columns, "rungs": rows, "checks": rows ^ columns, "dots": rows & columns}[label]
    dark, light = (np.array(colour) + generator.normal(0, 12, 3) for colour in _COLOURS[domain])
    pixels = np.where(pattern[..., None], light, dark) + generator.normal(0, 14, (SIZE, SIZE, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_data(folder, per_cell=16, seed=0, domains=DOMAINS, classes=CLASSES):
    generator = np.random.default_rng(seed)
    for domain in domains:
        for label in classes:
            (folder / domain / label).mkdir(parents=True)
            for index in range(per_cell):
                draw(domain, label, generator).save(folder / domain / label / f"{index:03}.png")
    return folder


def write_model(kind, folder, size=SMALL):
    """Save a trained tiny model of `kind` in its library's own format."""
    if kind == "open_clip_siglip":
        _register_timm_siglip(size)  # another worker may be the one that trains it
    return _write_trained(kind, folder, size)


@trained_once
def _write_trained(kind, folder, size):
    folder.mkdir(parents=True, exist_ok=True)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        (_write_open_clip if kind.startswith("open_clip") else _write_transformers)(kind, folder, size)
    return folder


def _tokenizer(with_start):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    words = ["<unk>", "<s>", "a", "photo", "of", "the", ".", *CLASSES]
    letters = [*string.ascii_lowercase[1:], *(f"##{letter}" for letter in string.ascii_lowercase)]
    vocabulary = {word: index for index, word in enumerate([*words, *letters, "</s>"])}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>" if with_start else "$A </s>",
        special_tokens=[(token, vocabulary[token]) for token in ("<s>", "</s>")],
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        model_max_length=_CONTEXT,
        model_input_names=["input_ids"],
    )


def _write_transformers(kind, folder, size):
    import transformers

    tokenizer = _tokenizer(with_start=kind == "clip")
    shared = {"hidden_size": size["width"], "num_attention_heads": size["heads"]}
    vision = shared | {
        "num_hidden_layers": size["layers"],
        "intermediate_size": size["mlp"],
        "image_size": SIZE,
        "patch_size": _PATCH,
    }
    text = shared | {
        "num_hidden_layers": 2,
        "intermediate_size": 64,
        "vocab_size": len(tokenizer),
        "max_position_embeddings": _CONTEXT,
        **{f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")},
    }
    if kind == "clip":
        config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=size["width"])
        images = transformers.CLIPImageProcessor(size={"shortest_edge": SIZE}, crop_size=SIZE)
        model, processor = transformers.CLIPModel(config), transformers.CLIPProcessor(images, tokenizer)
    else:
        config = transformers.SiglipConfig(text_config=text, vision_config=vision)
        images = transformers.SiglipImageProcessor(size={"height": SIZE, "width": SIZE})
        model, processor = transformers.SiglipModel(config), transformers.SiglipProcessor(images, tokenizer)
    tokens = tokenizer(_prompts(), padding="max_length", return_tensors="pt").input_ids
    _teach(
        model,
        lambda image: images(image, return_tensors="pt").pixel_values[0],
        lambda pixels: model.get_image_features(pixel_values=pixels).pooler_output,
        lambda: model.get_text_features(input_ids=tokens).pooler_output,
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def _write_open_clip(kind, folder, size):
    import open_clip
    import safetensors.torch

    tokenizer = _tokenizer(with_start=kind == "open_clip")
    tokenizer.save_pretrained(folder)
    text = {
        "context_length": _CONTEXT,
        "vocab_size": len(tokenizer),
        "width": size["width"],
        "heads": size["heads"],
        "layers": 2,
        "hf_tokenizer_name": "tiny",
    }
    if kind == "open_clip":
        vision = {
            "layers": size["layers"],
            "width": size["width"],
            "head_width": size["width"] // size["heads"],
            "patch_size": _PATCH,
            "mlp_ratio": size["mlp"] / size["width"],
        }
        config = {"quick_gelu": True}
    else:
        vision = {"timm_model_name": _timm_name(size), "timm_pool": "map", "timm_proj": "none"}
        text |= {"no_causal_mask": True, "proj_bias": True, "pool_type": "last"}
        config = {"custom_text": True, "init_logit_bias": -10}
    config |= {"embed_dim": size["width"], "vision_cfg": vision | {"image_size": SIZE}, "text_cfg": text}
    preprocessing = {"mean": [0.5] * 3, "std": [0.5] * 3, "resize_mode": "squash"}
    Path(folder, "open_clip_config.json").write_text(
        json.dumps({"model_cfg": config, "preprocess_cfg": preprocessing})
    )
    model, _, preprocess = open_clip.create_model_and_transforms(f"local-dir:{folder}")
    tokens = open_clip.get_tokenizer(f"local-dir:{folder}")(_prompts())
    _teach(model, preprocess, model.encode_image, lambda: model.encode_text(tokens))
    safetensors.torch.save_file(model.state_dict(), folder / "open_clip_model.safetensors")


def _timm_name(size):
    return f"vit_small_test_siglip_{size['layers']}"


def _register_timm_siglip(size):
    """timm has no SigLIP this small. The registered one exists in this process only."""
    from timm.models import register_model
    from timm.models.vision_transformer import vit_base_patch16_siglip_224

    def vit_small_test_siglip(pretrained=False, **options):
        sizes = {
            "img_size": SIZE,
            "patch_size": _PATCH,
            "embed_dim": size["width"],
            "depth": size["layers"],
            "num_heads": size["heads"],
        }
        return vit_base_patch16_siglip_224(
            False, **sizes | options | {"mlp_ratio": size["mlp"] / size["width"]}
        )

    vit_small_test_siglip.__name__ = _timm_name(size)
    register_model(vit_small_test_siglip)


def _prompts():
    return [f"a photo of a {label}." for label in CLASSES]


@torch.enable_grad()  # the first test to ask for a model may have turned gradients off
def _teach(model, preprocess, encode_images, encode_prompts):
    """Give the embeddings a real model's geometry, which training to certainty on the classes would not.

    Pictures and prompts lie in cones of their own, a picture's domain takes more of its embedding than its
    class does, and the right label wins by a few logits only.
    """
    generator = np.random.default_rng(1)
    cells = [(domain, label) for domain in DOMAINS for label in CLASSES]
    axis = dict(
        zip(("picture", "prompt", *DOMAINS, *CLASSES), torch.eye(encode_prompts().shape[1]), strict=False)
    )
    of_pictures = torch.stack(
        [2 * axis["picture"] + 3 * axis[domain] + 1.5 * axis[label] for domain, label in cells]
    )
    of_prompts = torch.stack([axis["prompt"] + axis[label] for label in CLASSES])
    optimiser = torch.optim.Adam(model.parameters(), 2e-3, fused=True)
    for _ in range(_STEPS):
        pixels = torch.stack([preprocess(draw(domain, label, generator)) for domain, label in cells])
        likeness = (
            F.cosine_similarity(encode_images(pixels), of_pictures).mean()
            + F.cosine_similarity(encode_prompts(), of_prompts).mean()
        )
        optimiser.zero_grad()
        (-likeness).backward()
        optimiser.step()
    model.logit_scale.data.fill_(np.log(10))
