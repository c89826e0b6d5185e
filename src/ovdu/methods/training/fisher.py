"""The diagonal empirical Fisher information (equation 2), exact for each picture."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ovdu.methods.training.losses import log_odds_against
from ovdu.models.model import Model
from ovdu.models.parts import Weights
from ovdu.models.tokens import Tokens


def diagonal_fisher(
    model: Model,
    names: Sequence[str],
    depth: int,
    text: Tensor,
    batches: Iterable[tuple[Tokens, Tensor]],
    *,
    unit_norm: bool,
) -> dict[str, Tensor]:
    """The mean of each picture's squared cross-entropy gradient. `batches` are (inputs at `depth`, labels).

    With `unit_norm` each picture's gradient is first scaled to length one. Otherwise the few pictures that
    the model doubts decide the result.
    """

    def loss(weights: Weights, inputs: Tensor, label: Tensor) -> Tensor:
        embedding = model.with_weights(weights).forward(inputs[None], depth).embedding[0]
        odds = log_odds_against(model.readout.logits(embedding, text), label)
        # Both have the same direction of gradient, and that is all that unit norm keeps.
        return odds if unit_norm else F.softplus(odds)

    gradients_of = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0, 0))
    weights = {name: model.weights[name] for name in names}
    totals = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    count = 0
    for inputs, labels in batches:
        with sdpa_kernel(SDPBackend.MATH):  # vmap has no batching rule for every fused kernel
            squares = {
                name: gradient.flatten(1).square()
                for name, gradient in gradients_of(weights, inputs.values, labels).items()
            }
        scales = inputs.values.new_ones(len(inputs))
        if unit_norm:
            scales = 1 / torch.stack([square.sum(1) for square in squares.values()]).sum(0).clamp(min=1e-30)
        for name, square in squares.items():
            totals[name].view(-1).addmv_(square.T, scales)
        count += len(inputs)
    return {name: total.div_(count) for name, total in totals.items()}
