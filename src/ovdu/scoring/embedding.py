"""Embeddings, computing nothing that the cache or another model already has."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.cache import shared_cache
from ovdu.data.catalogue import Sample
from ovdu.data.views import ORIGINAL, View
from ovdu.errors import OvduError
from ovdu.models.model import Model
from ovdu.models.tokens import Tokens
from ovdu.models.tower import PIXELS
from ovdu.progress import track
from ovdu.scoring.activations import cache_key, read_tokens


def embed(model: Model, samples: Sequence[Sample], view: View = ORIGINAL) -> Tensor:
    """Unit embeddings (pictures, width), on the CPU."""
    return embed_with_each([model], samples, view)[0]


def embed_with_each(
    models: Sequence[Model], samples: Sequence[Sample], view: View = ORIGINAL
) -> list[Tensor]:
    """`embed` for a model and its edits. Their common prefix runs once, and is cached for the next edit."""
    cache, end = shared_cache(), models[0].tower.pool_depth + 1
    keys = [[cache_key(model.keys[end], sample, view) for sample in samples] for model in models]
    found = {key: entry["embedding"] for row in keys for key in row if (entry := cache.get(key))}
    shared = [depth for depth in range(PIXELS, end) if len({model.keys[depth] for model in models}) == 1]
    if not shared:
        return [embed(model, samples, view) for model in models]

    lacking: dict[tuple[int, ...], list[int]] = {}
    for index in range(len(samples)):
        if readers := tuple(place for place, row in enumerate(keys) if row[index] not in found):
            lacking.setdefault(readers, []).append(index)
    for readers, indices in lacking.items():
        read = partial(_unit_embeddings, [models[place] for place in readers], shared[-1])
        pictures = [samples[index] for index in indices]
        results = read_tokens(models[0], pictures, shared[-1], read, view, keep=len(models) > 1)
        for index, embeddings in track(
            zip(indices, results, strict=True), "Embedding pictures", len(indices)
        ):
            for place, embedding in zip(readers, embeddings, strict=True):
                found[keys[place][index]] = embedding
                cache.put(keys[place][index], {"embedding": embedding})
    return [torch.stack([found[key] for key in row]) for row in keys]


def _unit_embeddings(models: Sequence[Model], depth: int, tokens: Tokens) -> Iterator[tuple[Tensor, ...]]:
    """For each picture, its embedding by each model."""
    rows = []
    for model in models:
        last = model.advance(tokens, depth, model.tower.pool_depth)
        # A batch's pooled vectors are few rows, whose last bits would depend on how many came together.
        pictures = last.split(1 if model.device.type == "cpu" else len(last))
        embeddings = torch.cat([model.tower.pool(model.weights, each).embedding for each in pictures]).cpu()
        if not embeddings.isfinite().all():
            raise OvduError(
                f"'{model.name}' gives non-finite embeddings. If it was just edited, lower the learning_rate."
            )
        rows.append(F.normalize(embeddings, dim=-1))
    return zip(*rows, strict=True)
