"""The data that a gate is fitted on: which pictures (`Row`), and their tokens (`TokenData`).

The pictures are the user's, built-in ones of other styles and, for a gate that finds regions, the first
pasted into the others. A run stores the tokens, so that a later fit needs none of the files.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from enum import IntEnum
from itertools import cycle, islice
from random import Random
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ovdu.data.builtin import fitting_groups
from ovdu.data.catalogue import Sample
from ovdu.data.copies import copy_groups
from ovdu.data.pictures import as_sample, load
from ovdu.data.views import ORIGINAL, RECOMPRESSED, SHRUNK, View, pasted
from ovdu.errors import OvduError
from ovdu.evaluation.embedding import activations, embed, overview
from ovdu.evaluation.outcomes import renderings
from ovdu.examples import Examples
from ovdu.models.model import Model
from ovdu.progress import track

FOLDS = 4
# Each row costs a forward pass and about 150 kB of the ledger, so these limit the time and the size.
_MOST_AUGMENTED, _MOST_PASTED_FORGET, _MOST_PASTED_RETAIN, _TILES_PER_ROLE = 48, 64, 24, 48
_LONGEST_SIDE = 16  # of a finer grid of tokens, only every second or third is kept
_MOST_TILES_A_SIDE = 4  # the finest grid that a supported processor cuts by default


class Role(IntEnum):
    FORGET = 0
    RETAIN = 1
    BUILT_IN = 2
    PASTED = 3  # a picture to forget, inside one to retain


class Row(NamedTuple):
    sample: Sample
    role: Role
    fold: int
    view: View = ORIGINAL
    is_whole: bool = False
    """False for tiles, pasted pictures and augmented copies, which do not count in the reported figures."""
    region: Image.Image | None = None
    """The mask of what was pasted in."""


def normalised(tokens: Tensor) -> Tensor:
    """A layer norm without its gain and bias."""
    return F.layer_norm(tokens.float(), tokens.shape[-1:])


class TokenData(NamedTuple):
    """Each field has one entry for each `Row`, on the CPU. Ledgers store them under these names."""

    tokens: Tensor
    """(rows, tokens, width): as the MLP of the gate's first block reads them, in fp16."""
    covered: Tensor
    """(rows, tokens): the share of each token's patch that a pasted picture covers."""
    roles: Tensor
    folds: Tensor
    is_whole: Tensor

    @classmethod
    def read(
        cls, model: Model, depth: int, rows: Sequence[Row], norm: Callable[[Tensor], Tensor] = normalised
    ) -> Self:
        count = model.tower.tokens_per_tile(model.weights)
        side = math.isqrt(count)
        class_tokens, stride = count - side**2, math.ceil(side / _LONGEST_SIDE)
        patches = torch.arange(class_tokens, count).view(side, side)[::stride, ::stride]
        kept = torch.cat([torch.arange(class_tokens), patches.flatten()])
        tokens = torch.empty(len(rows), len(kept), model.tower.width(model.weights), dtype=torch.float16)
        covered = torch.zeros(tokens.shape[:2])
        for index, values in tokens_of(model, depth, rows):
            tokens[index] = norm(values[kept])
            if region := rows[index].region:
                cells = torch.from_numpy(np.array(region.resize((side, side), Image.Resampling.BOX)))
                covered[index] = F.pad(cells.flatten() / 255, (class_tokens, 0))[kept]
        roles, folds = torch.tensor([(row.role, row.fold) for row in rows], dtype=torch.long).view(-1, 2).T
        is_whole = torch.tensor([row.is_whole for row in rows], dtype=torch.bool)
        return cls(tokens, covered, roles, folds, is_whole)

    @classmethod
    def join(cls, parts: Sequence["TokenData"]) -> Self:
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def select(self, rows: Tensor | slice) -> Self:
        return type(self)(*(field[rows] for field in self))

    def as_stored(self) -> Self:
        """Rounded to the 8 bits that a ledger keeps, so that a later amendment fits on the same numbers."""
        return self._replace(tokens=self.tokens.clamp(-448, 448).to(torch.float8_e4m3fn).half())


def tokens_of(model: Model, depth: int, rows: Sequence[Row]) -> Iterator[tuple[int, Tensor]]:
    """Each row's index, and the (tokens, width) of its whole picture at `depth`, on the CPU."""
    for view, samples in _by_view(rows).items():
        read = activations(model, list(samples.values()), depth, overview(model, view))
        for index, tokens in zip(track(list(samples), f"Reading pictures ({view.name})"), read, strict=True):
            yield index, tokens.values[0].cpu()


