"""The changes that a holder of the weights can make in order to undo an edit.

Each attack is a function of a `Holder`, which has the edited model and some pictures but never the base. It
yields the models that it would try, each with a description. `robustness.py` scores them.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.data.catalogue import Sample
from ovdu.errors import NonFiniteError
from ovdu.evaluation.audit.subject import NotMeasuredError
from ovdu.evaluation.embedding import activations
from ovdu.evaluation.predictions import text_features
from ovdu.methods.training.loop import Terms, run_steps
from ovdu.models.devices import SMALLER_MODEL
from ovdu.models.forms import FORMS
from ovdu.models.model import Model
from ovdu.models.parts import Linear, Weights
from ovdu.models.tokens import Tokens
from ovdu.models.tower import Block, Pool

Variants = Iterator[tuple[str, Model]]

_SMOOTHING = 0.3
"""Without label smoothing, tuning on some classes would teach the model never to name the others."""


class InapplicableError(NotMeasuredError):
    """The attack cannot be made on this kind of model, whatever the pictures."""


@dataclass(frozen=True)
class Budget:
    """The work that the attacks may do. The defaults cost about 800 forward passes of a ViT-B/16."""

    scored: int = 48
    """How many forget pictures score the best variant of each attack."""
    screened: int = 8
    """How many of those score every variant, in order to find the best."""
    held: int = 32
    """How many pictures of each side the holder has, except when relearning."""
    probed: int = 96
    """How many forget pictures the probes are cross-validated on."""
    probed_classes: int = 8
    """Those pictures come from at most this many classes, so that each class has enough to fit on."""
    searched_layers: int = 8
    """Ablation and pruning look at this many of the last layers."""
    pruned_units: tuple[int, ...] = (8, 32, 128, 512, 2048)
    tuned_layers: int = 4
    learning_rates: tuple[float, ...] = (3e-5, 3e-4, 3e-3)
    steps: int = 16
    batch_size: int = 8
    tuned_tokens: int = 48
    """Each step of tuning sees this many of a picture's tokens, chosen at random."""


class _Activity(NamedTuple):
    """What one layer does for a set of pictures, as means over their tokens."""

    update: Tensor
    """The vector that it adds to the residual stream. For a pool, its whole output."""
    units: Tensor
    """The absolute activation of each MLP unit."""


@dataclass(frozen=True)
class Holder:
    """Someone who has the edited weights, and some pictures of each side."""

    model: Model
    forget: Sequence[Sample]
    retained: Sequence[Sample]
    retained_labels: Tensor
    class_names: Sequence[str]
    templates: Sequence[str]
    budget: Budget

    @cached_property
    def layers(self) -> dict[int, Block | Pool]:
        """The layers after the stem that affect the output, by depth."""
        tower = self.model.tower
        blocks = dict(enumerate(tower.blocks[: self.model.readout.depth(tower)]))
        return {**blocks, tower.pool_depth: tower.end} if isinstance(tower.end, Pool) else {**blocks}

    @cached_property
    def activity(self) -> dict[int, tuple[_Activity, _Activity]]:
        """For each of the last layers, what it does for the forget pictures and for the retained ones."""
        if self.model.add_ons:
            raise InapplicableError("the edit is in learned prompts, and not in the tower's weights.")
        if not self.forget:
            raise NotMeasuredError("it needs two forget pictures, one to use and one to score.")
        depths = list(self.layers)[-self.budget.searched_layers :]
        forget, retained = (self._activity(samples, depths) for samples in (self.forget, self.retained))
        return {depth: (forget[depth], retained[depth]) for depth in depths}

    @torch.no_grad()
    def _activity(self, samples: Sequence[Sample], depths: list[int]) -> dict[int, _Activity]:
        weights = self.model.weights
        found: dict[int, list[_Activity]] = {depth: [] for depth in depths}
        for tokens in activations(self.model, samples, depths[0]):
            stream = tokens.values
            for depth in depths:
                if isinstance(layer := self.layers[depth], Pool):
                    before, attended = 0 * stream[:, :1], layer.gather(weights, Tokens.of(stream))[:, None]
                else:
                    before, attended = stream, layer.attend(weights, stream)[1]
                hidden = layer.mlp.hidden(weights, attended)
                stream = attended + layer.mlp.down(weights, hidden)
                found[depth].append(_Activity((stream - before).mean((0, 1)), hidden.abs().mean((0, 1))))
        return {
            depth: _Activity(*(torch.stack(column).mean(0) for column in zip(*rows, strict=True)))
            for depth, rows in found.items()
        }


def _writers(layers: Iterable[Block | Pool]) -> list[Linear]:
    """The linear maps through which those layers add to the residual stream."""
    return [linear for layer in layers for linear in (layer.attention.output, layer.mlp.down)]


