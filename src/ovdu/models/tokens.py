"""A batch of pictures on its way through a vision tower."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ovdu.models.devices import send

BLANK_ABOVE = 128
"""Most entries of an erased token exceed this. A model's own outliers lie in only a few channels."""


@dataclass(frozen=True)
class Tokens:
    """A picture is one tile, unless its processor cuts it into several, which the tower reads separately."""

    values: Tensor
    """(tiles, tokens, width), or before the stem (tiles, channels, height, width)."""
    tiles: tuple[int, ...]
    """How many of the tiles, in order, belong to each picture."""

    @classmethod
    def of(cls, values: Tensor) -> Self:
        """A batch in which each picture is one tile."""
        return cls(values, (1,) * len(values))

    @classmethod
    def join(cls, parts: Sequence["Tokens"]) -> Self:
        tiles = tuple(count for part in parts for count in part.tiles)
        return cls(torch.cat([part.values for part in parts]), tiles)

    def split(self, pictures: int = 1) -> list["Tokens"]:
        """Split into batches of that many pictures."""
        groups = [self.tiles[start : start + pictures] for start in range(0, len(self), pictures)]
        return list(map(Tokens, self.values.split(list(map(sum, groups))), groups))

    def __len__(self) -> int:
        return len(self.tiles)

    def holding(self, values: Tensor) -> Self:
        """The same batch with other values."""
        return replace(self, values=values)

    def to(self, device: torch.device) -> Self:
        return self.holding(send(self.values, device))

    def are_blank(self) -> Tensor:
        """(tiles, tokens)."""
        return (self.values.abs() > BLANK_ABOVE).float().mean(-1) > 0.5

    def mean(self) -> Tensor:
        """(tiles, width)."""
        return self.values.mean(1)
