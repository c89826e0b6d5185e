"""What a gate is fitted on, as features. A run keeps it, so that a later fit needs no picture."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ovdu.data.catalogue import Sample
from ovdu.data.views import MIRRORED, ORIGINAL, RECOMPRESSED, SHRUNK, View
from ovdu.gate.detector import Rows
from ovdu.gate.sites import SITES
from ovdu.models.ledger import SiteName
from ovdu.models.model import Model
from ovdu.models.tokens import Tokens
from ovdu.progress import track
from ovdu.scoring.activations import read_tokens

FOLDS = 8
_VIEWS = (RECOMPRESSED, SHRUNK, MIRRORED)
_TILES = (5, 10, 0, 15, 6, 9, 3, 12, 1, 14, 7, 8, 2, 13, 4, 11)
"""Of a grid of 4 by 4, in pairs."""


class Evidence(NamedTuple):
    features: Tensor
    sides: Tensor
    targets: Tensor
    folds: Tensor
    is_plain: Tensor
    """Whether the row is a picture as it is, and no view or tile of one."""
    is_held_out: Tensor
    """Whether it was left out of the fit that was measured."""
    pictures: Tensor
    """The name and hash of each plain row, as the bytes of a JSON list."""
    canaries: Tensor
    """The tokens of two pictures that the gate must always take."""

    def rows(self, *, held_out: bool) -> Rows:
        """All of them, or those that leave the held-out pictures held out."""
        return Rows(*(column[~self.is_held_out] if held_out else column for column in self[:4]))

    def named(self) -> list[tuple[str, str]]:
        return [(name, sha256) for name, sha256 in json.loads(self.pictures.numpy().tobytes())]

    def with_held_out(
        self, samples: Sequence[Sample], features: Tensor, sides: Tensor, targets: Tensor
    ) -> Self:
        places = torch.arange(len(samples))
        new = (features, sides, targets, places % FOLDS, places >= 0, places >= 0)
        columns = {
            name: torch.cat([getattr(self, name), more])
            for name, more in zip(self._fields, new, strict=False)
        }
        return self._replace(**columns, pictures=encoded(samples, self.named()))


def encoded(samples: Sequence[Sample], earlier: Sequence[tuple[str, str]] = ()) -> Tensor:
    text = json.dumps([*earlier, *((sample.name, sample.sha256) for sample in samples)])
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def whole(model: Model, view: View = ORIGINAL) -> View:
    """One tile that shows all of the picture."""
    return view.of_tile(-1) if model.is_tiled else view


def read_features(
    model: Model, site: SiteName, depths: Sequence[int], samples: Sequence[Sample], view: View
) -> Tensor:
    """(pictures, depths, width), on the CPU, in one pass. `view` must be of one tile."""

    def read(tokens: Tokens) -> Tensor:
        found = []
        for start, depth in zip((depths[0], *depths), depths, strict=False):
            tokens = model.advance(tokens, start, depth)
            found.append(SITES[site].features(model, depth, tokens).cpu())
        return torch.stack(found, 1)

    pictures = read_tokens(model, samples, depths[0], read, view)
    empty = torch.empty(0, len(depths), model.tower.width(model.weights))
    return torch.cat(
        [empty, *(each[None] for each in track(pictures, f"Reading pictures ({view.name})", len(samples)))]
    )


def views_to_fit(
    model: Model, samples: Sequence[Sample], *, augment: bool
) -> Iterator[tuple[View, list[int]]]:
    """Each view with the pictures that it is taken of, the plain one first.

    They are chosen by the picture's bytes, so that every run and seed asks the cache for the same ones.
    """
    numbers = [int(sample.sha256, 16) for sample in samples]

    def among(kinds: int, kind: int) -> list[int]:
        return [index for index, number in enumerate(numbers) if number % kinds == kind]

    yield whole(model), list(range(len(samples)))
    for kind, view in enumerate(_VIEWS if augment else ()):
        yield whole(model, view), among(len(_VIEWS), kind)
    for place, tile in enumerate(_TILES if model.is_tiled else ()):
        yield ORIGINAL.of_tile(tile), among(len(_TILES) // 2, place // 2)