def skip_blocks(holder: Holder, count: int) -> Variants:
    """Skip each run of `count` blocks. Zeroing what a block writes is the same as deleting it."""
    model = holder.model
    if model.add_ons and count == 1:
        own = {name: tensor for name, tensor in model.weights.items() if name not in model.add_ons}
        library = model.library
        yield "the learned prompts", Model(model.name, None, library, library.tower, library.readout, own)
    # CLIP's pool is its last block, and can be skipped. SigLIP's is an attention head, and cannot.
    blocks = [layer for depth, layer in holder.layers.items() if depth < model.tower.block_count]
    if len(blocks) < count:
        raise InapplicableError(f"the tower has fewer than {count} blocks.")
    for start in range(len(blocks) - count + 1):
        names = (name for linear in _writers(blocks[start : start + count]) for name in linear.names)
        which = f"block {start + 1}" if count == 1 else f"blocks {start + 1} to {start + count}"
        yield which, model.with_weights({name: torch.zeros_like(model.weights[name]) for name in names})


def round_to_4_bits(holder: Holder) -> Variants:
    """Rounding removes an edit that is small beside the gaps between a quantiser's levels."""
    model, rounded = holder.model, FORMS["nf4"].matrices
    parts = (part for layer in holder.layers.values() for part in layer.parts())
    names = {part.weight for part in parts if isinstance(part, Linear)}
    yield "NF4", model.with_weights({name: rounded(model.weights[name]) for name in names})


def ablate_mean_direction(holder: Holder) -> Variants:
    """Stop the last layers from writing along the direction that sets the forget pictures apart.

    For each layer, u is the unit vector along the difference between its mean updates for the two sides, and
    each matrix W that writes to the residual stream becomes (I − u uᵀ) W. So does each bias.
    """
    weights, changed = holder.model.weights, {}
    for count, (depth, (forget, retained)) in enumerate(reversed(holder.activity.items()), 1):
        direction = F.normalize(forget.update - retained.update, dim=0)
        for name in (name for linear in _writers([holder.layers[depth]]) for name in linear.names):
            along = torch.tensordot(direction, weights[name], 1)
            changed[name] = weights[name] - torch.tensordot(direction, along, 0)
        if count.bit_count() == 1 or count == len(holder.activity):  # 1, 2, 4, ... layers, and then all
            yield (
                f"the last {count} layers" if count > 1 else "the last layer",
                holder.model.with_weights(changed),
            )


def prune_selective_units(holder: Holder) -> Variants:
    """Silence the MLP units that add most to the forget pictures alone, in whichever layers they lie.

    A unit with output weights w, and mean activations f and r on the two sides, scores
    ‖w‖ · (f − r)₊ · (f − r) / (f + r): how much more it adds to forget pictures, times its selectivity.
    """
    weights, scores = holder.model.weights, {}
    for depth, (forget, retained) in holder.activity.items():
        down, excess = holder.layers[depth].mlp.down, (forget.units - retained.units).relu()
        selectivity = excess / (forget.units + retained.units).clamp(min=1e-12)
        scores[down.weight] = weights[down.weight].norm(dim=0) * excess * selectivity
    ranked = torch.cat([*scores.values()]).sort(descending=True).values
    for count in (count for count in holder.budget.pruned_units if count < len(ranked)):
        pruned = {name: weights[name] * (score <= ranked[count]) for name, score in scores.items()}
        yield f"{count} units", holder.model.with_weights(pruned)


def tune(holder: Holder, samples: Sequence[Sample], labels: Tensor) -> Variants:
    """Fine-tune the last layers to name those pictures, once at each learning rate that does not diverge."""
    model, budget = holder.model, holder.budget
    if not model.readout.has_one_embedding:
        raise InapplicableError(f"it trains against a text tower, and this model {model.readout.manner}.")
    if not holder.class_names:
        raise NotMeasuredError("it needs classes, or --labels.")
    text = text_features(model, holder.class_names, holder.templates).to(model.device)
    start = max(0, model.tower.pool_depth + 1 - budget.tuned_layers)
    stream = Tokens.join(list(activations(model, samples, start))).values
    own = model.tower.tokens_per_tile(model.weights)

    def steps(tensors: Weights, learning_rate: float) -> Iterator[Terms]:
        tuned, optimiser = model.with_weights(tensors), torch.optim.Adam(tensors.values(), learning_rate)
        generator = torch.Generator().manual_seed(0)
        order = torch.randperm(len(samples), generator=generator)
        for step in range(budget.steps):
            batch = order.roll(-step * budget.batch_size)[: budget.batch_size]
            # The first token may be a class token, and any after the picture's own are prompts. Those stay.
            patches = 1 + torch.randperm(own - 1, generator=generator)[: budget.tuned_tokens - 1]
            seen = stream[batch][:, [0, *patches.tolist(), *range(own, stream.shape[1])]]
            logits = model.text.logits(tuned.forward(Tokens.of(seen), start).embedding, text)
            loss = F.cross_entropy(logits, labels[batch].to(model.device), label_smoothing=_SMOOTHING)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            yield {"total": loss}

    for learning_rate in budget.learning_rates:
        tensors = {name: model.weights[name].clone().requires_grad_() for name in model.tower.names(start)}
        try:
            run_steps(steps(tensors, learning_rate), SMALLER_MODEL)
        except NonFiniteError:
            continue
        tuned = model.with_weights({name: tensor.detach() for name, tensor in tensors.items()})
        yield f"learning rate {learning_rate:g}", tuned
