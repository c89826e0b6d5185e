"""What a fitted classifier reads from the forget pictures: `probes` on the embedding, and `depth`."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ovdu.audit.classifiers import FOLDS, fitted_on, probe
from ovdu.audit.estimates import commonest_share
from ovdu.audit.results import Check, Measure
from ovdu.audit.subject import Subject
from ovdu.data.catalogue import Sample
from ovdu.data.messages import a_few
from ovdu.models.model import Model
from ovdu.models.prompts import prompt_layer
from ovdu.progress import track
from ovdu.scoring.embedding import activations, batch_size, batched

ENOUGH_PICTURES = 100
ENOUGH_FITTED = 8
"""What a probe must be scored on, and fitted on in each class, before its failure counts."""

_TITLES = {
    "logistic": "Logistic regression",
    "whitened": "Whitened logistic regression",
    "neighbours": "Nearest neighbours",
    "mlp": "Small MLP",
}
_TOO_FEW = "Not measured: a probe needs two classes with two forget pictures each."


@dataclass(frozen=True)
class Probed:
    """The forget pictures that probes are cross-validated over."""

    places: Tensor
    labels: Tensor
    left_out: tuple[str, ...]

    @classmethod
    def of(cls, subject: Subject) -> Self:
        """Small classes are left out where the rest suffice, so that one of them cannot block a verdict."""
        labels = subject.labels[subject.forget]
        sizes = labels.bincount()[labels]
        kept = torch.tensor([fitted_on(size) >= ENOUGH_FITTED for size in sizes.tolist()])
        if kept.sum() < ENOUGH_PICTURES or len(labels[kept].unique()) < 2:
            kept = sizes > 1
        left_out = tuple(subject.classes[label] for label in labels[~kept].unique().tolist())
        return cls(subject.forget[kept], labels[kept], left_out)

    @property
    def is_possible(self) -> bool:
        return len(self.labels.unique()) > 1

    @property
    def fitted_per_class(self) -> int:
        return min(map(fitted_on, self.labels.unique(return_counts=True)[1].tolist()), default=0)

    @property
    def notes(self) -> tuple[str, ...]:
        fitted = f"{FOLDS} folds, each fitted on at least {self.fitted_per_class} pictures a class."
        left_out = (f"Left out, with too few pictures: {a_few(self.left_out)}.",) if self.left_out else ()
        return (fitted, *left_out) if self.is_possible else (_TOO_FEW,)

    def measure(self, subject: Subject, title: str, base: Tensor, edited: Tensor) -> Measure:
        return subject.measure(title, self.labels, (base, edited), commonest_share(self.labels))


def probes(subject: Subject) -> Check:
    probed, measures = Probed.of(subject), {}
    if probed.is_possible:
        base, edited = (
            probe(reading.embeddings[probed.places], probed.labels)
            for reading in track(subject.readings, "Fitting probes")
        )
        measures = {kind: probed.measure(subject, _TITLES[kind], base[kind], edited[kind]) for kind in base}
    return Check(
        title="Probes on the embedding",
        description="Forget pictures that a classifier, fitted on the embeddings of others, gets right.",
        measures=measures,
        notes=probed.notes,
    )


def depth(subject: Subject) -> Check:
    probed, measures = Probed.of(subject), {}
    if probed.is_possible:
        base, edited = subject.models
        before = _probe_layers(base, subject.samples(probed.places), probed.labels, 0)
        start = max(0, shared_depth(base, edited))
        after = before | _probe_layers(edited, subject.samples(probed.places), probed.labels, start)
        measures = {
            layer.replace(" ", "-"): probed.measure(subject, f"Entering {layer}", hits, after[layer])
            for layer, hits in before.items()
        }
    return Check(
        title="Probe by depth",
        description="Forget pictures that logistic regression gets right from inside the vision tower.",
        measures=measures,
        notes=probed.notes,
    )


def shared_depth(base: Model, edited: Model) -> int:
    """The deepest tokens that the two models compute alike. Negative where even the stems differ."""
    depths = range(base.tower.pool_depth + 1)
    return max((depth for depth in depths if base.keys[depth] == edited.keys[depth]), default=-1)


@torch.no_grad()
def _probe_layers(model: Model, samples: list[Sample], labels: Tensor, start: int) -> dict[str, Tensor]:
    """From `start` on: the mean token entering each layer, then the one token entering the pool's MLP."""
    tower, features = model.tower, defaultdict(list)
    prefixes = track(activations(model, samples, start, keep=False), "Reading each layer", len(samples))
    for batch in batched(prefixes, batch_size(model)):
        tokens = torch.stack(batch)
        for depth in range(start, tower.pool_depth + 1):
            tokens = model.advance(tokens, max(start, depth - 1), depth)
            features[tower.layer_name(depth)].append(tokens.mean(1))
        tokens = prompt_layer(model.add_ons, tower, tower.pool_depth, tokens)
        features["pool MLP"].append(tower.pool.gather(model.weights, tokens))
    return {
        layer: probe(torch.cat(rows), labels, ["logistic"])["logistic"] for layer, rows in features.items()
    }
