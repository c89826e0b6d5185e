"""The pictures of a fit: the user's, built-in ones, and the first pasted into the others."""

from collections.abc import Collection, Sequence
from enum import IntEnum
from itertools import cycle, islice
from random import Random
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from ovdu.data.builtin import fitting_groups
from ovdu.data.catalogue import Sample
from ovdu.data.copies import copy_groups
from ovdu.data.pictures import as_sample, load
from ovdu.data.views import ORIGINAL, RECOMPRESSED, SHRUNK, View, pasted
from ovdu.errors import OvduError
from ovdu.evaluation.embedding import embed
from ovdu.evaluation.outcomes import renderings
from ovdu.examples import Examples
from ovdu.models.model import Model

FOLDS = 4
_MOST_AUGMENTED = 48
_TILES, _MOST_TILES_A_SIDE = 48, 4
"""How many are cut from each role's pictures, and the finest grid."""


class Role(IntEnum):
    FORGET = 0
    RETAIN = 1
    ORDINARY = 2
    PASTED = 3
    """A picture to forget, inside one that is not."""


_MOST_PASTED = {Role.PASTED: 64, Role.RETAIN: 24}
"""Retained pictures are pasted too, so that a detector does not learn the frame."""


class Row(NamedTuple):
    sample: Sample
    role: Role
    fold: int
    view: View = ORIGINAL
    is_whole: bool = False
    """Whether it is a picture as a person or a library would see it, and so counts in the figures."""
    region: Image.Image | None = None
    """The mask of what was pasted in."""


def ordinary_rows(without: Collection[str]) -> list[Row]:
    """A fold's pictures share no source with another's, so cross-validation shows what new ones would get."""
    return [
        Row(sample, Role.ORDINARY, fold % FOLDS, is_whole=True)
        for fold, group in enumerate(fitting_groups())
        for sample in group
        if sample.domain not in without
    ]


def own_rows(train: Examples, *, augment: bool) -> list[Row]:
    samples, chance = (*train.samples, *train.keep), Random(train.seed)
    roles = [Role.FORGET if each else Role.RETAIN for each in (*train.is_forget, *[False] * len(train.keep))]
    given = list(map(Row, samples, roles, _folds(samples, roles, chance)))
    for role in (Role.FORGET, Role.RETAIN):
        if len({row.fold for row in given if row.role == role}) < 2:
            raise OvduError(
                f"The pictures to {role.name.lower()} are all near copies of one, so nothing shows what "
                "else a gate would take. Add other pictures."
            )
    rows = [row._replace(view=view, is_whole=True) for row in given for view in renderings(row.sample)]
    if augment:
        some = chance.sample(given, min(len(given), _MOST_AUGMENTED))
        rows += [row._replace(view=(RECOMPRESSED, SHRUNK)[place % 2]) for place, row in enumerate(some)]
    return rows


def region_rows(own: Sequence[Row], ordinary: Sequence[Row], seed: int, *, tiles: bool) -> list[Row]:
    """Parts of pictures, and pictures inside others, from which a token classifier learns regions."""
    given, chance, rows = [row for row in own if row.view == ORIGINAL], Random(f"{seed}/regions"), []
    forget, retain = ([row for row in given if row.role == role] for role in (Role.FORGET, Role.RETAIN))
    if tiles:
        for side in (forget, retain, ordinary):
            rows += [_tile_of(row, chance) for row in islice(cycle(chance.sample(side, len(side))), _TILES)]
    scenes = [row for row in (*retain, *ordinary) if row.sample.domain != "plain"]
    for inserts, role in ((forget, Role.PASTED), (retain, Role.RETAIN)):
        for insert in chance.sample(2 * inserts, min(2 * len(inserts), _MOST_PASTED[role])):
            # Of the same fold, or a detector would be shown a picture that it is later tried on.
            scene = chance.choice([row for row in scenes if row.fold == insert.fold] or scenes)
            picture, region = pasted(load(insert.sample), load(scene.sample), chance)
            rows.append(Row(as_sample(picture), role, insert.fold, region=region))
    return rows


def places_by_view(rows: Sequence[Row]) -> dict[View, list[int]]:
    """Pictures are read one view at a time."""
    places: dict[View, list[int]] = {}
    for place, row in enumerate(rows):
        places.setdefault(row.view, []).append(place)
    return places


def embeddings_of(model: Model, rows: Sequence[Row]) -> Tensor:
    """Each row's unit embedding, in its own view."""
    found: dict[int, Tensor] = {}
    for view, places in places_by_view(rows).items():
        found |= dict(zip(places, embed(model, [rows[place].sample for place in places], view), strict=True))
    return torch.stack([found[place] for place in range(len(rows))])


def _tile_of(row: Row, chance: Random) -> Row:
    """A part of the picture, as a processor that cuts it into a grid would show it."""
    picture, cuts = load(row.sample), chance.randint(2, _MOST_TILES_A_SIDE)
    side = max(1, min(*picture.size, max(picture.size) // cuts))

    def tile() -> Image.Image:
        left, top = (chance.randint(0, length - side) for length in picture.size)
        return picture.crop((left, top, left + side, top + side))

    # A drawing's empty background would teach the detector to take empty paper.
    tries = 2 if row.role == Role.FORGET else 1
    return Row(as_sample(max((tile() for _ in range(tries)), key=Image.Image.entropy)), row.role, row.fold)


def _folds(samples: Sequence[Sample], roles: Sequence[Role], chance: Random) -> list[int]:
    """Each side is dealt evenly, and near copies stay together."""
    groups = copy_groups(samples)
    firsts = chance.sample(sorted(set(groups)), len(set(groups)))
    fold_of = {first: place % FOLDS for place, first in enumerate(sorted(firsts, key=roles.__getitem__))}
    return [fold_of[group] for group in groups]
