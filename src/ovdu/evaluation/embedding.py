"""Running pictures through models, without computing anything that the cache already holds."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, islice
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.cache import content_key, shared_cache
from ovdu.data.catalogue import Sample
from ovdu.data.pictures import load
from ovdu.data.views import ORIGINAL, View
from ovdu.errors import NonFiniteError
from ovdu.models.devices import SMALLER_MODEL, explaining_memory, without_tf32
from ovdu.models.model import Model
from ovdu.models.tokens import Tokens
from ovdu.models.tower import PIXELS
from ovdu.progress import track

T = TypeVar("T")
U = TypeVar("U")

_MOST_PICTURES = 32
_CPU_BATCH_TOKENS = 1600
"""The tokens in a batch on a CPU. With fewer it waits for weights, and more overflow its caches."""
_MOST_THREADS = 8


def batch_size(model: Model) -> int:
    fitting = _CPU_BATCH_TOKENS // model.tower.tokens_per_tile(model.weights)
    if model.is_tiled:
        return 1
    return max(1, min(fitting, _MOST_PICTURES)) if model.device.type == "cpu" else _MOST_PICTURES


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def overview(model: Model, view: View = ORIGINAL) -> View:
    """The view as a single tile that shows the whole picture. A processor that tiles gives that one last."""
    return view.of_tile(-1) if model.is_tiled else view


def cache_key(depth_key: str, sample: Sample, view: View) -> str:
    return content_key(depth_key, sample.sha256, view.name)


class _Start(NamedTuple):
    """The deepest tokens of a picture that the cache holds, or else its pixels."""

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
    """Run the pictures to `depth` in batches, and yield what `read` returns for each picture of a batch.

    With `keep`, the tokens at that depth are cached. On a CPU, several threads call `read` at once.
    """
    cache, device = shared_cache(), model.device
    keys = model.keys  # computed in this thread, since hashing touches the device

    def deepest_start(sample: Sample) -> _Start:
        for start in range(depth, PIXELS, -1):
            if entry := cache.get(cache_key(keys[start], sample, view)):
                return _Start(sample, start, Tokens(entry["tokens"], (len(entry["tokens"]),)))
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
            values = found[place].values
            if keep and item.depth < depth and cache.has_room_for(len(samples) * values.nbytes):
                cache.put(cache_key(keys[depth], item.sample, view), {"tokens": values})
        return list(read(Tokens.join([found[place] for place in range(len(batch))])))

    size, cores = batch_size(model), torch.get_num_threads()
    if device.type != "cpu":
        starts = _in_threads(deepest_start, samples, _MOST_THREADS, window=2 * size)
        return chain.from_iterable(map(finish, batched(starts, size)))
    # Each core gets a batch of its own. Cores that share a batch wait for the slowest at every operation,
    # which on a busy machine is most of the time.
    workers = max(1, min(cores, _MOST_THREADS, len(samples)))
    batches = batched(samples, max(1, min(size, math.ceil(len(samples) / workers))))
    work = _in_threads(lambda batch: finish(list(map(deepest_start, batch))), batches, workers, workers)
    return chain.from_iterable(work)


def _in_threads(work: Callable[[T], U], items: Iterable[T], workers: int, window: int) -> Iterator[U]:
    """Like `map`, and at most `window` items ahead of the consumer. The workers divide torch's threads."""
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


Output = dict[str, Tensor]
"""A model's output for one picture. `embedding` is not normalised, `tokens` holds the `TOKEN_SUMMARIES`,
and `blank` says which tokens are blank. A readout that reads every token adds `features`."""

TOKEN_SUMMARIES = ("mean", "maximum", "longest")
_LONGEST_TOKENS = 4


def embed(
    model: Model, samples: Sequence[Sample], view: View = ORIGINAL, *, through: int | None = None
) -> Tensor:
    """Unit embeddings (pictures, width), on the CPU. The cache keeps the tokens at depth `through` too."""
    size = 4 * model.tower.tokens_per_tile(model.weights) * model.tower.width(model.weights)
    if through is not None and shared_cache().has_room_for(len(samples) * size):
        deque(track(activations(model, samples, through, view), "Reading pictures", len(samples)), maxlen=0)
    return embed_with_each([model], samples, view)[0] if samples else torch.empty(0, 0)


def embed_with_each(
    models: Sequence[Model], samples: Sequence[Sample], view: View = ORIGINAL
) -> list[Tensor]:
    return [F.normalize(rows, dim=-1) for rows in outputs("embedding", models, samples, view)]


