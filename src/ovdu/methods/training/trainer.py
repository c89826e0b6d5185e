"""The one training loop, over the last layers of the tower."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ovdu.config import MethodSettings
from ovdu.errors import OvduError
from ovdu.methods.examples import Examples
from ovdu.methods.training.batches import draw_batches
from ovdu.methods.training.losses import anchor_loss
from ovdu.methods.training.prefixes import Prefixes
from ovdu.models.devices import explaining_memory, send
from ovdu.models.edit import Edit
from ovdu.models.model import Model
from ovdu.models.tokens import Tokens
from ovdu.models.tower import PIXELS, Pooled
from ovdu.progress import track

Terms = dict[str, Tensor]
"""Named scalar losses. Training minimises `total`, and records them all."""

MEMORY_REMEDY = (
    "Lower micro_batch (--set micro_batch=2), which leaves the gradient as it is, or lower layers."
)
_STEPS_BETWEEN_CHECKS = 16


class TrainSettings(MethodSettings):
    paper_preset: ClassVar[Mapping[str, Any]] = {
        "layers": "all",
        "learning_rate": 1e-5,
        "batch_size": 64,
        "epochs": 10,
        "anchor": 0,
    }

    layers: PositiveInt | Literal["all"] = 1
    """How many of the last layers train. The last is SigLIP's pooling head, or CLIP's last block."""
    learning_rate: float = Field(2e-3, gt=0)
    weight_decay: float = Field(1e-2, ge=0)
    batch_size: int = Field(24, ge=6)
    steps: PositiveInt = 48
    epochs: PositiveInt | None = None
    """If set, it decides the number of steps."""
    anchor: float = Field(30, ge=0)
    """The weight that holds retained embeddings at the base model's."""
    micro_batch: PositiveInt = 8
    """Pictures whose activations are held at once. It bounds memory and leaves the gradient as it is."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the forward pass in training, over fp32 weights. `auto` is bfloat16 on CUDA alone."""

    def steps_for(self, train: Examples) -> int:
        return self.epochs * math.ceil(len(train) / self.batch_size) if self.epochs else self.steps


@dataclass(frozen=True)
class Outputs:
    """One batch through the model that is being trained."""

    features: Tensor
    """(pictures, width), before the projection."""
    embeddings: Tensor
    """Unit vectors."""
    logits: Tensor
    """(pictures, seen classes)."""
    labels: Tensor
    is_forget: Tensor
    anchor: Tensor
    """The anchor loss, already weighted."""


