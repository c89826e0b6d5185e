"""The gate's classifier of whole pictures, which reads what the model's own pooling would see.

Each attention head h pools the normalised tokens with a constant query. The logit is linear in the result:

    pooled_h = Σ_i softmax_i(key_h · x_i) x_i        logit = Σ_h weight_h · pooled_h + bias

That is one attention layer, so the gate's first block computes it exactly.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ovdu.domain.classifier import Domain
from ovdu.evaluation.embedding import activations
from ovdu.methods.gate.detector import normalised
from ovdu.methods.gate.rows import FOLDS, Role, Row, embeddings_of, places_by_view
from ovdu.models.model import Model
from ovdu.progress import track

_CLASS_TOKEN_LEAD = 30
"""By how much its attention logit typically exceeds a patch's. On CLIP the least lead is two thirds of it."""
_RIDGE = 0.1
_TOLERANCE = 5
"""By so many times may the false positive rate exceed its aim, which a few dozen pictures cannot resolve."""


@dataclass(frozen=True)
class PooledClassifier:
    keys: Tensor
    weight: Tensor
    """Both (heads, width)."""
    bias: Tensor

    def logits(self, tokens: Tensor) -> Tensor:
        """(pictures,), from `tokens`, (pictures, tokens, width)."""
        return (pooled(tokens, self.keys) * self.weight).sum((1, 2)) + self.bias


def pooled(tokens: Tensor, keys: Tensor) -> Tensor:
    """(pictures, heads, width)."""
    normal = normalised(tokens)
    return (keys @ normal.mT).softmax(-1) @ normal


def pooling_keys(model: Model, tokens: Tensor) -> Tensor:
    """Those of SigLIP's head, whose query is a constant. In CLIP, keys that find the class token.

    The class token already tells styles apart as well as the embedding does. `tokens` are built-in pictures'.
    """
    pool, weights = model.tower.pool, model.weights
    heads = pool.attention.heads
    if pool.probe:
        query = pool.attention.query(weights, weights[pool.probe].flatten()).view(heads, -1, 1)
        keys: Tensor = (query * pool.attention.key.matrix(weights).unflatten(0, (heads, -1))).sum(1)
        return keys.mul(weights[pool.norm.weight]).cpu() / math.sqrt(query.shape[1])
    normal = normalised(tokens)
    patches = normal[:, 1:].flatten(0, 1)
    difference = normal[:, 0].mean(0) - patches.mean(0)
    key: Tensor = torch.linalg.solve(patches.T.cov() + _RIDGE * torch.eye(len(difference)), difference)
    return (_CLASS_TOKEN_LEAD * key / (key @ difference)).repeat(heads, 1)


def fit_pooled(
    model: Model,
    depth: int,
    keys: Tensor,
    token_scale: Tensor,
    rows: Sequence[Row],
    domain: Domain,
    false_alarm_percent: float,
) -> tuple[PooledClassifier, Tensor]:
    """The classifier, and each row's logit by one that was fitted without the row's fold.

    The pooled tokens are first mapped to an estimate of the embedding, where the vocabulary's styles apply.
    """
    features, embeddings = _read(model, depth, keys, rows), embeddings_of(model, rows)
    roles, folds = torch.tensor([(row.role, row.fold) for row in rows]).T
    to_embedding = _linearised_pool(model, features.mean(0), token_scale)
    estimates = features.flatten(1) @ to_embedding.T
    scale = (embeddings.var(0).sum() / estimates.var(0).sum()).sqrt()
    estimates, held_out = scale * estimates, torch.empty(len(rows))
    for fold in track(range(FOLDS + 1), "Fitting the classifier"):  # the last leaves out no fold
        forget, retain, built_in = (
            (folds != fold) & (roles == role) for role in (Role.FORGET, Role.RETAIN, Role.ORDINARY)
        )
        fitted = domain.fit(
            estimates[forget], embeddings[forget], estimates[retain], estimates[built_in], false_alarm_percent
        )
        held_out[folds == fold] = fitted.logits(estimates[folds == fold])
    is_retained = torch.tensor([row.role == Role.RETAIN and row.is_whole for row in rows])
    # A fold is judged by a threshold that the others chose, or it could never lose too many.
    of_folds = [
        _threshold(held_out[is_retained & (folds != fold)], false_alarm_percent) for fold in range(FOLDS + 1)
    ]
    weight = (scale * fitted.weight @ to_embedding).view(keys.shape)
    return PooledClassifier(keys, weight, fitted.bias - of_folds[-1]), held_out - torch.stack(of_folds)[folds]


def _threshold(retained: Tensor, false_alarm_percent: float) -> Tensor:
    """Where the sides overlap, it rises over 0 until few enough of these held-out logits lie above it."""
    tolerated = int(len(retained) * _TOLERANCE * false_alarm_percent / 100)
    return retained.sort(descending=True).values[tolerated:][:1].relu().sum()


def _read(model: Model, depth: int, keys: Tensor, rows: Sequence[Row]) -> Tensor:
    """Each row's pooled tokens."""
    features = torch.empty(len(rows), *keys.shape)
    for view, places in places_by_view(rows).items():
        read = activations(model, [rows[place].sample for place in places], depth, view)
        for place, each in zip(track(places, f"Pooling ({view.name})"), read, strict=True):
            features[place] = pooled(each.values.cpu(), keys)[0]
    return features


@torch.enable_grad()
def _linearised_pool(model: Model, typical: Tensor, token_scale: Tensor) -> Tensor:
    """(embedding, heads × width): the Jacobian of the rest of the pool, at `typical` pooled tokens."""
    pool, weights = model.tower.pool, model.weights
    attention = pool.attention

    def gathered(features: Tensor) -> Tensor:
        if not pool.probe:
            return float(token_scale) * features.mean(0)
        values = attention.value(weights, features * weights[pool.norm.weight] + weights[pool.norm.bias])
        of_own_head = values.unflatten(-1, (attention.heads, -1)).diagonal().T
        return attention.output(weights, of_own_head.flatten())

    jacobian: Tensor = torch.func.jacrev(lambda each: pool.finish(weights, gathered(each)).embedding)(
        typical.to(model.device)
    )
    return jacobian.detach().flatten(1).cpu()
