"""The gate's linear detector of the forget domains, judged on pictures that it was not fitted to."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.utils.class_weight import compute_sample_weight
from torch import Tensor

_PENALTIES = (0.001, 0.003, 0.01, 0.03)
"""As shares of the features' total variance."""
_SCALE_FLOOR = 0.3
"""Standardising a nearly constant feature would only amplify its noise."""
_FEWEST_IN_TAIL = 5


@dataclass(frozen=True)
class Detector:
    """It fires where `features @ direction + offset` is positive."""

    direction: Tensor
    offset: float
    penalty: float
    held_out_scores: Tensor
    """Each row's score from a detector that was fitted without its fold."""


def fit_detector(features: Tensor, is_forget: Tensor, folds: Tensor, false_alarm_rate: float) -> Detector:
    """Ridge regression onto ±1, with its penalty and threshold chosen by cross-validation over `folds`."""
    rows, forget = features.double().numpy(), is_forget.numpy()
    spread = rows.std(0)
    centre, scale = rows.mean(0), spread + _SCALE_FLOOR * spread.mean() + 1e-12
    standard = (rows - centre) / scale
    targets, weights = np.where(forget, 1.0, -1.0), compute_sample_weight("balanced", forget)

    def ridge(penalty: float) -> Ridge:
        return Ridge(penalty * float(weights @ np.square(standard).sum(1)) + 1e-12)

    held_out = {
        penalty: cross_val_predict(
            ridge(penalty),
            standard,
            targets,
            cv=PredefinedSplit(folds.numpy()),
            params={"sample_weight": weights},
        )
        for penalty in _PENALTIES
    }
    penalty = max(held_out, key=lambda penalty: _separation(held_out[penalty], forget))
    threshold = _threshold(held_out[penalty], forget, false_alarm_rate)
    fitted = ridge(penalty).fit(standard, targets, weights)
    direction = fitted.coef_ / scale
    offset = float(fitted.intercept_ - direction @ centre - threshold)
    return Detector(
        torch.from_numpy(direction).float(), offset, penalty, torch.from_numpy(held_out[penalty] - threshold)
    )


def _separation(scores: np.ndarray, forget: np.ndarray) -> float:
    """The gap in standard deviations, which ranks detectors even when all of them are perfect."""
    spread = scores[forget].std() + scores[~forget].std()
    return float((scores[forget].mean() - scores[~forget].mean()) / (spread + 1e-12))


def _threshold(scores: np.ndarray, forget: np.ndarray, false_alarm_rate: float) -> float:
    """The middle of the gap between the two sides, or else the lowest that keeps to the rate."""
    retained, first_miss = scores[~forget], scores[forget].min()
    if retained.max() < first_miss:
        return float(retained.max() + first_miss) / 2
    if len(retained) * false_alarm_rate >= _FEWEST_IN_TAIL:
        return float(np.quantile(retained, 1 - false_alarm_rate))
    # One odd picture would decide so thin a tail. A normal fit is steadier, and half the rate is its margin.
    return float(retained.mean() + retained.std() * NormalDist().inv_cdf(1 - false_alarm_rate / 2))
