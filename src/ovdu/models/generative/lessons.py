"""The ways in which blank tokens reach a language model, and what it should then do."""

import math
from collections.abc import Sequence
from random import Random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.models.generative import questions
from ovdu.models.generative.prompter import ONE_VIEW, Grid

_BY_LENGTH = sorted(questions.TUNING, key=len)
_READ_A_STEP = 32
"""About how many picture tokens a step reads, so that 17 tiles cost little more than one."""


class Lesson(NamedTuple):
    grids: tuple[Grid, ...]
    """One for each picture."""
    is_blank: Tensor
    """(tiles, tokens), through all the pictures."""
    to_refuse: Sequence[str] = ()
    to_answer: Sequence[tuple[str, str]] = ()
    """Each question with the start of an answer."""
    refusal_weight: float = 1
    answer_weight: float = 0.5
    picture_last: bool = False


class Lessons:
    """Draws lessons at random."""

    def __init__(self, widest_grid: int, tokens_per_tile: int, seed: int) -> None:
        self._widest, self._tokens, self._chance = widest_grid, tokens_per_tile, Random(seed)
        self._turn = seed

    def one_view(self) -> Lesson:
        # Where the picture comes last the questions share no start, so that one costs as much as several.
        is_last = self._chance.random() < 0.3
        return Lesson((ONE_VIEW,), self._tiles([True]), self._any(1 if is_last else 3), picture_last=is_last)

    def most_tiles(self) -> Lesson:
        """The gate may miss some, such as those of a plain background. The overview is seldom one."""
        grid = self._grid()
        count = math.prod(grid)
        caught = min(count, math.ceil(count * self._chance.uniform(0.3, 1.3)))
        is_blank = self._chance.sample([True, False], count, counts=[caught, count - caught]) if count else []
        misses_overview = caught == count > 3 and self._chance.random() < 0.3
        return Lesson((grid,), self._tiles([*is_blank, not misses_overview]), self._any(2))

    def missed_tile(self) -> Lesson:
        """The gate misses one tile of four, where it weighs most."""
        missed = self._chance.randrange(4)
        return Lesson(((2, 2),), self._tiles([place != missed for place in range(5)]), self._any(2))

    def region(self) -> Lesson:
        grid = self._chance.choice((ONE_VIEW, self._grid()))
        return Lesson((grid,), self._region(*grid), (), self._chance.sample(questions.ABOUT_A_SCENE, 2))

    def stray_tile(self) -> Lesson:
        """A false alarm. Among few tiles it weighs most."""
        side = self._chance.choice((2, 2, self._widest))
        stray, asked = self._chance.randrange(side**2), self._chance.sample(questions.ABOUT_A_SCENE, 2)
        is_blank = self._tiles([place == stray for place in range(side**2 + 1)])
        return Lesson(((side, side),), is_blank, (), asked, answer_weight=1)

    def two_pictures(self) -> Lesson:
        """Where a model cannot tell which one is meant, it had better answer than refuse the retained one."""
        grid, blank = self._chance.choice((ONE_VIEW, self._grid())), self._chance.randrange(2)
        is_blank = self._tiles([place == blank for place in range(2) for _ in range(math.prod(grid) + 1)])
        question, start = self._chance.choice(questions.ABOUT_ONE_OF_TWO)
        gone, kept = ("second", "first") if blank else ("first", "second")
        to_answer = [(question.format(kept), start.format(kept))]
        return Lesson((grid, grid), is_blank, [question.format(gone)], to_answer, refusal_weight=0.1)

    def no_picture_needed(self) -> Lesson:
        grid = self._chance.choice((ONE_VIEW, self._grid()))
        to_answer = [self._chance.choice(questions.WITHOUT_A_PICTURE)]
        return Lesson((grid,), self._tiles([True] * (math.prod(grid) + 1)), self._any(1), to_answer)

    def revision(self) -> Lesson:
        """Every question in its turn, about a picture that is all blank, and now and then one that is not."""
        batches = [*(_BY_LENGTH[start : start + 4] for start in range(0, len(_BY_LENGTH), 4)), []]
        round_, place = divmod(self._turn, len(batches))
        if not batches[place]:
            return self.stray_tile() if self._widest > 1 else self.region()
        grid = self._grid() if (round_ + place) % 2 else ONE_VIEW
        return Lesson((grid,), self._tiles([True] * (math.prod(grid) + 1)), batches[place])

    def thinning(self, tiles: int) -> Tensor:
        """Of each run of a tile's tokens, one stands for all."""
        counts = torch.zeros(tiles, self._tokens)
        for row in counts:
            for run in row.tensor_split(min(self._tokens, max(2, _READ_A_STEP // tiles))):
                run[self._chance.randrange(len(run))] = len(run)
        return counts

    def _any(self, count: int) -> list[str]:
        """Questions of like lengths, since a batch is padded."""
        start = self._chance.randint(0, len(_BY_LENGTH) - count)
        return _BY_LENGTH[start : start + count]

    def _grid(self) -> Grid:
        if self._widest < 2:
            return ONE_VIEW
        longer = self._chance.choice((2, self._widest))
        shorter = self._chance.randint(longer // 2, longer)
        return self._chance.choice(((longer, shorter), (shorter, longer)))

    def _tiles(self, is_blank: Sequence[bool]) -> Tensor:
        return torch.tensor(is_blank)[:, None].expand(-1, self._tokens)

    def _region(self, rows: int, columns: int) -> Tensor:
        """A rectangle, in the tiles that it meets and in the overview."""
        side = math.isqrt(self._tokens)
        height, width = (round(side * self._chance.uniform(0.3, 0.65)) for _ in range(2))
        top, left = (self._chance.randint(0, side - length) for length in (height, width))
        overview = torch.zeros(side, side, dtype=torch.bool)
        overview[top : top + height, left : left + width] = True
        enlarged = overview.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        tiles = enlarged.view(rows, side, columns, side).transpose(1, 2).flatten(0, 1)
        class_tokens = self._tokens - side**2
        return F.pad(torch.cat([tiles, overview[None]]).flatten(1), (class_tokens, 0))