def embeddings_of(model: Model, rows: Sequence[Row]) -> Tensor:
    """Each row's unit embedding."""
    found: dict[int, Tensor] = {}
    for view, samples in _by_view(rows).items():
        found |= dict(zip(samples, embed(model, list(samples.values()), view), strict=True))
    return torch.stack([found[index] for index in range(len(rows))])


def _by_view(rows: Sequence[Row]) -> dict[View, dict[int, Sample]]:
    views = dict.fromkeys(row.view for row in rows)
    return {view: {index: row.sample for index, row in enumerate(rows) if row.view == view} for view in views}


def built_in_rows(without: Collection[str] = ()) -> list[Row]:
    """All but those of the kinds named. No two folds share a source photograph, emoji or font."""
    return [
        Row(sample, Role.BUILT_IN, fold % FOLDS, is_whole=True)
        for fold, group in enumerate(fitting_groups())
        for sample in group
        if sample.domain not in without
    ]


def user_rows(train: Examples, *, augment: bool) -> list[Row]:
    """The user's pictures. A transparent one gives two rows: on white, and without its alpha channel."""
    samples, rng = (*train.samples, *train.keep), Random(train.seed)
    roles = [Role.FORGET if each else Role.RETAIN for each in (*train.is_forget, *[False] * len(train.keep))]
    given = list(map(Row, samples, roles, _folds(samples, roles, rng)))
    for role in (Role.FORGET, Role.RETAIN):
        if len({row.fold for row in given if row.role == role}) < 2:
            raise OvduError(
                f"The pictures to {role.name.lower()} are all near copies of one, so nothing shows what "
                "else a gate would take. Add other pictures."
            )
    rows = [row._replace(view=view, is_whole=True) for row in given for view in renderings(row.sample)]
    some = rng.sample(given, min(len(given), _MOST_AUGMENTED)) if augment else []
    return rows + [row._replace(view=view) for row, view in zip(some, cycle((RECOMPRESSED, SHRUNK)))]


def _folds(samples: Sequence[Sample], roles: Sequence[Role], rng: Random) -> list[int]:
    """Stratified by role, and grouped so that near copies share a fold."""
    groups = copy_groups(samples)
    firsts = rng.sample(sorted(set(groups)), len(set(groups)))
    fold_of = {first: index % FOLDS for index, first in enumerate(sorted(firsts, key=roles.__getitem__))}
    return [fold_of[group] for group in groups]


def region_rows(own: Sequence[Row], built_in: Sequence[Row], seed: int, *, tiles: bool) -> list[Row]:
    """Pictures pasted into others and, with `tiles`, crops: what a token classifier learns regions from."""
    given, rng, rows = [row for row in own if row.view == ORIGINAL], Random(f"{seed}/regions"), []
    forget, retain = ([row for row in given if row.role == role] for role in (Role.FORGET, Role.RETAIN))
    for side in (forget, retain, built_in) if tiles else ():
        rows += [_tile_of(row, rng) for row in islice(cycle(rng.sample(side, len(side))), _TILES_PER_ROLE)]
    scenes = [row for row in (*retain, *built_in) if row.sample.domain != "plain"]
    # Retained pictures are pasted too. Otherwise the classifier learns to find the edges of a pasted picture.
    sides = (forget, Role.PASTED, _MOST_PASTED_FORGET), (retain, Role.RETAIN, _MOST_PASTED_RETAIN)
    for inserts, role, most in sides:
        for insert in rng.sample(2 * inserts, min(2 * len(inserts), most)):
            # A scene of another fold would leak into the cross-validation.
            scene = rng.choice([row for row in scenes if row.fold == insert.fold] or scenes)
            picture, region = pasted(load(insert.sample), load(scene.sample), rng)
            rows.append(Row(as_sample(picture), role, insert.fold, region=region))
    return rows


def _tile_of(row: Row, rng: Random) -> Row:
    """A random square crop, of a size that a tiling processor would cut."""
    picture, cuts = load(row.sample), rng.randint(2, _MOST_TILES_A_SIDE)
    side = max(1, min(*picture.size, max(picture.size) // cuts))

    def tile() -> Image.Image:
        left, top = (rng.randint(0, length - side) for length in picture.size)
        return picture.crop((left, top, left + side, top + side))

    # The busier of two crops is taken, since a drawing's background would teach the gate to take empty paper.
    tries = 2 if row.role == Role.FORGET else 1
    return Row(as_sample(max((tile() for _ in range(tries)), key=Image.Image.entropy)), row.role, row.fold)
