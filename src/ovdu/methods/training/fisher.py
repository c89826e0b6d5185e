"""The Fisher mask (equations 2 to 4, and appendix A.2), and fine-tuning under it.

The mask allows a weight to change only if the forget domains depend on it more than the retained ones do.
"""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ovdu.cache import content_key, shared_cache
from ovdu.errors import OvduError
from ovdu.examples import Examples
from ovdu.methods.training.descent import confine, gradient
from ovdu.methods.training.losses import log_odds_against
from ovdu.methods.training.settings import TrainSettings, preset
from ovdu.methods.training.trainer import MEMORY_REMEDY, Loss, Trainer
from ovdu.models.devices import explaining_memory
from ovdu.models.edit import Edit
from ovdu.models.model import Model
from ovdu.models.parts import Weights
from ovdu.models.tokens import Tokens
from ovdu.names import match_name

Threshold = Annotated[float, Field(ge=-1, lt=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Scale = Annotated[float, Field(gt=0, le=1)]

EPSILON = 1e-20
"""A confident model's Fisher values lie far below the usual 1e-8."""
_DEFAULT_TAU = 0.3


def diagonal_fisher(trainer: Trainer, indices: list[int], size: int, *, unit_norm: bool) -> dict[str, Tensor]:
    """Equation 2: the mean of each picture's squared cross-entropy gradient, `size` pictures at a time.

    With `unit_norm`, each picture's gradient is first scaled to length one. Otherwise the few pictures that
    the model is unsure of dominate the result.
    """

    def loss(weights: Weights, values: Tensor, label: Tensor) -> Tensor:
        odds = _odds(trainer, weights, Tokens(values, (len(values),)), label[None])[0]
        # The log odds' gradient has the direction of the cross-entropy's, and does not underflow.
        return odds if unit_norm else F.softplus(odds)

    def gradients_of(inputs: Tokens, labels: Tensor) -> Iterator[Weights]:
        # vmap needs several pictures of one shape, so tiled ones go one by one.
        if len(inputs) == 1 or len(inputs) < len(inputs.values):
            for picture, label in zip(inputs.split(), labels, strict=True):
                yield torch.func.grad(loss)(weights, picture.values, label)
            return
        with sdpa_kernel(SDPBackend.MATH):  # vmap has no batching rule for every fused kernel
            each = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))
            stacked = each(weights, inputs.values[:, None], labels)
        yield from (dict(zip(stacked, own, strict=True)) for own in zip(*stacked.values(), strict=True))

    weights = {name: trainer.model.weights[name] for name in trainer.names}
    totals = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    for chunk in trainer.labelled_chunks(indices, size, "Fisher information"):
        for gradients in gradients_of(*chunk):
            length = torch.nn.utils.get_total_norm(gradients.values()).clamp(min=1e-15) if unit_norm else None
            for name, values in gradients.items():
                scaled = values if length is None else values / length
                totals[name].addcmul_(scaled, scaled, value=1 / len(indices))
    return totals


def forget_gradient(trainer: Trainer) -> dict[str, Tensor]:
    """The cross-entropy's gradient in the layers that train, summed over the forget pictures."""
    weights, indices = trainer.trainable_copies(), trainer.train.is_forget.nonzero()[:, 0].tolist()
    totals = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    with explaining_memory(MEMORY_REMEDY), torch.enable_grad():
        for chunk in trainer.labelled_chunks(indices, trainer.settings.micro_batch, "Forget gradient"):
            for name, part in gradient(F.softplus(_odds(trainer, weights, *chunk)).sum(), weights).items():
                totals[name] += part
    return totals


def _odds(trainer: Trainer, weights: Weights, inputs: Tokens, labels: Tensor) -> Tensor:
    embeddings = trainer.model.with_weights(weights).forward(inputs, trainer.depth).embedding
    return log_odds_against(trainer.model.text.logits(embeddings, trainer.text), labels)


