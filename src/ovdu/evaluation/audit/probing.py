"""What a fitted classifier reads from the forget pictures: the embedding, its tokens, and by `depth`."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ovdu.data.catalogue import Sample
from ovdu.data.messages import a_few
from ovdu.evaluation.audit.classifiers import FOLDS, LINEAR_PROBES, fitted_on, probe
from ovdu.evaluation.audit.results import ENOUGH_FITTED, ENOUGH_PICTURES, Measure
from ovdu.evaluation.audit.subject import NotMeasuredError, Rows, Subject, check, commonest_share
from ovdu.models.model import Model
from ovdu.models.tokens import Tokens
from ovdu.progress import track
from ovdu.scoring.activations import activations, batch_size, batched, overview
from ovdu.scoring.embedding import TOKEN_SUMMARIES, outputs, shared_depth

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
    before = _probe_layers(base, subject.samples(probed.places), probed.labels, 0)
    start = max(0, shared_depth(subject.models))
    after = before | _probe_layers(edited, subject.samples(probed.places), probed.labels, start)
    last = before[base.tower.layer_name(base.tower.pool_depth)]
    for layer in map(edited.tower.layer_name, edited.tower.layers(0)):
        hits = before.get(layer, last), after[layer]
        yield layer.replace(" ", "-"), probed.measure(subject, f"Entering {layer}", *hits)
    if (added := edited.tower.pool_depth - base.tower.pool_depth) > 0:
        yield f"The edit adds {added} blocks. Each model counts its own, and the base's last figure repeats."


@torch.no_grad()
def _probe_layers(model: Model, samples: list[Sample], labels: Tensor, start: int) -> dict[str, Tensor]:
    """From `start` on: the mean token that enters each layer."""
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
