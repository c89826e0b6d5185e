"""What flows through a tower."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Self

import torch
from torch import Tensor

from ovdu.models.devices import send

BLANK_ABOVE = 128
"""Most entries of a blank token are larger. A model's own large values lie in a few channels."""


@dataclass(frozen=True)
class Tokens:
    """Of one picture or several. A tower reads each tile alone, and most pictures are one tile."""

    values: Tensor
    """(tiles, tokens, width), or before the stem (tiles, channels, height, width)."""
    mask: Tensor | None
    """(tiles, tokens), false on padding. None where there is none."""
    tiles: tuple[int, ...]
    """How many of the tiles, in order, belong to each picture."""

    @classmethod
    def of(cls, values: Tensor) -> Self:
        """One tile a picture."""
        return cls(values, None, (1,) * len(values))

    @classmethod
    def join(cls, parts: Sequence["Tokens"]) -> Self:
        masks = [part.mask for part in parts if part.mask is not None]
        tiles = tuple(count for part in parts for count in part.tiles)
        return cls(torch.cat([part.values for part in parts]), torch.cat(masks) if masks else None, tiles)

    def split(self, pictures: int = 1) -> list["Tokens"]:
        groups = [self.tiles[start : start + pictures] for start in range(0, len(self), pictures)]
        sizes = list(map(sum, groups))
        masks = repeat(None) if self.mask is None else self.mask.split(sizes)
        return list(map(Tokens, self.values.split(sizes), masks, groups))

    def __len__(self) -> int:
        return len(self.tiles)

    def holding(self, values: Tensor) -> Self:
        return replace(self, values=values)

    def to(self, device: torch.device) -> Self:
        mask = None if self.mask is None else send(self.mask, device)
        return replace(self, values=send(self.values, device), mask=mask)

    def are_blank(self) -> Tensor:
        """(tiles, tokens)."""
        return (self.values.abs() > BLANK_ABOVE).float().mean(-1) > 0.5

    def mean(self) -> Tensor:
        """(tiles, width), without the padding."""
        if self.mask is None:
            return self.values.mean(1)
        return (self.values * self.mask[..., None]).sum(1) / self.mask.sum(1, keepdim=True)
