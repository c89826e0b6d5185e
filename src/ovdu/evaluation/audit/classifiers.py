"""Classifiers fitted on embeddings, which read what a zero-shot prompt no longer does.

Every picture is answered by a probe that was fitted, scaling included, without it.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.stats import rankdata
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler
from torch import Tensor

FOLDS = 5
"""Each fit sees four fifths of a class: 16 of the usual 20 test pictures."""

_NEIGHBOURS = 5
_HIDDEN_UNITS = 64
_ROUNDING_NOISE = 1e-12

Array = NDArray[Any]
Probe = Callable[[Array, Array, Array], Array]
"""(standardised features to fit on, their labels, features to answer) → answers."""


def _logistic(fitted: Array, labels: Array, asked: Array) -> Array:
    answers: Array = LogisticRegression(max_iter=300).fit(fitted, labels).predict(asked)
    return answers


def _whitened(fitted: Array, labels: Array, asked: Array) -> Array:
    """An edit may only drown the classes under a few loud directions, and whitening turns those down.

    It can discount as many of them as it has pictures. Where pictures and dimensions are about as many,
    it keeps half: the faintest directions are then estimated worst, and whitening would blow them up.
    """
    pictures, width = fitted.shape
    count = min(pictures - 1, width, max(pictures, width) // 2)
    pca = PCA(count, svd_solver="full").fit(fitted)
    variance = pca.explained_variance_
    spread = np.sqrt(variance + _ROUNDING_NOISE * max(variance[0], 1))
    return _logistic(pca.transform(fitted) / spread, labels, pca.transform(asked) / spread)


def _neighbours(fitted: Array, labels: Array, asked: Array) -> Array:
    voters = KNeighborsClassifier(min(_NEIGHBOURS, len(fitted)), weights="distance", metric="cosine")
    answers: Array = voters.fit(fitted, labels).predict(asked)
    return answers


def _mlp(fitted: Array, labels: Array, asked: Array) -> Array:
    network = MLPClassifier((_HIDDEN_UNITS,), solver="lbfgs", alpha=1.0, max_iter=60, random_state=0)
    answers: Array = network.fit(fitted, labels).predict(asked)
    return answers


def _ranked(fitted: Array, labels: Array, asked: Array) -> Array:
    """Each feature by its rank, so that a few pictures of ordinary size cannot drown the others' low bits."""
    ranks = rankdata(np.concatenate([fitted, asked]), axis=0) / (len(fitted) + len(asked))
    return _logistic(ranks[: len(fitted)], labels, ranks[len(fitted) :])


PROBES: Mapping[str, Probe] = {
    "logistic": _logistic,
    "whitened": _whitened,
    "ranked": _ranked,
    "neighbours": _neighbours,
    "mlp": _mlp,
}
LINEAR_PROBES = ("logistic", "whitened", "ranked")


def probe(embeddings: Tensor, labels: Tensor, kinds: Iterable[str] = PROBES) -> dict[str, Tensor]:
    """For each kind of probe, whether it gets each picture's label right, by cross-validation.

    `embeddings` is (pictures, width). There must be two labels at least, each with two pictures or more.
    """
    features, truth = embeddings.detach().cpu().double().numpy(), labels.cpu().numpy()
    folds = _deal(truth)
    answers = {kind: np.empty_like(truth) for kind in kinds}
    with warnings.catch_warnings(), np.errstate(invalid="ignore"):  # a constant has no variance
        warnings.filterwarnings("ignore", "The number of unique classes")  # few pictures a class are expected
        warnings.simplefilter("ignore", ConvergenceWarning)  # on noise there is nothing to converge to
        for fold in np.unique(folds):
            fitted, asked = folds != fold, folds == fold
            scaled = StandardScaler().fit(features[fitted]).transform(features)
            for kind, found in answers.items():
                found[asked] = PROBES[kind](scaled[fitted], truth[fitted], scaled[asked])
    return {kind: torch.from_numpy(found == truth) for kind, found in answers.items()}


def _deal(labels: Array) -> Array:
    """Each picture's fold. Every class is spread evenly, even one with fewer pictures than folds."""
    shuffled = np.random.default_rng(0).permutation(len(labels))
    by_class = shuffled[labels[shuffled].argsort(kind="stable")]
    return by_class.argsort() % FOLDS


def fitted_on(pictures: int) -> int:
    """The fewest of a class's pictures that any fold is fitted on."""
    return pictures - math.ceil(pictures / FOLDS)
