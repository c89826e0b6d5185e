"""A SigLIP run's checkpoint in fp16 and bf16 arithmetic, through transformers, beside fp32.

Run `python benchmarks/half_precision.py RUN`, on a run that has its `model/`.
"""

import argparse
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel, PreTrainedModel

import ovdu
from ovdu.data.catalogue import Sample
from ovdu.models.model import Model
from ovdu.models.tower import PIXELS
from ovdu.scoring.activations import activations
from ovdu.scoring.metrics import score
from ovdu.scoring.zero_shot import text_features
from ovdu.store.run import load_base_and_edit, load_split


@torch.no_grad()
def embeddings(
    checkpoint: PreTrainedModel, edited: Model, samples: Sequence[Sample], *, head_only: bool
) -> Iterator[Tensor]:
    vision = checkpoint.vision_model
    for inputs in activations(edited, samples, edited.tower.pool_depth if head_only else PIXELS, keep=False):
        batch = inputs.values.to(checkpoint.dtype)
        pooled = vision.head(vision.post_layernorm(batch)) if head_only else vision(batch).pooler_output
        yield F.normalize(pooled[0], dim=-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--every", type=int, default=1, help="take one test picture in so many")
    parser.add_argument("--head-only", action="store_true", help="take the frozen blocks' output in fp32")
    arguments = parser.parse_args()

    run = ovdu.open_run(arguments.run)
    split, (_, edited) = load_split(run), load_base_and_edit(run, None, "cpu")
    samples = split.test[:: arguments.every]
    names = [split.class_names[label] for label in split.classes]
    text = text_features(edited, names, run.settings.templates)
    answers = {}
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        checkpoint = AutoModel.from_pretrained(run.folder / "model", dtype=dtype)
        found = torch.stack(list(embeddings(checkpoint, edited, samples, head_only=arguments.head_only)))
        answers[dtype] = (found @ text.to(dtype).T).argmax(1)
        scores = score(samples, answers[dtype], split.classes, split.forget)
        print(
            f"{dtype}: F {scores.forget_accuracy:.1f}, R {scores.retain_accuracy:.1f},",
            f"{int((answers[dtype] != answers[torch.float32]).sum())} of {len(samples)} answers changed,",
            f"{int((~found.isfinite()).any(1).sum())} embeddings not finite",
            flush=True,
        )


if __name__ == "__main__":
    main()
