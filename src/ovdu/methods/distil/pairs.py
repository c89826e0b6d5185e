"""The training data of `distil`: pictures, their redacted copies, and the base's activations for both."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import cycle, islice
from random import Random
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageEnhance, ImageOps
from torch import Tensor

from ovdu.cache import content_key, shared_cache
from ovdu.data.builtin.canvas import LARGE
from ovdu.data.catalogue import Sample
from ovdu.data.pictures import as_sample, is_transparent, load
from ovdu.data.views import pasted, recompress
from ovdu.evaluation.embedding import batched, cache_key, overview, read_tokens
from ovdu.models.model import Model
from ovdu.models.tokens import Tokens
from ovdu.progress import track

GREY = 128, 128, 128
SHARES = {"forget": 0.235, "pasted": 0.16, "retain": 0.19, "built-in": 0.35, "framed": 0.065}
"""Of the training pictures. "Framed" are retained pictures inside others, without which any pasted
rectangle would be a sign of the domain."""
_KEPT_TOKENS = 128
"""Of each picture, drawn at random. The trained units read one token at a time, so the rest add little."""
_PAIRS_AT_ONCE = 32


class Pair(NamedTuple):
    picture: Sample
    redacted: Sample
    """The picture with the domain painted grey. A retained picture is its own redacted copy."""
    painted: Image.Image
    """The mask of what was painted."""


@cache
def grey_picture() -> Sample:
    return as_sample(Image.new("RGB", (LARGE, LARGE), GREY))


def all_painted(sample: Sample) -> Pair:
    return Pair(sample, grey_picture(), Image.new("L", (1, 1), 255))


def _unpainted(sample: Sample) -> Pair:
    return Pair(sample, sample, Image.new("L", (1, 1), 0))


def make_pairs(
    forget: Sequence[Sample],
    retain: Sequence[Sample],
    built_in: Sequence[Sample],
    count: int,
    rng: Random,
    *,
    tiles: bool = False,
) -> list[Pair]:
    """About `count` pairs. Each list is used in its order, and random crops follow once it runs out.

    `tiles` is for a model whose processor can cut a picture into tiles, each of which the tower reads alone.
    """
    others = [*retain, *(sample for sample in built_in if sample.domain != "plain")]

    def in_scene(insert: Sample) -> tuple[Image.Image, Image.Image]:
        return pasted(load(insert), _cropped(rng.choice(rng.choice((retain, others))), rng), rng)

    def partly_painted(insert: Sample) -> Pair:
        picture, mask = in_scene(insert)
        redacted = picture.copy()
        redacted.paste(GREY, mask=mask)
        return Pair(as_sample(picture), as_sample(redacted), mask)

    made: dict[str, Iterator[Pair]] = {
        "forget": map(all_painted, _with_crops(forget, rng, tiles)),
        "pasted": map(partly_painted, cycle(forget)),
        "retain": map(_unpainted, _with_crops(retain, rng, tiles)),
        "built-in": map(_unpainted, _with_crops(built_in, rng, tiles)),
        "framed": (_unpainted(as_sample(in_scene(rng.choice(others))[0])) for _ in range(count)),
    }
    return [pair for kind, share in SHARES.items() for pair in islice(made[kind], round(share * count))]


def _with_crops(samples: Sequence[Sample], rng: Random, tiles: bool) -> Iterator[Sample]:
    for sample in samples:
        yield sample
        # The libraries drop the alpha channel, where ovdu lays a picture on white, so both must be learned.
        if is_transparent(sample):
            yield as_sample(load(sample, drop_alpha=True))
        if tiles:
            yield as_sample(_cropped(sample, rng, sides=(0.25, 0.5)))
    yield from (as_sample(_cropped(sample, rng)) for sample in cycle(samples))


def _cropped(sample: Sample, rng: Random, sides: tuple[float, float] = (0.5, 1)) -> Image.Image:
    picture = load(sample)
    side = min(picture.size) * rng.uniform(*sides)
    left, top = (rng.uniform(0, length - side) for length in picture.size)
    part = picture.resize((LARGE, LARGE), box=(left, top, left + side, top + side))
    part = ImageOps.mirror(part) if rng.random() < 0.5 else part
    return recompress(ImageEnhance.Color(part).enhance(rng.uniform(0.6, 1.4)), rng.randint(30, 95))


class Activations(NamedTuple):
    """The base's, for the same few tokens of each pair. A class token, if the tower has one, comes first."""

    inputs: Tensor
    """(pairs, tokens, blocks, width): what each trained MLP reads, after its layer norm."""
    outputs: Tensor
    """(pairs, tokens, width): the residual stream where the readout reads it."""
    targets: Tensor
    """The same for the redacted picture."""
    painted: Tensor
    """(pairs, tokens): whether the token's patch was painted. A class token is only if every patch was."""