def sensitivity_ratio(forget: Weights, retain: Weights, epsilon: float = EPSILON) -> dict[str, Tensor]:
    """Equation 3: ρ = (F_f − F_r) / (F_f + F_r + ε). It is 1 where only the forget domain needs a weight."""
    return {name: (forget[name] - retain[name]) / (forget[name] + retain[name] + epsilon) for name in forget}


def threshold_mask(ratio: Weights, tau: float) -> dict[str, Tensor]:
    """Equation 4: ρ > τ."""
    return {name: values > tau for name, values in ratio.items()}


def mask_size(mask: Weights) -> int:
    return sum(int(allowed.count_nonzero()) for allowed in mask.values())


def top_mask(scores: Weights, count: int) -> dict[str, Tensor]:
    """The `count` highest scores over all tensors."""
    flat = torch.cat([values.flatten() for values in scores.values()])
    chosen = torch.zeros_like(flat, dtype=torch.bool)
    chosen[flat.topk(count, sorted=False).indices] = True
    parts = chosen.split([values.numel() for values in scores.values()])
    return {name: part.view_as(values) for (name, values), part in zip(scores.items(), parts, strict=True)}


def share_mask(scores: Weights, density: float) -> dict[str, Tensor]:
    """This share of the weights, those with the highest scores."""
    return top_mask(scores, max(1, round(density * sum(values.numel() for values in scores.values()))))


def rank_matched_mask(
    by_domain: Mapping[str, Weights], mixed: Weights, retain: Weights, thresholds: Mapping[str, float]
) -> dict[str, Tensor]:
    """Appendix A.2: rank by ρ of all forget domains together, and take the mean size of their own masks."""
    sizes = [
        mask_size(threshold_mask(sensitivity_ratio(fisher, retain), thresholds[domain]))
        for domain, fisher in by_domain.items()
    ]
    return top_mask(sensitivity_ratio(mixed, retain), round(fmean(sizes)))


def describe_mask(model: Model, mask: Weights) -> dict[str, Any]:
    """The percentage of trainable weights in the mask: overall, and in each layer that trains."""

    def density(names: Sequence[str]) -> float:
        part = {name: mask[name] for name in names}
        return 100 * mask_size(part) / sum(allowed.numel() for allowed in part.values())

    tower = model.tower
    layers = {tower.layer_name(depth): layer.names for depth, layer in tower.layers().items()}
    by_layer = {layer: density(names) for layer, names in layers.items() if names[0] in mask}
    return {"mask_density": density(list(mask)), "mask_density_by_layer": by_layer}


class MaskSettings(TrainSettings):
    paper_preset = preset("paper", "mask")
    plain_preset = preset("plain", "mask")

    tau: Threshold | dict[str, Threshold] = _DEFAULT_TAU
    """This is equation 4's τ. Each forget domain may have its own."""
    density: float | None = Field(None, gt=0, le=1)
    """If set, it overrides τ: the mask is this share of the weights, those with the highest ρ."""
    fisher_batches: PositiveInt = 10
    """The Fisher information uses at most this many batches of each forget domain, and of the rest."""
    fisher_unit_norm: bool = True
    """Scale each picture's gradient to length one before squaring it."""
    averaged_share: Share = 0
    """The edit is the mean of the weights over this last share of the steps."""
    edit_scale: Scale = 1
    """This is α in the final weights, w = w_base + α·(w_trained − w_base)."""

    def require_runnable(self, model: Model, validation: Examples) -> None:
        super().require_runnable(model, validation)
        self.thresholds(validation.forget)

    def thresholds(self, forget: Sequence[str]) -> dict[str, float]:
        if not isinstance(self.tau, dict):
            return dict.fromkeys(forget, self.tau)
        given = {match_name("forget domain in tau", name, forget): tau for name, tau in self.tau.items()}
        return dict.fromkeys(forget, _DEFAULT_TAU) | given

    def mask(self, ratio: Weights, tau: float) -> dict[str, Tensor]:
        return share_mask(ratio, self.density) if self.density else threshold_mask(ratio, tau)


