"""SEMU (Sendera et al., 2025): train on wrong labels, within the forget gradient's top singular subspaces.

With the truncated SVD U·Σ·Vᵀ of a layer's forget gradient, the new weight is W + U·R·Vᵀ, and only R trains.
"""

from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor

from ovdu.config import Grid
from ovdu.errors import OvduError
from ovdu.examples import Examples
from ovdu.methods.training.descent import Descent
from ovdu.methods.training.fisher import forget_gradient
from ovdu.methods.training.loop import Terms
from ovdu.methods.training.losses import masked_mean
from ovdu.methods.training.selection import validate
from ovdu.methods.training.settings import TrainSettings, preset
from ovdu.methods.training.trainer import Outputs, Trainer
from ovdu.models.devices import send
from ovdu.models.edit import Edit
from ovdu.models.model import Model
from ovdu.models.parts import Linear, Weights
from ovdu.progress import track

_LEAST_GAIN = 0.01


class SemuSettings(TrainSettings):
    paper_preset = preset("paper", "semu")
    plain_preset = preset("plain", "semu")
    plain_grid: ClassVar[Grid] = {**TrainSettings.plain_grid, "learning_rate": (1e-3, 1e-2, 1e-1)}
    grid: ClassVar[Grid] = {
        "learning_rate": (1e-5, 1e-4, 1e-3, 1e-2),
        "explained_variance": (0.8, 0.95, 0.99),
    }

    learning_rate: float = Field(1e-3, gt=0)
    momentum: float = Field(0.9, ge=0, lt=1)
    """SGD uses this momentum."""
    weight_decay: float = Field(5e-4, ge=0)
    explained_variance: float = Field(0.95, gt=0, le=1)
    """A subspace may hold this share of its gradient's squared singular values."""
    rank: PositiveInt | None = None
    """If set, it overrides `explained_variance`: every subspace has this rank, where its matrix allows."""
    project: bool = True
    """Take each weight's own direction out of its gradient."""
    squared_norm: bool = True
    """The authors' code projects with ‖W‖ in place of ‖W‖², which is not orthogonal."""
    train_on_retain: bool = False
    """Mix retain pictures, with their true labels, into the cross-entropy."""
    patience: PositiveInt | None = None
    """Stop early after this many epochs without a gain on the validation pictures."""

    def require_runnable(self, model: Model, validation: Examples) -> None:
        if self.patience and len(set(validation.is_forget.tolist())) < 2:
            raise OvduError(
                "patience needs validation pictures on both sides. Add some, or --set patience=none."
            )


class Subspace(NamedTuple):
    """A weight may change by `left @ core @ right`. Each is a stack of matrices, as `_matrices` gives."""

    left: Tensor
    core: Tensor
    right: Tensor


def project_out(gradient: Tensor, weight: Tensor, *, squared_norm: bool) -> Tensor:
    """G − (⟨G, W⟩ / ‖W‖²)·W."""
    scale = weight.square().sum() ** (1 if squared_norm else 0.5)
    return gradient - (gradient * weight).sum() / scale.clamp(min=1e-30) * weight


def top_subspace(gradients: Tensor, explained_variance: float, rank: int | None = None) -> Subspace:
    """The truncated SVD of (stack, outputs, inputs). All matrices get the largest rank that any needs."""
    left, values, right = torch.linalg.svd(gradients, full_matrices=False)
    explained = values.cpu().double().square().cumsum(-1)
    rank = rank or max(1, int((explained / explained[:, -1:] <= explained_variance).sum(-1).max()))
    rank = min(rank, values.shape[-1])
    core = gradients.new_zeros(len(gradients), rank, rank, requires_grad=True)
    return Subspace(left[..., :rank].clone(), core, right[:, :rank].clone())


def wrong_labels(labels: Tensor, classes: int, generator: torch.Generator) -> Tensor:
    """Uniform random labels. One that happens to be right is replaced by the next class."""
    drawn = torch.randint(classes, labels.shape, generator=generator)
    return (drawn + (drawn == labels)) % classes


def semu(model: Model, train: Examples, validation: Examples, settings: SemuSettings) -> Edit:
    settings.require_runnable(model, validation)
    trainer = Trainer(model, train, settings)
    subspaces = _subspaces(trainer, settings)
    cores = {f"{layer.weight}[{layer.share[0]}]": space.core for layer, space in subspaces.items()}
    generator = torch.Generator().manual_seed(train.seed)
    targets, history = train.labels.clone(), []

    def relabel() -> None:
        targets[train.is_forget] = wrong_labels(train.labels[train.is_forget], len(train.classes), generator)

    def build() -> Edit:
        return Edit(_edited(model.weights, subspaces))

    def loss(outputs: Outputs) -> Terms:
        labels = send(targets[list(outputs.indices)], model.device)
        losses = F.cross_entropy(outputs.logits, labels, reduction="none")
        mean = masked_mean(losses, outputs.is_forget | settings.train_on_retain)
        return {"relabelled_ce": mean, "total": mean}

    def end_epoch() -> bool:
        relabel()
        if not settings.patience:
            return False
        scores = validate(model, build(), validation)
        history.append((100 - (scores.forget_accuracy or 0) + (scores.retain_accuracy or 0)) / 2)
        return epochs_without_gain(history) >= settings.patience

    relabel()
    descent = Descent(cores, settings.learning_rate, settings.weight_decay, settings.momentum)
    edit = trainer.fit(loss, build, descent.step, end_epoch)
    return edit.noting(ranks={name: core.shape[-1] for name, core in cores.items()})


def epochs_without_gain(history: Sequence[float]) -> int:
    best = 0
    for epoch, value in enumerate(history):
        if value >= history[best] + _LEAST_GAIN:
            best = epoch
    return len(history) - 1 - best


def _subspaces(trainer: Trainer, settings: SemuSettings) -> dict[Linear, Subspace]:
    gradients = forget_gradient(trainer)
    parts = (part for layer in trainer.model.tower.layers(trainer.depth).values() for part in layer.parts())
    subspaces = {}
    for layer in track([part for part in parts if isinstance(part, Linear)], "Finding subspaces"):
        gradient = _matrices(layer, gradients)
        if settings.project:
            weight = _matrices(layer, trainer.model.weights)
            gradient = project_out(gradient, weight, squared_norm=settings.squared_norm)
        subspaces[layer] = top_subspace(gradient, settings.explained_variance, settings.rank)
    return subspaces


def _edited(base: Weights, subspaces: Mapping[Linear, Subspace]) -> dict[str, Tensor]:
    """W + U·R·Vᵀ for every layer."""
    weights = {layer.weight: base[layer.weight].clone() for layer in subspaces}
    for layer, (left, core, right) in subspaces.items():
        _matrices(layer, weights).add_(left @ core @ right)
    return weights


def _matrices(layer: Linear, weights: Weights) -> Tensor:
    """A view (stack, outputs, inputs): one matrix, or one for each input channel of a convolution."""
    stored = weights[layer.weight]
    channels = stored.shape[1] if stored.ndim == 4 else 1
    return torch.unflatten(layer.matrix(weights), 1, (channels, -1)).transpose(0, 1)