def outputs(
    part: str, models: Sequence[Model], samples: Sequence[Sample], view: View = ORIGINAL, *, keep: bool = True
) -> list[Tensor]:
    """For each model, that part of its outputs as one tensor with a row for each picture."""
    return [torch.stack(row) for row in each_output(part, models, samples, view, keep=keep)]


def each_output(
    part: str, models: Sequence[Model], samples: Sequence[Sample], view: View = ORIGINAL, *, keep: bool = True
) -> list[list[Tensor]]:
    """For each model, that part of each picture's output. The sizes may differ, as with tiles."""
    found = {
        place: [output[part].clone() for output in made]
        for place, made in read_outputs(models, samples, view, keep=keep)
    }
    return [[found[place][reader] for place in range(len(samples))] for reader in range(len(models))]


def read_outputs(
    models: Sequence[Model], samples: Sequence[Sample], view: View = ORIGINAL, *, keep: bool = True
) -> Iterator[tuple[int, list[Output]]]:
    """Yield each picture's index in `samples` and its output from each model, cached pictures first.

    The layers that the models share run once. With `keep`, their result is cached for the next edit.
    """
    cache, shared = shared_cache(), shared_depth(models)

    def alone(model: Model, sample: Sample) -> Output:
        return cache.get(output_key(model, sample, view)) or next(read_outputs([model], [sample], view))[1][0]

    lacking: dict[tuple[Model, ...], list[int]] = {}
    for place, sample in enumerate(samples):
        stored = [cache.get(output_key(model, sample, view)) for model in models]
        readers = tuple(model for model, entry in zip(models, stored, strict=True) if not entry)
        if readers and shared >= PIXELS:
            lacking.setdefault(readers, []).append(place)
        else:
            yield place, [entry or alone(model, sample) for model, entry in zip(models, stored, strict=True)]
    for readers, places in lacking.items():
        pictures, read = [samples[place] for place in places], partial(_outputs, readers, shared)
        results = read_tokens(models[0], pictures, shared, read, view, keep=keep and len(models) > 1)
        for place, made in track(zip(places, results, strict=True), "Embedding pictures", len(places)):
            new = dict(zip(readers, made, strict=True))
            for model, output in new.items():
                cache.put(output_key(model, samples[place], view), output)
            yield place, [new.get(model) or alone(model, samples[place]) for model in models]


def shared_depth(models: Sequence[Model]) -> int:
    """The greatest depth at which all the models have equal tokens. Below `PIXELS` if their pixels differ."""
    depths = range(PIXELS, min(model.readout.depth(model.tower) for model in models) + 1)
    return max(
        (depth for depth in depths if len({model.keys[depth] for model in models}) == 1), default=PIXELS - 1
    )


def output_key(model: Model, sample: Sample, view: View) -> str:
    return cache_key(model.keys[model.tower.pool_depth + 1], sample, view)


def _outputs(models: Sequence[Model], depth: int, tokens: Tokens) -> Iterator[tuple[Output, ...]]:
    """For each picture, its output by each model."""
    return zip(*(read_out(model, tokens, depth) for model in models), strict=True)


def read_out(model: Model, tokens: Tokens, depth: int) -> list[Output]:
    """Each picture's output, on the CPU, from its tokens at `depth`."""
    last = model.advance(tokens, depth, model.readout.depth(model.tower))
    found = []
    for picture, output in zip(
        last.split(), model.readout.read(model.tower, model.weights, last), strict=True
    ):
        found.append(
            {name: tensor.cpu() for name, tensor in output.items()}
            | {"tokens": _summaries(model, picture), "blank": picture.are_blank().cpu()}
        )
        if not found[-1]["embedding"].isfinite().all():
            raise NonFiniteError(
                f"'{model.name}' gives non-finite embeddings. If it was just edited, lower the learning_rate."
            )
    return found


def _summaries(model: Model, picture: Tokens) -> Tensor:
    """The `TOKEN_SUMMARIES` as (3, width). In fp32, a mean would round away what the low bits leak."""
    served = model.readout.consumed(model.tower, model.weights, picture).values.cpu()
    lengths = picture.values[:, -served.shape[1] :].cpu().double().norm(dim=-1).flatten()
    rows = served.flatten(0, 1).double()
    longest = lengths.topk(min(_LONGEST_TOKENS, len(lengths))).indices
    return torch.stack([rows.mean(0), rows.amax(0), rows[longest].mean(0)])