class Trainer:
    """Batches of `train`, run through the trainable layers from a prefix that is computed once."""

    def __init__(self, model: Model, train: Examples, settings: TrainSettings) -> None:
        self.model, self.train, self.settings = model, train, settings
        self.depth = first_trained_depth(model, settings.layers)
        self.names = model.tower.names(self.depth)
        self.text = train.text_features(model)
        self._samples = (*train.samples, *train.keep)
        self.prefixes = Prefixes(model, self._samples, self.depth)
        self.batches = draw_batches(train, settings.batch_size, settings.steps_for(train))
        if settings.anchor and train.keep:
            count = min(len(train.keep), settings.batch_size // 4)
            for step, batch in enumerate(self.batches):
                batch += [len(train) + (step * count + offset) % len(train.keep) for offset in range(count)]
        self._base_embeddings: dict[int, Tensor] = {}

    def trainable_copies(self) -> dict[str, Tensor]:
        return {name: self.model.weights[name].clone().requires_grad_() for name in self.names}

    def forward(
        self, model: Model, batch: list[int], inputs: Tokens | None = None, text: Tensor | None = None
    ) -> Outputs:
        """`inputs` and `text` stand in for the batch's prefixes and the base model's text features."""
        pooled = self._pool(model, self.prefixes[batch] if inputs is None else inputs)
        embeddings = F.normalize(pooled.embedding, dim=-1)
        labelled = [index for index in batch if index < len(self.train)]
        count = len(labelled)
        is_forget = send(self.train.is_forget[labelled], model.device)
        anchor = embeddings.new_zeros(())
        if self.settings.anchor:
            base = torch.stack([self._base_embeddings[index] for index in batch])
            anchor = self.settings.anchor * anchor_loss(
                embeddings, base, F.pad(is_forget, (0, len(batch) - count))
            )
        return Outputs(
            features=pooled.feature[:count],
            embeddings=embeddings[:count],
            logits=model.readout.logits(pooled.embedding[:count], self.text if text is None else text),
            labels=send(self.train.labels[labelled], model.device),
            is_forget=is_forget,
            anchor=anchor,
        )

    def _pool(self, model: Model, inputs: Tokens) -> Pooled:
        with self._autocast():
            if self.depth == model.tower.pool_depth or len(inputs) <= self.settings.micro_batch:
                return model.forward(inputs, self.depth)
            # The loss sees the whole batch, and the backward pass recomputes one chunk at a time.
            *early, last = inputs.split(self.settings.micro_batch)
            chunks = [checkpoint(model.forward, chunk, self.depth, use_reentrant=False) for chunk in early]
            chunks.append(model.forward(last, self.depth))
        return Pooled(*map(torch.cat, zip(*chunks, strict=True)))

    def _autocast(self) -> AbstractContextManager[Any]:
        device, precision = self.model.device.type, self.settings.precision
        automatic = (
            precision == "auto"
            and device == "cuda"
            and torch.cuda.is_bf16_supported(including_emulation=False)
        )
        return torch.autocast(device, torch.bfloat16, enabled=automatic or precision == "bfloat16")

    def prepare(self) -> None:
        """Compute what the batches need of the base model."""
        used = sorted(set(chain.from_iterable(self.batches)))
        self.prefixes.prepare(used)
        if self.settings.anchor and not self._base_embeddings:
            with torch.no_grad():
                self._base_embeddings = {
                    index: self.model.forward(self.prefixes[[index]], self.depth).embedding[0]
                    for index in used
                }

    def run(self, step: Callable[[list[int]], Terms]) -> dict[str, list[float]]:
        """Call `step`, which updates the weights, on each batch. Returns the curve of each term."""
        curves: dict[str, list[float]] = {}
        unread: list[Terms] = []
        with explaining_memory(MEMORY_REMEDY), torch.enable_grad():
            self.prepare()
            for number, batch in enumerate(track(self.batches, "Training"), 1):
                unread.append({name: value.detach() for name, value in step(batch).items()})
                # Reading a value makes the host wait for the GPU, so it is done only now and then.
                if (
                    number % _STEPS_BETWEEN_CHECKS == 0
                    or number == len(self.batches)
                    or self.model.device.type == "cpu"
                ):
                    _record(unread, curves)
                    unread.clear()
        return curves

    def minimise(self, loss: Callable[[Outputs], Terms], mask: Mapping[str, Tensor] | None = None) -> Edit:
        """AdamW on `loss` and the anchor. Weights outside `mask` keep their bits, weight decay included."""
        weights = self.trainable_copies()
        model = self.model.with_weights(weights)
        optimiser = torch.optim.AdamW(
            weights.values(), self.settings.learning_rate, weight_decay=self.settings.weight_decay, fused=True
        )

        def step(batch: list[int]) -> Terms:
            outputs = self.forward(model, batch)
            terms = loss(outputs)
            if self.settings.anchor:
                terms |= {"anchor": outputs.anchor, "total": terms["total"] + outputs.anchor}
            terms["total"].backward()
            optimiser.step()
            optimiser.zero_grad()
            for name, allowed in (mask or {}).items():
                weight = weights[name].detach()
                torch.where(allowed, weight, self.model.weights[name], out=weight)
            return terms

        return Edit(weights, {"curves": self.run(step)})


def fine_tune(
    model: Model, train: Examples, settings: TrainSettings, loss: Callable[[Outputs], Terms]
) -> Edit:
    """Train the last layers to minimise the `total` that `loss` returns, with the anchor added."""
    return Trainer(model, train, settings).minimise(loss)


def first_trained_depth(model: Model, layers: int | Literal["all"]) -> int:
    most = model.tower.pool_depth + 1
    if layers == "all":
        return PIXELS
    if layers > most:
        raise OvduError(f"layers is {layers}, and this model has {most}. Lower it, or give layers=all.")
    return most - layers


def _record(steps: list[Terms], curves: dict[str, list[float]]) -> None:
    for terms in steps:
        for name, value in terms.items():
            curve = curves.setdefault(name, [])
            curve.append(float(value))
            if not math.isfinite(curve[-1]):
                raise OvduError(
                    f"The loss '{name}' became {curve[-1]} at step {len(curve)}, so nothing was saved. "
                    "Lower the learning rate (--set learning_rate=...)."
                )
