"""Gradients as named tensors, for the baselines that compute with them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.methods.training.losses import log_odds_against
from ovdu.methods.training.trainer import MEMORY_REMEDY, Trainer
from ovdu.models.devices import explaining_memory, send
from ovdu.models.parts import Weights
from ovdu.progress import track
from ovdu.scoring.activations import batched


def gradient(loss: Tensor, weights: Weights) -> dict[str, Tensor]:
    """Zero for a weight that the loss does not read."""
    found = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return dict(zip(weights, found, strict=True))


def forget_gradient(trainer: Trainer) -> dict[str, Tensor]:
    """The base model's cross-entropy gradient in the layers that train, summed over the forget pictures."""
    train, weights = trainer.train, trainer.trainable_copies()
    model = trainer.model.with_weights(weights)
    indices = train.is_forget.nonzero()[:, 0].tolist()
    totals = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    with explaining_memory(MEMORY_REMEDY), torch.enable_grad():
        trainer.prefixes.prepare(indices)
        for chunk in batched(track(indices, "Forget gradient"), trainer.settings.micro_batch):
            embeddings = model.forward(trainer.prefixes[chunk], trainer.depth).embedding
            logits = model.readout.logits(embeddings, trainer.text)
            losses = F.softplus(log_odds_against(logits, send(train.labels[chunk], model.device)))
            for name, part in gradient(losses.sum(), weights).items():
                totals[name] += part
    return totals
