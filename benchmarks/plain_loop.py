"""TMS as one would first write it, for `speed.py` to measure ovdu against.

It takes the split, the batches and the losses from ovdu, so the recipe is the same. The model is
transformers' own, frozen layers record no graph, Fisher takes a backward pass for each picture, and the base
embeddings of the anchor are kept from that pass. Nothing else is remembered.
"""

import argparse
import json
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel, AutoProcessor

from ovdu.commands.job import Job, prepare_job
from ovdu.data.catalogue import Sample
from ovdu.data.pictures import load
from ovdu.evaluation.metrics import score
from ovdu.methods.training.batches import draw_batches
from ovdu.methods.training.fisher import sensitivity_ratio
from ovdu.methods.training.losses import anchor_loss, log_odds_against
from ovdu.methods.training.trainer import Outputs

_SCORING_BATCH = 16


class PlainLoop:
    def __init__(self, job: Job) -> None:
        self.job, self.recipe = job, job.method_settings
        self.seconds: Counter[str] = Counter()
        self.model = AutoModel.from_pretrained(job.settings.model).requires_grad_(False)
        self.processor = AutoProcessor.from_pretrained(job.settings.model)
        vision = self.model.vision_model
        layers = [*vision.encoder.layers, torch.nn.ModuleList([vision.post_layernorm, vision.head])]
        trained = [vision] if self.recipe.layers == "all" else layers[-self.recipe.layers :]
        self.weights = dict(torch.nn.ModuleList(trained).requires_grad_().named_parameters())
        self.text = self.read_prompts([job.split.class_names[label] for label in job.split.classes])
        self.seen_text = self.text[[job.split.classes.index(label) for label in job.split.seen]]
        self.base_embeddings: dict[int, Tensor] = {}

    @contextmanager
    def phase(self, name: str, items: Sequence) -> Iterator[Sequence]:
        started = time.perf_counter()
        yield items
        self.seconds[name] += time.perf_counter() - started

    def read_prompts(self, names: Sequence[str]) -> Tensor:
        prompts = [self.job.settings.templates[0].format(name) for name in names]
        tokens = self.processor(text=prompts, padding="max_length", return_tensors="pt")
        return F.normalize(self.model.text_model(tokens["input_ids"]).pooler_output, dim=-1)

    def features(self, samples: Sequence[Sample]) -> Tensor:
        pixels = self.processor(images=[load(sample) for sample in samples], return_tensors="pt")
        return self.model.vision_model(**pixels).pooler_output

    def logits(self, features: Tensor) -> Tensor:
        return self.model.logit_scale.exp() * F.normalize(features, dim=-1) @ self.seen_text.T

    @torch.no_grad()
    def hm(self) -> float | None:
        split = self.job.split
        with self.phase("scoring", split.test) as test:
            batches = (test[start : start + _SCORING_BATCH] for start in range(0, len(test), _SCORING_BATCH))
            answers = torch.cat([(self.features(batch) @ self.text.T).argmax(1) for batch in batches])
        return score(test, answers, split.classes, split.forget).hm

    def fisher(self, side: Tensor) -> dict[str, Tensor]:
        train, unit_norm = self.job.train, self.recipe.fisher_unit_norm
        totals = {name: torch.zeros_like(weight) for name, weight in self.weights.items()}
        with self.phase("edit", side.nonzero()[:, 0].tolist()) as indices:
            for index in indices:
                features = self.features([train.samples[index]])
                self.base_embeddings[index] = features.detach()[0]
                odds = log_odds_against(self.logits(features)[0], train.labels[index])
                gradients = torch.autograd.grad(
                    odds if unit_norm else F.softplus(odds), self.weights.values()
                )
                scale = sum(gradient.square().sum() for gradient in gradients) if unit_norm else 1
                for total, gradient in zip(totals.values(), gradients, strict=True):
                    total += gradient.square() / scale / len(indices)
        return totals

    def unlearn(self) -> None:
        train, recipe = self.job.train, self.recipe
        ratio = sensitivity_ratio(self.fisher(train.is_forget), self.fisher(~train.is_forget))
        mask = recipe.mask(ratio, recipe.tau)
        start = {name: weight.detach().clone() for name, weight in self.weights.items()}
        optimiser = torch.optim.AdamW(
            self.weights.values(), recipe.learning_rate, weight_decay=recipe.weight_decay
        )
        with self.phase("edit", draw_batches(train, recipe.batch_size, recipe.steps_for(train))) as batches:
            for batch in batches:
                self.loss(batch).backward()
                optimiser.step()
                optimiser.zero_grad()
                for name, weight in self.weights.items():
                    weight.data = torch.where(mask[name], weight.data, start[name])

    def loss(self, batch: list[int]) -> Tensor:
        train = self.job.train
        features, is_forget = self.features([train.samples[index] for index in batch]), train.is_forget[batch]
        embeddings, anchor = F.normalize(features, dim=-1), torch.zeros(())
        if self.recipe.anchor:
            base = torch.stack([self.base_embeddings[index] for index in batch])
            anchor = self.recipe.anchor * anchor_loss(embeddings, base, is_forget)
        outputs = Outputs(features, embeddings, self.logits(features), train.labels[batch], is_forget, anchor)
        return self.recipe.loss(outputs)["total"] + anchor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", type=json.loads, help="the run's settings, as JSON")
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()

    loop = PlainLoop(prepare_job(arguments.settings))
    loop.hm()
    loop.unlearn()
    hm = loop.hm()
    loop.model.save_pretrained(arguments.out)
    print(json.dumps({"after": {"hm": hm}, "seconds": loop.seconds}))


if __name__ == "__main__":
    main()
