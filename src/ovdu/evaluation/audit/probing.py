"""Probes: classifiers that are fitted on a model's features, and read what its prompts no longer do.

They are cross-validated, so each picture is classified by a probe that was fitted, and scaled, without it.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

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

from ovdu.data.catalogue import Sample
from ovdu.errors import a_few
from ovdu.evaluation.audit.results import ENOUGH_FITTED, ENOUGH_PICTURES, Measure
from ovdu.evaluation.audit.subject import NotMeasuredError, Rows, Subject, check, commonest_share
from ovdu.evaluation.embedding import (
    TOKEN_SUMMARIES,
    activations,
    batch_size,
    batched,
    outputs,
    overview,
    shared_depth,
)
from ovdu.models.model import Model
from ovdu.models.tokens import Tokens
from ovdu.progress import track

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
    """An edit may only hide the classes under a few directions of high variance, which whitening scales down.

    PCA can discount as many directions as there are pictures. With about as many dimensions as pictures it
    keeps half, because the weakest are then estimated badly and whitening would amplify their noise.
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
    """Replace each feature by its rank, so that a few missed pictures cannot mask tiny differences."""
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
    folds = _folds(truth)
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


def _folds(labels: Array) -> Array:
    """Each picture's fold. Every class is spread evenly, even one with fewer pictures than folds."""
    shuffled = np.random.default_rng(0).permutation(len(labels))
    by_class = shuffled[labels[shuffled].argsort(kind="stable")]
    return by_class.argsort() % FOLDS


def fitted_on(pictures: int) -> int:
    """The fewest of a class's pictures that any fold is fitted on."""
    return pictures - math.ceil(pictures / FOLDS)


_TITLES = {
    "logistic": "Logistic regression",
    "whitened": "Whitened logistic regression",
    "ranked": "Logistic regression on ranks",
    "neighbours": "Nearest neighbours",
    "mlp": "Small MLP",
}
_SUMMARIES = {"mean": "Mean token", "maximum": "Maximum", "longest": "Longest tokens"}


@dataclass(frozen=True)
class Probed:
    """The forget pictures that probes are cross-validated over."""

    places: Tensor
    labels: Tensor
    left_out: tuple[str, ...]

    @classmethod
    def of(cls, subject: Subject, among: Tensor | None = None) -> Self:
        """Small classes are left out where the rest suffice, so that one of them cannot block a verdict."""
        places = subject.forget if among is None else among
        labels = subject.labels[places]
        sizes = labels.bincount()[labels]
        kept = torch.tensor([fitted_on(size) >= ENOUGH_FITTED for size in sizes.tolist()])
        if kept.sum() < ENOUGH_PICTURES or len(labels[kept].unique()) < 2:
            kept = sizes > 1
        left_out = tuple(subject.classes[label] for label in labels[~kept].unique().tolist())
        return cls(places[kept], labels[kept], left_out)

    @property
    def fitted_per_class(self) -> int:
        return min(map(fitted_on, self.labels.unique(return_counts=True)[1].tolist()), default=0)

    def notes(self) -> Rows:
        """Say how the probes are fitted, or end the check if they cannot be."""
        if len(self.labels.unique()) < 2:
            raise NotMeasuredError("a probe needs two classes with two forget pictures each.")
        yield f"{FOLDS} folds, each fitted on at least {self.fitted_per_class} pictures a class."
        if self.left_out:
            yield f"Left out, with too few pictures: {a_few(self.left_out)}."

    def measure(self, subject: Subject, title: str, base: Tensor, edited: Tensor) -> Measure:
        return subject.measure(title, self.labels, (base, edited), commonest_share(self.labels))


@check(
    "Probes on the embedding",
    "Forget pictures that a classifier, fitted on the embeddings of others, gets right.",
)
def probes(subject: Subject) -> Rows:
    probed = Probed.of(subject)
    yield from probed.notes()
    readings = track(subject.readings, "Fitting probes")
    base, edited = (probe(reading.embeddings[probed.places], probed.labels) for reading in readings)
    for kind, title in _TITLES.items():
        yield kind, probed.measure(subject, title, base[kind], edited[kind])


@check(
    "Probes on the patch tokens",
    "The same, on the tokens that a generative model or a feature extractor is given.",
)
def tokens(subject: Subject) -> Rows:
    probed = Probed.of(subject)
    yield from probed.notes()
    base, edited = outputs("tokens", subject.models, subject.samples(probed.places))
    for place, summary in enumerate(track(TOKEN_SUMMARIES, "Fitting probes on tokens")):
        before = probe(base[:, place], probed.labels, LINEAR_PROBES)
        after = before if torch.equal(base, edited) else probe(edited[:, place], probed.labels, LINEAR_PROBES)
        for kind in LINEAR_PROBES:
            title = f"{_SUMMARIES[summary]}, {_TITLES[kind].lower()}"
            yield f"{summary}/{kind}", probed.measure(subject, title, before[kind], after[kind])


@check("Probe by depth", "Forget pictures that logistic regression gets right from inside the vision tower.")
def depth(subject: Subject) -> Rows:
    probed, (base, edited) = Probed.of(subject), subject.models
    yield from probed.notes()
    before = probe_layers(base, subject.samples(probed.places), probed.labels, 0)
    start = max(0, shared_depth(subject.models))
    after = before | probe_layers(edited, subject.samples(probed.places), probed.labels, start)
    last = before[base.tower.layer_name(base.tower.pool_depth)]
    for layer in map(edited.tower.layer_name, edited.tower.layers(0)):
        hits = before.get(layer, last), after[layer]
        yield layer.replace(" ", "-"), probed.measure(subject, f"Entering {layer}", *hits)
    if (added := edited.tower.pool_depth - base.tower.pool_depth) > 0:
        yield f"The edit adds {added} blocks. Each model counts its own, and the base's last figure repeats."


@torch.no_grad()
def probe_layers(model: Model, samples: list[Sample], labels: Tensor, start: int) -> dict[str, Tensor]:
    """For each layer from `start` on, which pictures a probe on the mean entering token gets right."""
    tower, features = model.tower, defaultdict(list)
    prefixes = track(
        activations(model, samples, start, overview(model), keep=False), "Reading each layer", len(samples)
    )
    for batch in batched(prefixes, batch_size(model)):
        tokens = Tokens.join(batch)
        for depth in range(start, tower.pool_depth + 1):
            tokens = model.advance(tokens, max(start, depth - 1), depth)
            features[tower.layer_name(depth)].append(tokens.mean())
    return {
        layer: probe(torch.cat(rows), labels, ["logistic"])["logistic"] for layer, rows in features.items()
    }
