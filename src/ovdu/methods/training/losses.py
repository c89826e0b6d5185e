"""The paper's losses, on one batch: `labels` and `is_forget` are (pictures,).

Pictures are weighted rather than selected, so no shape depends on the data and a GPU never has to wait.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Zero where the mask selects nothing."""
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)


def log_odds_against(logits: Tensor, labels: Tensor) -> Tensor:
    """log(p(wrong) / p(right)). Cross-entropy is its softplus, but rounds to zero for a sure model."""
    is_right = labels[..., None] == torch.arange(logits.shape[-1], device=logits.device)
    return logits.masked_fill(is_right, -torch.inf).logsumexp(-1) - (logits * is_right).sum(-1)


def neggrad_loss(
    logits: Tensor,
    labels: Tensor,
    is_forget: Tensor,
    forget_weight: float | None,
    cap: float | None = None,
    *,
    cap_each: bool = False,
) -> dict[str, Tensor]:
    """Equation 1, as equation 8 weights it. With no `forget_weight`, section 4.1's n_f / (n_r + n_f).

    A `cap` is not in the paper. A batch's mean reaches it once all pictures get one label, however many are
    left behind. With `cap_each`, every picture's log odds must.
    """
    odds = log_odds_against(logits, labels)
    losses = F.softplus(odds)
    retain = masked_mean(losses, ~is_forget)
    ascent = forget = masked_mean(losses, is_forget)
    if cap is not None:
        ascent = masked_mean(odds.clamp(max=cap), is_forget) if cap_each else _paced(forget, cap)
    weight = is_forget.float().mean() if forget_weight is None else forget_weight
    return {"retain_ce": retain, "forget_ce": forget, "total": (1 - weight) * retain - weight * ascent}


def _paced(cross_entropy: Tensor, cap: float) -> Tensor:
    """Below 1 the gradient is the logarithm's, since a sure model's own is nearly zero. Past `cap`, none."""
    return (cross_entropy / cross_entropy.detach().clamp(1e-20, 1)).clamp(max=cap)


def retention_loss(
    features: Tensor, labels: Tensor, is_forget: Tensor, *, beta: float, margin: float
) -> Tensor:
    """Equation 5: a retain picture prefers its retained classmates to each forget picture of its class."""
    similarity = _cosines(features)
    retained_anchor = (labels[:, None] == labels) & ~is_forget[:, None]
    others = ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    positives = retained_anchor & ~is_forget & others
    positive = (similarity * positives).sum(1, keepdim=True) / positives.sum(1, keepdim=True).clamp(min=1)
    pairs = retained_anchor & is_forget & positives.any(1, keepdim=True)
    return masked_mean(-F.logsigmoid(beta * (positive - similarity - margin)), pairs)


def confusion_loss(
    features: Tensor, labels: Tensor, is_forget: Tensor, *, beta: float, margin: float
) -> Tensor:
    """Equation 6: a forget picture moves to the retain picture of another class that is nearest to it."""
    candidates = (labels[:, None] != labels) & ~is_forget
    hardest = _cosines(features).masked_fill(~candidates, -2).amax(1)
    return masked_mean(-F.logsigmoid(beta * (hardest - margin)), is_forget & candidates.any(1))


def anchor_loss(embeddings: Tensor, base_embeddings: Tensor, is_forget: Tensor) -> Tensor:
    """Not in the paper: retained embeddings stay where the base model put them."""
    return masked_mean(1 - F.cosine_similarity(embeddings, base_embeddings), ~is_forget)


def _cosines(features: Tensor) -> Tensor:
    unit = F.normalize(features, dim=-1)
    return unit @ unit.T
