"""A gate's linear detector: judged on pictures that it was not fitted to, and made to obey pins.

A detector is one vector: a direction and, last, an offset. It fires where its score is positive.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import nnls
from sklearn.linear_model import Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.utils.class_weight import compute_sample_weight
from torch import Tensor

_PENALTIES = (0.001, 0.003, 0.01, 0.03)
"""As shares of the features' total variance."""
_SCALE_FLOOR = 0.3
"""Standardising a nearly constant feature would only amplify its noise."""
_FEWEST_IN_TAIL = 5
_STRAGGLERS = 0.05
"""The share of forget pictures that may lie inside a gap between the sides."""
PIN_MARGIN = 0.3
"""More than rounding and recompression move a score."""
NEAR = 0.7
"""So near to the threshold, a token gate's blur can put a picture on the other side."""
_GREATEST_STRAIN = 1.0
"""How far pins may move the scores of other pictures, as a root mean square. The two sides lie 2 apart."""


class Rows(NamedTuple):
    """What a detector is fitted on. A picture's views share its fold, or held-out scores would flatter it."""

    features: Tensor
    sides: Tensor
    """1 to forget, −1 to retain, and 0 where nobody is sure. The threshold spares those too."""
    targets: Tensor
    """The sides, or a finer measure of the same."""
    folds: Tensor


class Fit(NamedTuple):
    detector: Tensor
    penalty: float
    held_out_scores: Tensor
    """Each row's score from a detector that was fitted without its fold."""
    separation: float
    """The gap between the sides in standard deviations, which ranks detectors even when all are perfect."""


class ConflictError(Exception):
    """Its argument is the rows that pull hardest against the others."""


def scores(detector: Tensor, features: Tensor) -> Tensor:
    return features @ detector[:-1] + detector[-1]


def fit_detector(rows: Rows, false_alarm_rate: float) -> Fit:
    """Ridge regression onto the targets, with its penalty and threshold chosen by cross-validation."""
    standard, centre, scale, weights, variance = _standardised(rows)
    sides, targets, folds = (
        rows.sides.numpy(),
        rows.targets.double().numpy(),
        PredefinedSplit(rows.folds.numpy()),
    )
    held_out = {
        penalty: cross_val_predict(
            Ridge(penalty * variance), standard, targets, cv=folds, params={"sample_weight": weights}
        )
        for penalty in _PENALTIES
    }
    separations = {
        penalty: _separation(found[sides > 0], found[sides < 0]) for penalty, found in held_out.items()
    }
    penalty = max(separations, key=separations.__getitem__)
    found = held_out[penalty]
    threshold = _threshold(found[sides > 0], found[sides <= 0], false_alarm_rate)
    fitted = Ridge(penalty * variance).fit(standard, targets, weights)
    forget, retained = (fitted.predict(standard[side]) for side in (sides > 0, sides <= 0))
    if retained.max() < forget.min() and np.median(forget) < threshold:
        # Held-out classes can stray so far that their threshold would miss the very pictures of the fit.
        threshold = float(retained.max() + forget.min()) / 2
    direction = fitted.coef_ / scale
    detector = torch.from_numpy(np.append(direction, fitted.intercept_ - direction @ centre - threshold))
    return Fit(_rescaled(detector, rows), penalty, torch.from_numpy(found - threshold), separations[penalty])


def obeying(fit: Fit, rows: Rows, pinned: Tensor, sides: Tensor, blurs: Tensor | float = 0) -> Tensor:
    """The nearest detector that puts each row of `pinned`, with its blur, on its side by a margin.

    Nearest by the ridge's own loss, with the Hessian H = L·Lᵀ: the least ‖z‖ with G·z ≥ h, where the change
    is L⁻ᵀz. That is one non-negative least-squares problem (Lawson and Hanson, 1974).
    """
    shortfalls = (PIN_MARGIN - sides * (scores(fit.detector, pinned) + blurs)).double()
    if not len(pinned) or shortfalls.max() <= 0:
        return fit.detector
    standard, centre, scale, weights, variance = (torch.tensor(each) for each in _standardised(rows))
    design, pins = (F.pad(each, (0, 1), value=1) for each in (standard, (pinned.double() - centre) / scale))
    hessian = design.T @ (weights[:, None] * design) + fit.penalty * variance * torch.eye(design.shape[1])
    root = torch.linalg.cholesky(hessian / len(design))
    constraints = torch.linalg.solve_triangular(root, (sides[:, None] * pins).T, upper=False)
    system, wanted = torch.cat([constraints, shortfalls[None]]), F.one_hot(torch.tensor(len(root))).double()
    pulls = torch.from_numpy(nnls(system.numpy(), wanted.numpy(), maxiter=100 * len(pins))[0])
    residual = system @ pulls - wanted
    least = -residual[:-1] / residual[-1].clamp(max=-1e-12)
    if residual[-1] > -1e-9 or least.norm() > _GREATEST_STRAIN:
        raise ConflictError((pulls >= pulls.max() / 4).nonzero()[:, 0].tolist())
    change = torch.linalg.solve_triangular(root.T, least[:, None], upper=True)[:, 0]
    direction = change[:-1] / scale
    return _rescaled(fit.detector + torch.cat([direction, change[-1:] - direction @ centre]), rows)


def _standardised(rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, float]:
    """The features, their centre and scale, weights that balance the sides, and the total variance."""
    features = rows.features.double().numpy()
    spread = features.std(0)
    centre, scale = features.mean(0), spread + _SCALE_FLOOR * spread.mean() + 1e-12
    standard, weights = (
        (features - centre) / scale,
        compute_sample_weight("balanced", rows.targets.numpy() > 0),
    )
    return standard, centre, scale, weights, float(weights @ np.square(standard).sum(1)) + 1e-9


def _rescaled(detector: Tensor, rows: Rows) -> Tensor:
    """So that retained pictures score −1 on average, which is what a site makes room for."""
    return (
        detector / scores(detector, rows.features[rows.sides < 0].double()).mean().abs().clamp(min=1e-6)
    ).float()


def _separation(forget: np.ndarray, retained: np.ndarray) -> float:
    return float((forget.mean() - retained.mean()) / (forget.std() + retained.std() + 1e-12))


def _threshold(forget: np.ndarray, retained: np.ndarray, false_alarm_rate: float) -> float:
    """The middle of the gap between the two sides, or else the lowest that keeps to the rate."""
    if retained.max() < forget.min():
        return float(retained.max() + forget.min()) / 2
    if len(retained) * false_alarm_rate >= _FEWEST_IN_TAIL:
        # A few mislabelled pictures must not hide a gap, which is the margin for new kinds of picture.
        lowest = float(np.quantile(retained, 1 - false_alarm_rate))
        return max(lowest, (lowest + float(np.quantile(forget, _STRAGGLERS))) / 2)
    # One odd picture would decide so thin a tail. A normal fit is steadier, and half the rate is its margin.
    return float(retained.mean() + retained.std() * NormalDist().inv_cdf(1 - false_alarm_rate / 2))
