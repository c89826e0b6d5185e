"""Running pictures through a model, computing nothing that the cache or another model already has."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.cache import Cache, content_key, shared_cache
from ovdu.data.catalogue import Sample
from ovdu.data.pictures import load
from ovdu.data.views import ORIGINAL, View
from ovdu.errors import OvduError
from ovdu.models.devices import SMALLER_MODEL, explaining_memory, send
from ovdu.models.model import Model
from ovdu.models.tower import PIXELS
from ovdu.progress import track

T = TypeVar("T")
U = TypeVar("U")

_ACCELERATOR_BATCH = 32
_MAX_READERS = 8


def batch_size(model: Model) -> int:
    """One picture fills a processor, and alone it gives the same bits whatever else was cached."""
    return 1 if model.device.type == "cpu" else _ACCELERATOR_BATCH


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def embed(model: Model, samples: Sequence[Sample], view: View = ORIGINAL) -> Tensor:
    """Unit embeddings (pictures, width), on the CPU."""
    return embed_with_each([model], samples, view)[0]


@torch.no_grad()
def embed_with_each(
    models: Sequence[Model], samples: Sequence[Sample], view: View = ORIGINAL
) -> list[Tensor]:
    """`embed` for a model and its edits. Their common prefix runs once, and is cached for the next edit."""
    cache, first = shared_cache(), models[0]
    end = first.tower.pool_depth + 1
    keys = [[_key(model, end, sample, view) for sample in samples] for model in models]
    found = {key: entry["embedding"] for row in keys for key in row if (entry := cache.get(key))}
    missing = [index for index in range(len(samples)) if any(row[index] not in found for row in keys)]
    shared = [depth for depth in range(PIXELS, end) if len({model.keys[depth] for model in models}) == 1]
    if not shared:
        return [embed(model, samples, view) for model in models]

    prefixes = activations(
        first, [samples[index] for index in missing], shared[-1], view, keep=len(models) > 1
    )
    work = track(zip(missing, prefixes, strict=True), "Embedding pictures", len(missing))
    with explaining_memory(SMALLER_MODEL):
        for batch in batched(work, batch_size(first)):
            inputs = torch.stack([prefix for _, prefix in batch])
            for model, row in zip(models, keys, strict=True):
                if any(row[index] not in found for index, _ in batch):
                    for (index, _), embedding in zip(
                        batch, _unit_embeddings(model, inputs, shared[-1]), strict=True
                    ):
                        found[row[index]] = embedding
                        cache.put(row[index], {"embedding": embedding})
    return [torch.stack([found[key] for key in row]) for row in keys]


def _unit_embeddings(model: Model, inputs: Tensor, depth: int) -> Tensor:
    embeddings = model.forward(inputs, depth).embedding.cpu()
    if not embeddings.isfinite().all():
        raise OvduError(
            f"'{model.name}' gives non-finite embeddings. If it was just edited, lower the learning_rate."
        )
    return F.normalize(embeddings, dim=-1)


class _Start(NamedTuple):
    sample: Sample
    depth: int
    tensor: Tensor


def activations(
    model: Model, samples: Sequence[Sample], depth: int, view: View = ORIGINAL, *, keep: bool = True
) -> Iterator[Tensor]:
    """Each picture's tokens at `depth`, on the model's device, from the deepest prefix that is cached."""
    cache = shared_cache()
    size = batch_size(model)
    starts = _ahead(lambda sample: _deepest_start(cache, model, sample, depth, view), samples, 2 * size)
    for batch in batched(starts, size):
        results: dict[int, Tensor] = {}
        for start in {item.depth for item in batch}:
            places = [place for place, item in enumerate(batch) if item.depth == start]
            inputs = send(torch.stack([batch[place].tensor for place in places]), model.device)
            with torch.no_grad(), explaining_memory(SMALLER_MODEL):
                results.update(zip(places, model.advance(inputs, start, depth), strict=True))
        for place, item in enumerate(batch):
            if keep and item.depth < depth and cache.has_room_for(len(samples) * results[place].nbytes):
                cache.put(_key(model, depth, item.sample, view), {"tokens": results[place]})
            yield results[place]


def _deepest_start(cache: Cache, model: Model, sample: Sample, depth: int, view: View) -> _Start:
    for start in range(depth, PIXELS, -1):
        if entry := cache.get(_key(model, start, sample, view)):
            return _Start(sample, start, entry["tokens"])
    return _Start(sample, PIXELS, model.library.preprocess(view.apply(load(sample.picture))))


def _key(model: Model, depth: int, sample: Sample, view: View) -> str:
    return content_key(model.keys[depth], sample.sha256, view.name)


def _ahead(read: Callable[[T], U], items: Iterable[T], window: int) -> Iterator[U]:
    """`map`, with threads reading a bounded way ahead of the consumer."""
    pending: deque[Future[U]] = deque()
    with ThreadPoolExecutor(min(window // 2, _MAX_READERS)) as pool:
        for item in items:
            pending.append(pool.submit(read, item))
            if len(pending) > window:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
