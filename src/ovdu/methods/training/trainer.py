"""Fine-tuning on labelled pictures: the forward pass, the anchor loss and the update."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

from ovdu.evaluation.embedding import batched
from ovdu.examples import Examples
from ovdu.methods.training.batches import CachedInputs, CroppedInputs, perturbed
from ovdu.methods.training.descent import Descent, TailMean, confine
from ovdu.methods.training.loop import Terms, run_steps
from ovdu.methods.training.losses import anchor_loss
from ovdu.methods.training.settings import LoopSettings, TrainSettings
from ovdu.models.devices import send
from ovdu.models.edit import Edit
from ovdu.models.model import Model
from ovdu.models.parts import Weights
from ovdu.models.prompts import prompted
from ovdu.models.tokens import Tokens
from ovdu.models.tower import PIXELS, Pooled
from ovdu.progress import track

T = TypeVar("T")
U = TypeVar("U")

MEMORY_REMEDY = "Lower micro_batch (--set micro_batch=2), which does not change the gradient, or layers."
_TEXTS_PER_PICTURE = 4
"""The activations of this many prompts take about as much memory as those of one picture."""
_SAVED_BYTES_PER_PICTURE = 400 * 2**20
"""A CPU is short of compute and not of memory, so it saves this much for each picture of `micro_batch`.
By default, that holds the matrix products of the paper's batch in a ViT-B/16."""


def in_chunks(forward: Callable[[T], U], chunks: Sequence[T], saved_bytes: int = 0) -> list[U]:
    """Run `forward` on each chunk with gradient checkpointing, so that a loss can see the whole batch.

    Up to `saved_bytes` of matrix products are saved instead of recomputed. They are nearly all of a
    transformer's arithmetic and under half of its activations, so a batch that fits is hardly slowed.
    """

    def is_saved(context: Any, operation: Any, *operands: Any, **_options: Any) -> bool:
        nonlocal saved_bytes
        is_product = operation is torch.ops.aten.addmm.default
        if is_product and not context.is_recompute:
            _, rows, columns = operands
            saved_bytes -= len(rows) * columns.shape[1] * rows.element_size()
        return is_product

    def checkpointed(chunk: T) -> Any:
        policy = (
            partial(create_selective_checkpoint_contexts, is_saved) if saved_bytes > 0 else noop_context_fn
        )
        return checkpoint(forward, chunk, use_reentrant=False, context_fn=policy)

    return [*map(checkpointed, chunks[:-1]), forward(chunks[-1])]


@dataclass(frozen=True)
class Outputs:
    """What the model in training gives for one batch. A method's loss is a function of this."""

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
    indices: Sequence[int] = ()
    """Each picture's index in the training examples."""


Loss = Callable[[Outputs], Terms]


