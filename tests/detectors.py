"""Small instances of OWL-ViT and OWLv2, briefly trained so that each patch scores the pattern it shows."""

import string

import numpy as np
import torch
import torch.nn.functional as F
import transformers

from tests.once import trained_once
from tests.tiny import CLASSES, DEEP, DOMAINS, SIZE, draw

KINDS = {"owlvit": "OwlViT", "owlv2": "Owlv2"}
QUERIES = [f"a photo of a {label}." for label in CLASSES]
_PATCH, _CONTEXT, _STEPS = 8, 32, 60


@trained_once
def write_detector(kind, folder):
    module, processor = _trained(kind)
    module.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def detect(folder, image, threshold=0.1):
    """The outputs and the boxes that transformers alone gives."""
    module = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    with torch.no_grad():
        outputs = module(**processor(text=[QUERIES], images=image, return_tensors="pt"))
    return outputs, processor.post_process_grounded_object_detection(outputs, threshold, [image.size[::-1]])[
        0
    ]


@torch.random.fork_rng(devices=[])
def _trained(kind):
    def part(name):
        return getattr(transformers, KINDS[kind] + name)

    torch.manual_seed(0)
    letters = [letter + end for letter in f"{string.ascii_lowercase}." for end in ("", "</w>")]
    words = ["!", *letters, "<|startoftext|>", "<|endoftext|>"]  # it pools where the largest id stands
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = transformers.CLIPTokenizer(vocabulary, [], pad_token="!", model_max_length=_CONTEXT)
    shared = {
        "hidden_size": DEEP["width"],
        "num_attention_heads": DEEP["heads"],
        "intermediate_size": DEEP["mlp"],
    }
    config = part("Config")(
        text_config=shared
        | {"num_hidden_layers": 1, "vocab_size": len(words), "max_position_embeddings": _CONTEXT},
        vision_config=shared
        | {"num_hidden_layers": DEEP["layers"], "image_size": SIZE, "patch_size": _PATCH},
        projection_dim=DEEP["width"],
    )
    images = part("ImageProcessor")(size={"height": SIZE, "width": SIZE})
    module, processor = part("ForObjectDetection")(config), part("Processor")(images, tokenizer)
    for name, layer in module.named_modules():
        if "_head" in name and isinstance(layer, torch.nn.Linear):
            torch.nn.init.normal_(layer.weight, std=2 * layer.in_features**-0.5)
    _teach(module, processor)
    return module, processor


@torch.enable_grad()
def _teach(module, processor):
    generator = np.random.default_rng(1)
    cells = [(domain, label) for domain in DOMAINS for label in CLASSES]
    wanted = torch.eye(len(CLASSES)).repeat(len(DOMAINS), 1)[:, None]
    # Each class and domain has an axis. From the scores alone, the queries would take far longer to part.
    of_classes, of_domains, _ = torch.eye(DEEP["width"]).tensor_split(
        [len(CLASSES), len(CLASSES) + len(DOMAINS)]
    )
    of_patches = wanted @ of_classes + of_domains.repeat_interleave(len(CLASSES), 0)[:, None]
    signs = torch.randn(1, DEEP["width"]).sign()  # a real class token is much the same in every picture
    tokens = processor(text=QUERIES, return_tensors="pt").input_ids
    optimiser = torch.optim.Adam(module.parameters(), 2e-3, fused=True)
    for _ in range(_STEPS):
        pixels = processor(
            images=[draw(*cell, generator) for cell in cells], return_tensors="pt"
        ).pixel_values
        grid, tower = module.image_embedder(
            torch.cat([pixels, 1.5 * torch.randn(4, 3, 1, 1).expand(-1, -1, SIZE, SIZE)])
        )
        features = grid[: len(cells)].flatten(1, 2)
        queries = module.base_model.get_text_features(input_ids=tokens).pooler_output
        logits, patches = module.class_predictor(features, queries[None])
        likeness = (
            F.cosine_similarity(queries, of_classes).mean()
            + F.cosine_similarity(patches, of_patches, -1).mean()
        )
        likeness += F.cosine_similarity(tower.pooler_output, signs).mean()
        optimiser.zero_grad()
        (F.binary_cross_entropy_with_logits(logits, wanted.expand_as(logits)) / 4 - likeness).backward()
        optimiser.step()
