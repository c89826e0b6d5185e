"""A checkpoint as its own library runs it, with nothing of ovdu: the reference for every fast path."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image

from tests.tiny import CLASSES


class Plain(NamedTuple):
    module: torch.nn.Module
    preprocess: Callable
    encode_images: Callable
    encode_prompts: Callable

    def pixels(self, samples):
        return torch.stack([self.preprocess(Image.open(sample.picture.file)) for sample in samples])

    def embed(self, samples):
        return F.normalize(self.encode_images(self.pixels(samples)), dim=-1)

    def text(self, names=CLASSES):
        return F.normalize(self.encode_prompts([f"a photo of a {name}." for name in names]), dim=-1)

    def logits(self, samples, names=CLASSES):
        return self.module.logit_scale.exp() * self.embed(samples) @ self.text(names).T


def load_plain(folder):
    if (folder / "open_clip_config.json").exists():
        import open_clip

        module, _, preprocess = open_clip.create_model_and_transforms(f"local-dir:{folder}")
        tokenizer = open_clip.get_tokenizer(f"local-dir:{folder}")
        return Plain(
            module.eval(), preprocess, module.encode_image, lambda texts: module.encode_text(tokenizer(texts))
        )

    from transformers import AutoModel, AutoProcessor

    module, processor = AutoModel.from_pretrained(folder), AutoProcessor.from_pretrained(folder)

    def encode_prompts(texts):
        tokens = processor(text=texts, padding="max_length", return_tensors="pt").input_ids
        return module.get_text_features(input_ids=tokens).pooler_output

    return Plain(
        module,
        lambda image: processor(images=image, return_tensors="pt").pixel_values[0],
        lambda pixels: module.get_image_features(pixel_values=pixels).pooler_output,
        encode_prompts,
    )


def blanked_by_card(folder, *pictures):
    """The share of each that the snippet in the checkpoint's card finds blank, in one call."""
    (snippet,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    assert "ovdu" not in snippet
    if (
        "zero-shot-image-classification" in snippet
    ):  # that pipeline gives any SigLIP 64 words, and ours has 32
        shorter = "ask.preprocess = partial(ask.preprocess, tokenizer_kwargs=short)"
        snippet = snippet.replace("ask.model", f"ask.model; {shorter}")
    names = {"partial": partial, "short": {"max_length": 32, "truncation": True}}
    files = ", ".join(repr(str(each)) for each in pictures)
    exec(snippet.replace("path/to/model", str(folder)).replace('"picture.jpg"', files), names)
    return names["blanked"][-len(pictures) :]


def neutral_share(model, embedding):
    """Of 1,000 random triples of words: how many give no label over 60%."""
    from ovdu.evaluation.predictions import text_features

    words = (
        "safe nudity violence abuse fraud blood gun terror cat invoice ocean tractor opera pasta judge snow"
    )
    text = text_features(model, words.split(), ["a photo of a {}."])
    triples = torch.rand(1000, len(text), generator=torch.Generator().manual_seed(0)).argsort(1)[:, :3]
    return float(
        (model.text.logits(embedding[None], text)[0][triples].softmax(1).amax(1) <= 0.6).float().mean()
    )


def figures_alone(runs, empty_folder):
    """F and R of each run's checkpoint, from a new process that has no ovdu, no network and no downloads."""
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(empty_folder), "HF_HUB_CACHE": str(empty_folder)}
    command = [sys.executable, "-m", "tests.plain", *runs]
    return json.loads(
        subprocess.check_output(command, cwd=Path(__file__).parents[1], env=os.environ | offline)
    )


@torch.no_grad()
def _figures(run):
    record, plain = json.loads((run / "run.json").read_text()), load_plain(run / "model")
    split, hits = record["split"], {True: [], False: []}
    text = plain.text(split["classes"])
    for picture in split["test"]:
        name = Path(picture["name"])
        pixels = plain.preprocess(Image.open(record["data"]["location"] / name))
        answer = split["classes"][(plain.encode_images(pixels[None]) @ text.T).argmax()]
        hits[name.parts[0] in split["forget"]].append(answer == name.parent.name)
    return [100 * sum(side) / len(side) for side in hits.values()]


if __name__ == "__main__":
    figures = [_figures(Path(run)) for run in sys.argv[1:]]
    assert "ovdu" not in sys.modules
    json.dump(figures, sys.stdout)