@torch.no_grad()
def record(model: Model, pairs: Sequence[Pair], blocks: range) -> Activations:
    """Run the base once on each picture and on its redacted copy. Training needs no further forward pass."""
    first = int(model.tower.stem.class_token is not None)
    patches = model.tower.tokens_per_tile(model.weights) - first
    generator = torch.Generator().manual_seed(0)

    # A grey picture's tokens differ only by position, which a unit cannot see. A painted patch therefore aims
    # at their mean: aiming at its own position's token would leave part of the picture's token in place.
    (of_grey,) = _forward(model, [grey_picture()], blocks, 1).values()
    grey = of_grey["outputs"].float()
    mean = F.layer_norm(grey[first:], grey.shape[-1:]).mean(0) * grey.std(-1).median()
    grey = torch.cat([grey[:first], mean.expand(patches, -1)]).bfloat16()

    def row(pair: Pair, own: dict[str, Tensor], redacted: dict[str, Tensor]) -> tuple[Tensor, ...]:
        cells = pair.painted.resize((math.isqrt(patches),) * 2, Image.Resampling.BOX)
        painted = torch.from_numpy(np.asarray(cells) > 127).flatten()
        painted = F.pad(painted, (first, 0), value=bool(painted.all()))
        kept = F.pad(torch.randperm(patches, generator=generator)[:_KEPT_TOKENS] + first, (first, 0))
        targets = torch.where(painted[:, None], grey, redacted["outputs"])
        return own["inputs"][kept], own["outputs"][kept], targets[kept], painted[kept]

    stacked: list[Tensor] = []
    for some in batched(enumerate(track(pairs, "Recording the base")), _PAIRS_AT_ONCE):
        found = _forward(model, [sample for _, pair in some for sample in pair[:2]], blocks, len(pairs))
        for place, pair in some:
            parts = row(pair, found[pair.picture.sha256], found[pair.redacted.sha256])
            # Filled in place, since stacking a list would need the memory twice.
            stacked = stacked or [part.new_empty(len(pairs), *part.shape) for part in parts]
            for whole, part in zip(stacked, parts, strict=True):
                whole[place] = part
    return Activations(*stacked)


def _forward(
    model: Model, samples: Sequence[Sample], blocks: range, total: int
) -> dict[str, dict[str, Tensor]]:
    """Each picture's `inputs` and `outputs`, by its hash.

    They are cached for a run that starts again, if the cache has room for the `total` pictures of the run.
    """
    tower, weights, view = model.tower, model.weights, overview(model)
    depth = model.readout.depth(tower)

    def read(tokens: Tokens) -> list[dict[str, Tensor]]:
        stream, inputs = tokens.values, []
        for block in tower.blocks[blocks.start : blocks.stop]:
            _, stream = block.attend(weights, stream)
            inputs.append(block.mlp.norm(weights, stream))
            stream = block.mlp(weights, stream)
        outputs = model.advance(tokens.holding(stream), blocks.stop, depth).values
        both = (each.bfloat16().cpu() for each in (torch.stack(inputs, dim=2), outputs))
        return [{"inputs": one.clone(), "outputs": other.clone()} for one, other in zip(*both, strict=True)]

    def key(sample: Sample) -> str:
        return cache_key(content_key("distil", model.keys[depth], blocks), sample, view)

    distinct = {sample.sha256: sample for sample in samples}
    found = {
        sha256: entry for sha256, sample in distinct.items() if (entry := shared_cache().get(key(sample)))
    }
    missing = [sample for sha256, sample in distinct.items() if sha256 not in found]
    computed = read_tokens(model, missing, blocks.start, read, view, keep=False)
    for sample, entry in zip(missing, computed, strict=True):
        if shared_cache().has_room_for(total * sum(each.nbytes for each in entry.values())):
            shared_cache().put(key(sample), entry)
        found[sample.sha256] = entry
    return found
