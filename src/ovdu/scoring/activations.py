"""Running pictures to a depth of the tower, from the deepest tokens that the cache has, on every core."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import NamedTuple, TypeVar

import torch

from ovdu.cache import content_key, shared_cache
from ovdu.data.catalogue import Sample
from ovdu.data.pictures import load
from ovdu.data.views import ORIGINAL, View
from ovdu.models.devices import SMALLER_MODEL, explaining_memory, without_tf32
from ovdu.models.model import Model
from ovdu.models.tokens import Tokens
from ovdu.models.tower import PIXELS

T = TypeVar("T")
U = TypeVar("U")

_MOST_PICTURES = 32
_PROCESSOR_TOKENS = 1600
"""In a batch. Fewer leave a core's matrix units waiting for weights, and more overflow its caches."""
_MOST_THREADS = 8


def batch_size(model: Model) -> int:
    fitting = _PROCESSOR_TOKENS // model.tower.tokens_per_tile(model.weights)
    if model.is_tiled:
        return 1
    return max(1, min(fitting, _MOST_PICTURES)) if model.device.type == "cpu" else _MOST_PICTURES


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def overview(model: Model, view: View = ORIGINAL) -> View:
    """One tile that shows all of the picture."""
    return view.of_tile(-1) if model.is_tiled else view


def cache_key(depth_key: str, sample: Sample, view: View) -> str:
    return content_key(depth_key, sample.sha256, view.name)


class _Start(NamedTuple):
    sample: Sample
    depth: int
    tokens: Tokens


def activations(
    model: Model, samples: Sequence[Sample], depth: int, view: View = ORIGINAL, *, keep: bool = True
) -> Iterator[Tokens]:
    """Each picture's tokens at `depth`, on the model's device."""
    return read_tokens(model, samples, depth, Tokens.split, view, keep=keep)


def read_tokens(
    model: Model,
    samples: Sequence[Sample],
    depth: int,
    read: Callable[[Tokens], Iterable[T]],
    view: View = ORIGINAL,
    *,
    keep: bool = True,
) -> Iterator[T]:
    """For each picture, what `read` makes of it in a batch of tokens at `depth`. `keep` caches those.

    On a processor, several threads call `read` at once.
    """
    cache, device = shared_cache(), model.device
    keys = model.keys  # here, since hashing touches the device

    def deepest_start(sample: Sample) -> _Start:
        for start in range(depth, PIXELS, -1):
            if entry := cache.get(cache_key(keys[start], sample, view)):
                return _Start(
                    sample, start, Tokens(entry["tokens"], entry.get("mask"), (len(entry["tokens"]),))
                )
        pixels = model.library.preprocess(view.apply(load(sample, drop_alpha=view.drops_alpha)))
        if view.tile is not None:
            pixels = Tokens.of(pixels.values[view.tile % len(pixels.values), None])
        return _Start(sample, PIXELS, pixels)

    @torch.no_grad()
    @explaining_memory(SMALLER_MODEL)
    @without_tf32(device)
    def finish(batch: list[_Start]) -> list[T]:
        found: dict[int, Tokens] = {}
        for start in {item.depth for item in batch}:
            places = [place for place, item in enumerate(batch) if item.depth == start]
            inputs = Tokens.join([batch[place].tokens for place in places]).to(device)
            found.update(zip(places, model.advance(inputs, start, depth).split(), strict=True))
        for place, item in enumerate(batch):
            values, mask = found[place].values, found[place].mask
            if keep and item.depth < depth and cache.has_room_for(len(samples) * values.nbytes):
                entry = {"tokens": values} if mask is None else {"tokens": values, "mask": mask}
                cache.put(cache_key(keys[depth], item.sample, view), entry)
        return list(read(Tokens.join([found[place] for place in range(len(batch))])))

    size, cores = batch_size(model), torch.get_num_threads()
    if device.type != "cpu":
        starts = _in_threads(deepest_start, samples, _MOST_THREADS, window=2 * size)
        return chain.from_iterable(map(finish, batched(starts, size)))
    # A batch for each core. Cores that share one wait for the slowest at every step, which on a busy
    # machine is most of the time.
    workers = max(1, min(cores, _MOST_THREADS, len(samples)))
    batches = batched(samples, max(1, min(size, math.ceil(len(samples) / workers))))
    work = _in_threads(lambda batch: finish(list(map(deepest_start, batch))), batches, workers, workers)
    return chain.from_iterable(work)


def _in_threads(work: Callable[[T], U], items: Iterable[T], workers: int, window: int) -> Iterator[U]:
    """`map`, at most `window` items ahead of the consumer. The workers share out torch's threads."""
    pending: deque[Future[U]] = deque()
    cores = torch.get_num_threads()
    pool = ThreadPoolExecutor(
        workers, initializer=torch.set_num_threads, initargs=(max(1, cores // workers),)
    )
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > window:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)  # a worker's count is also the default of later threads
