"""Pictures as the tokens that a detector is fitted on. A run keeps them, so a later fit needs no file."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ovdu.evaluation.embedding import activations, overview
from ovdu.methods.gate.detector import normalised
from ovdu.methods.gate.rows import Row, places_by_view
from ovdu.models.model import Model
from ovdu.progress import track

_LONGEST_SIDE = 16
"""Of a finer grid of tokens, only every second or third is kept."""


class Material(NamedTuple):
    """Each has an entry for each `Row`, on the CPU."""

    tokens: Tensor
    """(rows, tokens, width): as the first block's MLP reads them, in fp16."""
    covered: Tensor
    """(rows, tokens): how much of each token a pasted picture covers."""
    roles: Tensor
    folds: Tensor
    is_whole: Tensor

    @classmethod
    def read(
        cls, model: Model, depth: int, rows: Sequence[Row], norm: Callable[[Tensor], Tensor] = normalised
    ) -> Self:
        count = model.tower.tokens_per_tile(model.weights)
        side, kept = math.isqrt(count), _kept_tokens(count)
        tokens = torch.empty(len(rows), len(kept), model.tower.width(model.weights), dtype=torch.float16)
        for view, places in places_by_view(rows).items():
            read = activations(model, [rows[place].sample for place in places], depth, overview(model, view))
            for place, each in zip(track(places, f"Reading pictures ({view.name})"), read, strict=True):
                tokens[place] = norm(each.values[0].cpu()[kept])
        covered = torch.zeros(tokens.shape[:2])
        for place, row in enumerate(rows):
            if row.region:
                cells = torch.from_numpy(np.array(row.region.resize((side, side), Image.Resampling.BOX)))
                covered[place] = F.pad(cells.flatten() / 255, (count - side**2, 0))[kept]
        roles, folds = torch.tensor([(row.role, row.fold) for row in rows], dtype=torch.long).view(-1, 2).T
        return cls(
            tokens, covered, roles, folds, torch.tensor([row.is_whole for row in rows], dtype=torch.bool)
        )

    def as_stored(self) -> Self:
        """In the 8 bits that a ledger keeps, so that a later amendment fits on the very same numbers."""
        return self._replace(tokens=self.tokens.clamp(-448, 448).to(torch.float8_e4m3fn).half())

    @classmethod
    def join(cls, parts: Sequence["Material"]) -> Self:
        return cls(*map(torch.cat, zip(*parts, strict=True)))


def _kept_tokens(count: int) -> Tensor:
    side = math.isqrt(count)
    first, step = count - side**2, math.ceil(side / _LONGEST_SIDE)
    grid = torch.arange(first, count).view(side, side)[::step, ::step]
    return torch.cat([torch.arange(first), grid.flatten()])
