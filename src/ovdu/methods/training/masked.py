"""Training under the Fisher mask: its settings, the pictures that it is made from, and the loop."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import Field, PositiveInt
from torch import Tensor

from ovdu.cache import content_key, shared_cache
from ovdu.errors import OvduError
from ovdu.examples import Examples
from ovdu.methods.training.descent import confine
from ovdu.methods.training.fisher import diagonal_fisher
from ovdu.methods.training.masks import (
    describe_mask,
    mask_size,
    rank_matched_mask,
    sensitivity_ratio,
    share_mask,
    threshold_mask,
)
from ovdu.methods.training.presets import preset
from ovdu.methods.training.settings import TrainSettings
from ovdu.methods.training.trainer import MEMORY_REMEDY, Loss, Trainer
from ovdu.models.devices import explaining_memory
from ovdu.models.edit import Edit
from ovdu.models.model import Model
from ovdu.models.parts import Weights
from ovdu.names import match_name

Threshold = Annotated[float, Field(ge=-1, lt=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Scale = Annotated[float, Field(gt=0, le=1)]

_DEFAULT_TAU = 0.3


class MaskSettings(TrainSettings):
    paper_preset = preset("paper", "mask")
    plain_preset = preset("plain", "mask")

    tau: Threshold | dict[str, Threshold] = _DEFAULT_TAU
    """τ of equation 4, or one for each forget domain."""
    density: float | None = Field(None, gt=0, le=1)
    """If set, it decides the mask in place of τ: this share of the weights, with the highest ratios."""
    fisher_batches: PositiveInt = 10
    """Fisher reads at most this many batches of each forget domain, and of the retained pictures."""
    fisher_unit_norm: bool = True
    """Scale each picture's gradient to length one before squaring it."""
    averaged_share: Share = 0
    """The edit is the mean of the weights over this last share of the steps."""
    edit_scale: Scale = 1
    """So much of the change from the base is kept."""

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
    """One domain at a time, so that jobs which forget different ones share each one's."""
    by_domain: dict[str, list[int]] = {}
    for index in indices:
        by_domain.setdefault(trainer.train.samples[index].domain, []).append(index)
    return _mean((_cached_fisher(trainer, own, settings), len(own)) for own in by_domain.values())


def _mean(parts: Iterable[tuple[Weights, int]]) -> Weights:
    """Of means, each over so many pictures. One is held at a time, since each is as large as the tower."""
    mean: dict[str, Tensor] = {}
    total = 0
    for part, count in parts:
        total += count
        for name, values in part.items():
            mean[name] = mean[name].lerp(values, count / total) if name in mean else values
    return mean


def _cached_fisher(trainer: Trainer, indices: list[int], settings: MaskSettings) -> dict[str, Tensor]:
    model, train = trainer.model, trainer.train
    # Each picture of a chunk has a gradient of its own, which a processor's caches cannot hold.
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
