"""The paper's losses on one batch. `labels` and `is_forget` have one entry for each picture.

They mask pictures instead of indexing them, because a shape that depends on the data makes a GPU synchronise.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of the selected values, or zero if the mask selects none."""
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)


def log_odds_against(logits: Tensor, labels: Tensor) -> Tensor:
    """log(p(wrong) / p(right)). Its softplus is the cross-entropy, which underflows for a confident model."""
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
    """Equations 1 and 8: (1 − λ)·CE(retain) − λ·CE(forget). λ is `forget_weight`, or else n_f / (n_r + n_f).

    `cap`, which is not in the paper, ends the ascent once the batch's mean forget loss reaches it. That can
    happen while some pictures are still recognised, so `cap_each` caps each picture's log odds instead.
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
    """Below 1, follow the gradient of log CE, since a confident model's CE has almost none. Stop at `cap`."""
    return (cross_entropy / cross_entropy.detach().clamp(1e-20, 1)).clamp(max=cap)


def retention_loss(
    features: Tensor, labels: Tensor, is_forget: Tensor, *, beta: float, margin: float
) -> Tensor:
    """Equation 5: −log σ(β·(s⁺ − s⁻ − m)), over the pairs of a retain and a forget picture of one class.

    s⁻ is their cosine, and s⁺ is the retain picture's mean cosine to the other retain pictures of its class.
    """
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
    """Equation 6: −log σ(β·(s − m)), for each forget picture.

    s is its highest cosine to a retain picture of another class, which it is therefore drawn towards.
    """
    candidates = (labels[:, None] != labels) & ~is_forget
    hardest = _cosines(features).masked_fill(~candidates, -2).amax(1)
    return masked_mean(-F.logsigmoid(beta * (hardest - margin)), is_forget & candidates.any(1))


def anchor_loss(embeddings: Tensor, base_embeddings: Tensor, is_forget: Tensor) -> Tensor:
    """Not in the paper: the mean cosine distance of the retain embeddings from the base model's."""
    return masked_mean(1 - F.cosine_similarity(embeddings, base_embeddings), ~is_forget)


def _cosines(features: Tensor) -> Tensor:
    unit = F.normalize(features, dim=-1)
    return unit @ unit.T