class Trainer:
    """Runs batches of `train` through the trainable layers, which are those from `depth` on."""

    def __init__(self, model: Model, train: Examples, settings: LoopSettings) -> None:
        settings = settings.for_model(model)
        self.model, self.train, self.settings = model, train, settings
        self.depth = settings.first_depth(model)
        self.names = model.tower.names(self.depth)
        self.text = train.text_features(model)
        self.batches = settings.batches_for(train)
        source = model, (*train.samples, *train.keep), self.depth
        self.inputs = CroppedInputs(*source, train.seed) if settings.augment else CachedInputs(*source)
        self._anchor, self._perturb = 0.0, None
        if isinstance(settings, TrainSettings):
            self._anchor, sample, noise = settings.anchor, settings.token_sample, settings.token_noise
            if self.depth != PIXELS and (sample or noise):
                added = model.tower.added_tokens(model.weights, self.depth)
                self._perturb = partial(perturbed, sample=sample, noise=noise, added=added)
        self._inputs_vary = settings.augment or self._perturb is not None
        self._base_embeddings: dict[int, Tensor] = {}

    def trainable_copies(self) -> dict[str, Tensor]:
        return {name: self.model.weights[name].clone().requires_grad_() for name in self.names}

    def labelled_chunks(self, indices: list[int], size: int, task: str) -> Iterable[tuple[Tokens, Tensor]]:
        """The inputs and labels of these pictures, for computing gradient statistics of the base model."""
        self.inputs.prepare(indices)
        for chunk in batched(track(indices, task), size):
            yield self.inputs[chunk], send(self.train.labels[chunk], self.model.device)

    def forward(self, model: Model, batch: list[int]) -> Outputs:
        chunks = self._chunks(batch)
        pooled = self._pool(model, chunks)
        embeddings = F.normalize(pooled.embedding, dim=-1)
        labelled = [index for index in batch if index < len(self.train)]  # the rest serve only the anchor
        count = len(labelled)
        is_forget = send(self.train.is_forget[labelled], model.device)
        anchor = embeddings.new_zeros(())
        if self._anchor:
            base = self._anchor_targets(batch, chunks)
            anchor = self._anchor * anchor_loss(embeddings, base, F.pad(is_forget, (0, len(batch) - count)))
        return Outputs(
            features=pooled.feature[:count],
            embeddings=embeddings[:count],
            logits=model.text.logits(pooled.embedding[:count], self._text_of(model)),
            labels=send(self.train.labels[labelled], model.device),
            is_forget=is_forget,
            anchor=anchor,
            indices=labelled,
        )

    def _text_of(self, model: Model) -> Tensor:
        """The class embeddings. With learned text prompts, they are encoded again in every step."""
        if model.readout is self.model.readout:
            return self.text
        rows = model.text.tokenize(self.train.class_names, self.train.templates)[:, 0]
        chunks = rows.split(_TEXTS_PER_PICTURE * self.settings.micro_batch)
        return torch.cat(in_chunks(model.text.encode, chunks))

    def _chunks(self, batch: list[int]) -> list[Tokens]:
        size = len(batch) if self.depth == self.model.tower.pool_depth else self.settings.micro_batch
        chunks = [self.inputs[chunk] for chunk in batched(batch, size)]
        if not self._perturb:
            return chunks
        # Seeded by the batch, so that SAM's two passes over it see the same noise.
        generator = torch.Generator().manual_seed(random.Random(f"{self.train.seed}/{batch}").getrandbits(32))
        return [self._perturb(chunk, generator=generator) for chunk in chunks]

    @torch.no_grad()
    def _anchor_targets(self, batch: list[int], chunks: list[Tokens]) -> Tensor:
        """The base model's embeddings of the same inputs, augmentation included."""
        if self._inputs_vary:
            return torch.cat([self.model.forward(chunk, self.depth).embedding for chunk in chunks])
        return torch.stack([self._base_embeddings[index] for index in batch])

    def _pool(self, model: Model, chunks: list[Tokens]) -> Pooled:
        device, precision = model.device.type, self.settings.precision
        if precision == "auto" and device == "cuda" and torch.cuda.is_bf16_supported(False):
            precision = "bfloat16"
        saved_bytes = _SAVED_BYTES_PER_PICTURE * self.settings.micro_batch if device == "cpu" else 0
        # Autocast's cache would make a checkpointed chunk's recomputation differ from its first pass.
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16", cache_enabled=False):
            pooled = in_chunks(partial(model.forward, start=self.depth), chunks, saved_bytes)
        return Pooled(*map(torch.cat, zip(*pooled, strict=True)))

    def terms(self, loss: Loss, model: Model, batch: list[int]) -> Terms:
        """`loss` on one batch, with the anchor added."""
        outputs = self.forward(model, batch)
        terms = loss(outputs)
        if not self._anchor:
            return terms
        return terms | {"anchor": outputs.anchor, "total": terms["total"] + outputs.anchor}

    @torch.no_grad()
    def prepare(self) -> None:
        """Compute the inputs and the anchor's targets once, where they are the same in every step."""
        used = sorted(set(chain.from_iterable(self.batches)))
        self.inputs.prepare(used)
        fixed = used if self._anchor and not self._inputs_vary else ()
        for chunk in batched(fixed, self.settings.micro_batch):
            embeddings = self.model.forward(self.inputs[chunk], self.depth).embedding
            self._base_embeddings.update(zip(chunk, embeddings, strict=True))

    def run(
        self, step: Callable[[list[int]], Terms], end_epoch: Callable[[], bool] = lambda: False
    ) -> dict[str, list[float]]:
        """Call `step` on each batch, until `end_epoch` returns true. Returns the curve of each term."""
        per_epoch = math.ceil(len(self.train) / self.settings.batch_size)

        def steps() -> Iterator[Terms]:
            self.prepare()
            for number, batch in enumerate(track(self.batches, "Training"), 1):
                if isinstance(self.inputs, CroppedInputs):
                    self.inputs.step = number
                yield step(batch)
                if number % per_epoch == 0 and end_epoch():
                    break

        return run_steps(steps(), MEMORY_REMEDY)

    def fit(
        self,
        loss: Loss,
        build: Callable[[], Edit],
        update: Callable[[], None],
        end_epoch: Callable[[], bool] = lambda: False,
    ) -> Edit:
        """Minimise `loss` over any parameters: `build` makes the edit from them, and `update` steps them."""

        def step(batch: list[int]) -> Terms:
            edit = build()
            terms = self.terms(loss, prompted(self.model, {**edit.tensors, **edit.add_ons}), batch)
            terms["total"].backward()
            update()
            return terms

        curves = self.run(step, end_epoch)
        return build().noting(curves=curves)

    def minimise(self, loss: Loss, mask: Weights | None = None, averaged_share: float = 0) -> Edit:
        """Minimise `loss` with AdamW, over the trainable weights or those of them in `mask`."""
        weights = self.trainable_copies()
        descent = Descent(weights, self.settings.learning_rate, self.settings.weight_decay)
        mean = TailMean(weights, skipped=round((1 - averaged_share) * len(self.batches)))

        def update() -> None:
            descent.step()
            confine(weights, mask or {}, self.model.weights)
            mean.step()

        edit = self.fit(loss, lambda: Edit(weights), update)
        return replace(edit, tensors=mean.values)


def fine_tune(model: Model, train: Examples, settings: TrainSettings, loss: Loss) -> Edit:
    """Train the last layers to minimise the `total` that `loss` returns, with the anchor added."""
    return Trainer(model, train, settings).minimise(loss)
