"""What models make of pictures, computing nothing that the cache or another model already has."""

from collections import deque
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
from ovdu.scoring.activations import activations, cache_key, read_tokens

Output = dict[str, Tensor]
"""Of one picture: `embedding`, not normalised; `tokens`, its three summaries; `blank`, which tokens are; and
what its readout adds."""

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
    """`each_output`, stacked."""
    return [torch.stack(row) for row in each_output(part, models, samples, view, keep=keep)]


def each_output(
    part: str, models: Sequence[Model], samples: Sequence[Sample], view: View = ORIGINAL, *, keep: bool = True
) -> list[list[Tensor]]:
    """That part of each picture's output, for a model and each of its edits."""
    found = {
        place: [output[part].clone() for output in made]
        for place, made in read_outputs(models, samples, view, keep=keep)
    }
    return [[found[place][reader] for place in range(len(samples))] for reader in range(len(models))]


def read_outputs(
    models: Sequence[Model], samples: Sequence[Sample], view: View = ORIGINAL, *, keep: bool = True
) -> Iterator[tuple[int, list[Output]]]:
    """Each picture's place among `samples` and its output by each model, as they come to hand.

    The models' common prefix runs once. With `keep`, it is cached for the next edit.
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
    """The deepest tokens that all compute alike. Under `PIXELS` where even their pixels differ."""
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
            raise OvduError(
                f"'{model.name}' gives non-finite embeddings. If it was just edited, lower the learning_rate."
            )
    return found


def _summaries(model: Model, picture: Tokens) -> Tensor:
    """(3, width), in double precision: a mean in fp32 would round away what is left in the low bits."""
    served = model.readout.consumed(model.tower, model.weights, picture).values.cpu()
    lengths = picture.values[:, -served.shape[1] :].cpu().double().norm(dim=-1).flatten()
    rows = served.flatten(0, 1).double()
    longest = lengths.topk(min(_LONGEST_TOKENS, len(lengths))).indices
    return torch.stack([rows.mean(0), rows.amax(0), rows[longest].mean(0)])
