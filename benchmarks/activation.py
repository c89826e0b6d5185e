"""Did the paper run OpenAI's weights with their own QuickGELU, or with GELU?

python -m benchmarks.activation data/imagenet data/cifar100 > results/activation.csv

Both read the same pictures, so the difference is known far better than either accuracy.
"""

import argparse
import csv
import sys

import torch
from scipy.stats import binomtest

from ovdu.config import DEFAULT_TEMPLATE
from ovdu.evaluation.comparison import GeneralSet, draw_general
from ovdu.evaluation.embedding import embed_with_each
from ovdu.evaluation.predictions import Encoded, answer
from ovdu.models.loading import load_checkpoint
from ovdu.models.model import Model


def is_right(model: Model, general: GeneralSet) -> torch.Tensor:
    (embeddings,) = embed_with_each([model], general.samples)
    labels = answer(
        Encoded(model, general.samples, embeddings), general.class_names, [DEFAULT_TEMPLATE]
    ).labels
    return labels == torch.tensor([general.classes.index(sample.label) for sample in general.samples])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    arguments = parser.parse_args()
    models = [load_checkpoint(f"open_clip:ViT-B-16/{tag}") for tag in ("openai", "openai+gelu")]
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["data", "pictures", "quick_gelu", "gelu", "quick_gelu_alone", "gelu_alone", "p"])
    for location in arguments.data:
        general = draw_general(location, most=1000)
        quick, plain = (is_right(model, general) for model in models)
        gained, lost = int((quick & ~plain).sum()), int((plain & ~quick).sum())
        accuracies = (f"{100 * right.float().mean():.1f}" for right in (quick, plain))
        chance = binomtest(gained, gained + lost).pvalue
        table.writerow([location, len(quick), *accuracies, gained, lost, f"{chance:.3f}"])
        sys.stdout.flush()


if __name__ == "__main__":
    main()