def fine_tune_masked(model: Model, train: Examples, settings: MaskSettings, loss: Loss) -> Edit:
    """`fine_tune`, on the weights that the forget domains need more than the retained ones do."""
    trainer = Trainer(model, train, settings)
    with explaining_memory(MEMORY_REMEDY):
        mask = _fisher_mask(trainer, settings)
    if not mask_size(mask):
        raise OvduError(
            f"The mask is empty: no weight's sensitivity ratio is over tau = {settings.tau}. "
            "Lower it (--set tau=0.1), or check that the domains differ."
        )
    edit = trainer.minimise(loss, mask, settings.averaged_share)
    scaled = {
        name: model.weights[name].lerp(trained.detach(), settings.edit_scale)
        for name, trained in edit.tensors.items()
    }
    confine(scaled, mask, model.weights)
    return replace(edit, tensors=scaled).noting(**describe_mask(model, mask))


def _fisher_mask(trainer: Trainer, settings: MaskSettings) -> dict[str, Tensor]:
    train = trainer.train
    thresholds = settings.thresholds(train.forget)

    def draw(domains: Sequence[str]) -> list[int]:
        indices = [index for index, sample in enumerate(train.samples) if sample.domain in domains]
        count = min(len(indices), settings.fisher_batches * settings.batch_size)
        return sorted(random.Random(f"{train.seed}/fisher").sample(indices, count))

    retained = sorted({sample.domain for sample in train.samples} - set(train.forget))
    retain = _fisher(trainer, draw(retained), settings)
    drawn = {domain: draw([domain]) for domain in train.forget}
    by_domain = {domain: _fisher(trainer, indices, settings) for domain, indices in drawn.items()}
    mixed = _mean((by_domain[domain], len(drawn[domain])) for domain in drawn)
    if settings.density or len(by_domain) == 1:
        return settings.mask(sensitivity_ratio(mixed, retain), thresholds[train.forget[0]])
    return rank_matched_mask(by_domain, mixed, retain, thresholds)


def _fisher(trainer: Trainer, indices: list[int], settings: MaskSettings) -> Weights:
    """Computed and cached for each domain, so that jobs which forget different domains can share it."""
    by_domain: dict[str, list[int]] = {}
    for index in indices:
        by_domain.setdefault(trainer.train.samples[index].domain, []).append(index)
    return _mean((_cached_fisher(trainer, own, settings), len(own)) for own in by_domain.values())


def _mean(parts: Iterable[tuple[Weights, int]]) -> Weights:
    """A running weighted mean of (tensors, count) pairs, since each is as large as the tower."""
    mean: dict[str, Tensor] = {}
    total = 0
    for part, count in parts:
        total += count
        for name, values in part.items():
            mean[name] = mean[name].lerp(values, count / total) if name in mean else values
    return mean


def _cached_fisher(trainer: Trainer, indices: list[int], settings: MaskSettings) -> dict[str, Tensor]:
    model, train = trainer.model, trainer.train
    # Per-picture gradients of a whole chunk overflow a CPU's caches, so there one at a time is faster.
    size = 1 if model.device.type == "cpu" else max(1, settings.micro_batch // 2)
    key = content_key(
        "fisher",
        model.keys,
        model.readout_key,
        trainer.names,
        model.text.tokenize(train.class_names, train.templates).tolist(),
        [(train.samples[index].sha256, int(train.labels[index])) for index in indices],
        settings.fisher_unit_norm,
        train.seed if settings.augment else None,
    )
    fisher = shared_cache().remember(
        key, lambda: diagonal_fisher(trainer, indices, size, unit_norm=settings.fisher_unit_norm)
    )
    return {name: fisher[name].to(model.device) for name in trainer.names}
