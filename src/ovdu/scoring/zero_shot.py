"""Text features of class names, and a model's answers among them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.cache import content_key, shared_cache
from ovdu.data.catalogue import Sample
from ovdu.data.views import ORIGINAL, View
from ovdu.models.devices import without_tf32
from ovdu.models.model import Model
from ovdu.models.readout import TextReadout
from ovdu.progress import track
from ovdu.scoring.activations import batch_size, batched
from ovdu.scoring.speech import of_features


@torch.no_grad()
def text_features(
    model: Model, names: Sequence[str], templates: Sequence[str], tower: TextReadout | None = None
) -> Tensor:
    """A unit vector for each name, on the CPU: the mean over the templates. A detector names its `tower`."""
    tower = tower or model.text
    cache, tokens = shared_cache(), tower.tokenize(names, templates)
    rows = tokens.flatten(0, 1)
    keys = [content_key(model.readout_key, row) for row in rows.tolist()]
    found = {key: entry["text"] for key in keys if (entry := cache.get(key))}
    missing = [index for index, key in enumerate(keys) if key not in found]
    # Alone on a processor, a prompt gives the same bits whatever else was cached.
    size = 1 if model.device.type == "cpu" else batch_size(model)
    for batch in batched(track(missing, "Reading prompts"), size):
        with without_tf32(model.device):
            encoded = tower.encode(rows[batch]).cpu()
        for index, feature in zip(batch, encoded, strict=True):
            found[keys[index]] = feature
            cache.put(keys[index], {"text": feature})
    features = torch.stack([found[key] for key in keys]).unflatten(0, tokens.shape[:2])
    return F.normalize(features.mean(1), dim=-1)


class Seen(NamedTuple):
    """Pictures, and what a model has made of them so far."""

    model: Model
    samples: Sequence[Sample]
    embeddings: Tensor
    view: View = ORIGINAL

    def text(self, tower: TextReadout, names: Sequence[str], templates: Sequence[str]) -> Tensor:
        return text_features(self.model, names, templates, tower)

    def each(self, asked: object, ask: Callable[[Tensor, tuple[int, int] | None], Tensor]) -> Tensor:
        samples = track(self.samples, "Scoring the classes' names")
        return torch.stack([of_features(self.model, sample, self.view, asked, ask) for sample in samples])


def probabilities(seen: Seen, names: Sequence[str], templates: Sequence[str]) -> Tensor:
    return seen.model.readout.probabilities(seen, names, templates)


class Answers(NamedTuple):
    labels: Tensor
    """The index of each picture's likeliest label."""
    confidence: Tensor


def answer(seen: Seen, names: Sequence[str], templates: Sequence[str]) -> Answers:
    confidence, labels = probabilities(seen, names, templates).max(-1)
    return Answers(labels, confidence)
