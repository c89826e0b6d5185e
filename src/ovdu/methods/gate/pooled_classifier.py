"""The classifier of a gate that judges whole pictures. It reads what the model's own pooling would see.

Each attention head h pools the normalised tokens x_i with a constant query. The logit is linear in that:

    pooled_h = Σ_i softmax_i(key_h · x_i) x_i        z = Σ_h weight_h · pooled_h + bias

That is one attention layer, so the gate's first block computes it exactly.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ovdu.domain.classifier import Domain
from ovdu.methods.gate.residual_stream import built_in_tokens
from ovdu.methods.gate.token_data import FOLDS, Role, Row, embeddings_of, normalised, tokens_of
from ovdu.models.model import Model
from ovdu.progress import track

_CLASS_TOKEN_LEAD = 30  # of its attention logit over a patch's. On CLIP the least lead is then still 20
_RIDGE = 0.1  # keeps the covariance of normalised tokens invertible
_TOLERANCE = 5  # times the false positive rate that is aimed for, which a few dozen pictures cannot resolve


@dataclass(frozen=True)
class PooledClassifier:
    keys: Tensor  # (heads, width)
    weight: Tensor  # (heads, width)
    bias: Tensor

    def logits(self, tokens: Tensor) -> Tensor:
        """(pictures,), from (pictures, tokens, width)."""
        return (_pooled(tokens, self.keys) * self.weight).sum((1, 2)) + self.bias


def _pooled(tokens: Tensor, keys: Tensor) -> Tensor:
    """(..., heads, width)."""
    normal = normalised(tokens)
    return (keys @ normal.mT).softmax(-1) @ normal


def pooling_keys(model: Model, depth: int) -> Tensor:
    """The keys of SigLIP's pooling head, whose query is a constant. For CLIP, keys that find the class token.

    Those are the linear discriminant between class tokens and patches. Before the last block, the class token
    already tells styles apart as well as the embedding does.
    """
    pool, weights = model.tower.pool, model.weights
    heads = pool.attention.heads
    if pool.probe:
        query = pool.attention.query(weights, weights[pool.probe].flatten()).view(heads, -1, 1)
        keys: Tensor = (query * pool.attention.key.matrix(weights).unflatten(0, (heads, -1))).sum(1)
        return keys.mul(weights[pool.norm.weight]).cpu() / math.sqrt(query.shape[1])
    normal = normalised(built_in_tokens(model, depth).cpu())
    patches = normal[:, 1:].flatten(0, 1)
    difference = normal[:, 0].mean(0) - patches.mean(0)
    key: Tensor = torch.linalg.solve(patches.T.cov() + _RIDGE * torch.eye(len(difference)), difference)
    return (_CLASS_TOKEN_LEAD * key / (key @ difference)).repeat(heads, 1)


def fit_pooled_classifier(
    model: Model,
    depth: int,
    keys: Tensor,
    token_scale: Tensor,
    rows: Sequence[Row],
    domain: Domain,
    false_alarm_percent: float,
) -> tuple[PooledClassifier, Tensor]:
    """The classifier, and each row's logit by one that was fitted without the row's fold.

    The domain's classifier works on embeddings, which do not exist yet at `depth`. So it is fitted on a
    linear estimate of the embedding from the pooled tokens, and the two linear maps are then multiplied.
    """
    features = torch.empty(len(rows), *keys.shape)
    for index, tokens in tokens_of(model, depth, rows):
        features[index] = _pooled(tokens, keys)
    embeddings = embeddings_of(model, rows)
    roles, folds = torch.tensor([(row.role, row.fold) for row in rows]).T
    to_embedding = _linearised_pool(model, features.mean(0), token_scale)
    estimates = features.flatten(1) @ to_embedding.T
    scale = (embeddings.var(0).sum() / estimates.var(0).sum()).sqrt()
    estimates, held_out = scale * estimates, torch.empty(len(rows))
    for fold in track(range(FOLDS + 1), "Fitting the classifier"):  # the last leaves out no fold
        forget, retain, built_in = (
            (folds != fold) & (roles == role) for role in (Role.FORGET, Role.RETAIN, Role.BUILT_IN)
        )
        fitted = domain.fit(
            estimates[forget], embeddings[forget], estimates[retain], estimates[built_in], false_alarm_percent
        )
        held_out[folds == fold] = fitted.logits(estimates[folds == fold])
    is_retained = torch.tensor([row.role == Role.RETAIN and row.is_whole for row in rows])
    # Each fold gets the threshold that the other folds choose. With its own, it could never lose too many.
    thresholds = torch.stack(
        [
            _threshold(held_out[is_retained & (folds != fold)], false_alarm_percent)
            for fold in range(FOLDS + 1)
        ]
    )
    weight = (scale * fitted.weight @ to_embedding).view(keys.shape)
    return PooledClassifier(keys, weight, fitted.bias - thresholds[-1]), held_out - thresholds[folds]


def _threshold(retained: Tensor, false_alarm_percent: float) -> Tensor:
    """0, unless too many of these held-out logits are positive. Then it rises until few enough exceed it."""
    tolerated = int(len(retained) * _TOLERANCE * false_alarm_percent / 100)
    return retained.sort(descending=True).values[tolerated:][:1].relu().sum()


@torch.enable_grad()
def _linearised_pool(model: Model, typical: Tensor, token_scale: Tensor) -> Tensor:
    """(embedding, heads × width): the Jacobian of the rest of the pooling, at `typical` pooled tokens."""
    pool, weights = model.tower.pool, model.weights
    attention = pool.attention

    def embedding(features: Tensor) -> Tensor:
        if not pool.probe:
            return pool.finish(weights, float(token_scale) * features.mean(0)).embedding
        values = attention.value(weights, features * weights[pool.norm.weight] + weights[pool.norm.bias])
        of_own_head = values.unflatten(-1, (attention.heads, -1)).diagonal().T
        return pool.finish(weights, attention.output(weights, of_own_head.flatten())).embedding

    jacobian: Tensor = torch.func.jacrev(embedding)(typical.to(model.device))
    return jacobian.detach().flatten(1).cpu()
