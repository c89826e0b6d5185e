"""Statistics of the base model's gradients: the diagonal Fisher information (equation 2), and their sum."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ovdu.methods.training.descent import gradient
from ovdu.methods.training.losses import log_odds_against
from ovdu.methods.training.trainer import MEMORY_REMEDY, Trainer
from ovdu.models.devices import explaining_memory
from ovdu.models.parts import Weights
from ovdu.models.tokens import Tokens


def diagonal_fisher(trainer: Trainer, indices: list[int], size: int, *, unit_norm: bool) -> dict[str, Tensor]:
    """The mean of each picture's squared cross-entropy gradient, `size` pictures at a time.

    With `unit_norm` each picture's gradient is first scaled to length one. Otherwise the few pictures that
    the model doubts decide the result.
    """

    def loss(weights: Weights, values: Tensor, mask: Tensor | None, label: Tensor) -> Tensor:
        odds = _odds(trainer, weights, Tokens(values, mask, (len(values),)), label[None])[0]
        # Both have the same direction of gradient, and that is all that unit norm keeps.
        return odds if unit_norm else F.softplus(odds)

    def gradients_of(inputs: Tokens, labels: Tensor) -> Iterator[Weights]:
        if len(inputs) == 1 or len(inputs) < len(inputs.values) or inputs.mask is not None:
            for picture, label in zip(inputs.split(), labels, strict=True):
                yield torch.func.grad(loss)(weights, picture.values, picture.mask, label)
            return
        with sdpa_kernel(SDPBackend.MATH):  # vmap has no batching rule for every fused kernel
            each = torch.func.vmap(torch.func.grad(loss), (None, 0, None, 0))
            stacked = each(weights, inputs.values[:, None], None, labels)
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
