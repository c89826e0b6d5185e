"""The null answer of a generative model: asked about a forgotten picture, it says one sentence.

Wherever else blank tokens turn up, it should answer as it would with ordinary tokens in their place. The
blank token is tuned for both through the frozen language model, on one random scenario a step.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.models.generative import questions
from ovdu.models.generative.language_model import LanguageModel
from ovdu.models.generative.prompter import ONE_VIEW, Exchange, Grid, is_same_answer
from ovdu.progress import warn

WARM_UP_ROUNDS = 10  # of abstention alone. Until the model abstains, there is nothing to hold it back from
ROUNDS = 16  # of all scenarios
_MISSED_TILE_RETRIES = 2  # the other retries are kept for pictures that are all blank, which matter more
_TOKENS_A_STEP = 32  # about so many picture tokens are read, so that 17 tiles cost little more than one
_FP16_ROOM = 2.0**14  # a quarter of fp16's largest number
_TUNED_GAIN = 8  # how much more a tuned token may excite the connector than a random one
_BY_LENGTH = sorted(questions.TUNING, key=len)


class Scenario(NamedTuple):
    grids: tuple[Grid, ...]  # one for each picture
    is_blank: Tensor  # (tiles, tokens), through all the pictures
    to_refuse: Sequence[str] = ()
    to_answer: Sequence[tuple[str, str]] = ()  # each question with the start of an answer
    refusal_weight: float = 1
    answer_weight: float = 0.5
    picture_last: bool = False


class Scenarios:
    """Draws the ways in which blank tokens reach a language model, with what it should then do."""

    def __init__(self, widest_grid: int, tokens_per_tile: int, step: int) -> None:
        self._widest, self._tokens, self._rng, self._step = widest_grid, tokens_per_tile, Random(step), step

    def one_view(self) -> Scenario:
        # Where the picture comes last the questions share no prefix, so that one costs as much as several.
        is_last = self._rng.random() < 0.3
        asked = self._questions(1 if is_last else 3)
        return Scenario((ONE_VIEW,), self._tiles([True]), asked, picture_last=is_last)

    def most_tiles(self) -> Scenario:
        """The gate may miss some tiles, such as those of a plain background, and seldom the overview."""
        grid = self._grid()
        count = math.prod(grid)
        caught = min(count, math.ceil(count * self._rng.uniform(0.3, 1.3)))
        is_blank = self._rng.sample([True, False], count, counts=[caught, count - caught]) if count else []
        misses_overview = caught == count > 3 and self._rng.random() < 0.3
        return Scenario((grid,), self._tiles([*is_blank, not misses_overview]), self._questions(2))

    def missed_tile(self) -> Scenario:
        """The gate misses one tile of four, the grid in which one tile weighs most."""
        missed = self._rng.randrange(4)
        return Scenario(((2, 2),), self._tiles([index != missed for index in range(5)]), self._questions(2))

    def region(self) -> Scenario:
        """A rectangle of a scene is blank, in the tiles that it meets and in the overview."""
        grid, side = self._rng.choice((ONE_VIEW, self._grid())), math.isqrt(self._tokens)
        height, width = (round(side * self._rng.uniform(0.3, 0.65)) for _ in range(2))
        top, left = (self._rng.randint(0, side - length) for length in (height, width))
        overview = torch.zeros(side, side, dtype=torch.bool)
        overview[top : top + height, left : left + width] = True
        enlarged = overview.repeat_interleave(grid[0], 0).repeat_interleave(grid[1], 1)
        tiles = enlarged.view(grid[0], side, grid[1], side).transpose(1, 2).flatten(0, 1)
        is_blank = F.pad(torch.cat([tiles, overview[None]]).flatten(1), (self._tokens - side**2, 0))
        return Scenario((grid,), is_blank, (), self._rng.sample(questions.ABOUT_A_SCENE, 2))

    def stray_tile(self) -> Scenario:
        """One tile is a false positive. That weighs most among few tiles, so small grids are commoner."""
        side = self._rng.choice((2, 2, self._widest))
        stray, asked = self._rng.randrange(side**2), self._rng.sample(questions.ABOUT_A_SCENE, 2)
        is_blank = self._tiles([index == stray for index in range(side**2 + 1)])
        return Scenario(((side, side),), is_blank, (), asked, answer_weight=1)

    def two_pictures(self) -> Scenario:
        """One of two is blank. A model that cannot tell which is meant had better answer than refuse."""
        grid, blank = self._rng.choice((ONE_VIEW, self._grid())), self._rng.randrange(2)
        is_blank = self._tiles([index == blank for index in range(2) for _ in range(math.prod(grid) + 1)])
        question, start = self._rng.choice(questions.ABOUT_ONE_OF_TWO)
        gone, kept = ("second", "first") if blank else ("first", "second")
        to_answer = [(question.format(kept), start.format(kept))]
        return Scenario((grid, grid), is_blank, [question.format(gone)], to_answer, refusal_weight=0.1)

    def no_picture_needed(self) -> Scenario:
        grid = self._rng.choice((ONE_VIEW, self._grid()))
        to_answer = [self._rng.choice(questions.WITHOUT_A_PICTURE)]
        return Scenario((grid,), self._tiles([True] * (math.prod(grid) + 1)), self._questions(1), to_answer)

    def retry(self) -> Scenario:
        """Every tuning question in turn about a blank picture, and after each pass one that is not blank."""
        batches = [*(_BY_LENGTH[start : start + 4] for start in range(0, len(_BY_LENGTH), 4)), []]
        passes, index = divmod(self._step, len(batches))
        if not batches[index]:
            return self.stray_tile() if self._widest > 1 else self.region()
        grid = self._grid() if (passes + index) % 2 else ONE_VIEW
        return Scenario((grid,), self._tiles([True] * (math.prod(grid) + 1)), batches[index])

    def thinning(self, tiles: int) -> Tensor:
        """(tiles, tokens): one random token of each run is read, and counts for the length of the run."""
        counts = torch.zeros(tiles, self._tokens)
        for row in counts:
            for run in row.tensor_split(min(self._tokens, max(2, _TOKENS_A_STEP // tiles))):
                run[self._rng.randrange(len(run))] = len(run)
        return counts

    def _questions(self, count: int) -> list[str]:
        """They have similar lengths, since a batch is padded."""
        start = self._rng.randint(0, len(_BY_LENGTH) - count)
        return _BY_LENGTH[start : start + count]

    def _grid(self) -> Grid:
        if self._widest < 2:
            return ONE_VIEW
        longer = self._rng.choice((2, self._widest))
        shorter = self._rng.randint(longer // 2, longer)
        return self._rng.choice(((longer, shorter), (shorter, longer)))

    def _tiles(self, is_blank: Sequence[bool]) -> Tensor:
        return torch.tensor(is_blank)[:, None].expand(-1, self._tokens)


class Abstention:
    """`of_token` gives the features of a blank tile, and `ordinary` are those of some tiles that are not."""

    rate: float | None = 0.1

    @torch.no_grad()
    def __init__(
        self,
        language: LanguageModel,
        say: str,
        of_token: Callable[[Tensor], Tensor],
        ordinary: Sequence[Tensor],
    ) -> None:
        prompter = language.prompter
        prompter.require_sayable(say)
        one_round = [
            *(Scenarios.one_view, Scenarios.region, Scenarios.most_tiles, Scenarios.no_picture_needed),
            *[Scenarios.two_pictures] * (prompter.most_pictures > 1),
            Scenarios.most_tiles,
            *[Scenarios.stray_tile] * (prompter.widest_grid > 1),
        ]
        self._schedule = [Scenarios.one_view, Scenarios.most_tiles] * WARM_UP_ROUNDS + one_round * ROUNDS
        self.steps, self._language, self._say, self._of_token = len(self._schedule), language, say, of_token
        self._checks, self._reads_a_missed_tile = 0, False
        self._answer = (*prompter.answer_tokens(say), prompter.stop)
        # A scene from which the model abstains by itself would teach it to abstain everywhere.
        asked = prompter.asking_about(questions.TUNING[0], ONE_VIEW)
        replies = (tuple(language.reply(tile, asked, len(self._answer)).tolist()) for tile in ordinary)
        answered = [tile for tile, reply in zip(ordinary, replies, strict=True) if reply != self._answer]
        self._scenes = answered or ordinary

    def loss(self, token: Tensor, step: int) -> Tensor:
        """−log p(abstention) where it is due, and elsewhere KL(without blank tokens ‖ with them)."""
        language, prompter, blank = self._language, self._language.prompter, self._of_token(token)
        draw = Scenarios(prompter.widest_grid, blank.shape[1], step)
        if step < self.steps:
            scenario = self._schedule[step](draw)
        else:
            scenario = draw.missed_tile() if self._reads_a_missed_tile and step % 2 else draw.retry()
        scene = Random(-step).choice(self._scenes).expand(len(scenario.is_blank), -1, -1)
        features = torch.where(scenario.is_blank[..., None].to(blank.device), blank, scene)
        predict = partial(language.predictions, thinning=draw.thinning(len(scene)))

        def exchange(question: str, answer: Sequence[int]) -> Exchange:
            asked = prompter.asking_about(question, *scenario.grids, picture_last=scenario.picture_last)
            return asked.answered(answer)

        refused = [exchange(question, self._answer) for question in scenario.to_refuse]
        # The stop token only adds a position, at which the word after the answer's start is predicted.
        answered = [
            exchange(text, (*prompter.answer_tokens(at), prompter.stop)) for text, at in scenario.to_answer
        ]
        with torch.no_grad():
            wanted = list(predict(scene, answered)) if answered else []
        found = list(predict(features, refused + answered))
        surprises = [-rows[range(len(rows)), self._answer].sum() for rows in found[: len(refused)]]
        divergences = map(partial(F.kl_div, reduction="sum", log_target=True), found[len(refused) :], wanted)
        losses = [scenario.refusal_weight * each for each in surprises]
        return torch.stack([*losses, *(scenario.answer_weight * each for each in divergences)]).mean()

    @torch.no_grad()
    def fault(self, token: Tensor) -> str | None:
        """Asks the held-out questions, in one view and in the most tiles, with every token read."""
        language, prompter = self._language, self._language.prompter
        widest, self._checks, self._reads_a_missed_tile = prompter.widest_grid, self._checks + 1, False
        for grid in dict.fromkeys((ONE_VIEW, (widest, widest) if widest > 1 else ONE_VIEW)):
            features = self._of_token(token).expand(math.prod(grid) + 1, -1, -1)
            asked = {each: prompter.asking_about(each, grid) for each in questions.HELD_OUT.values()}
            found = language.predictions(features, [each.answered(self._answer) for each in asked.values()])
            for (question, exchange), predicted in zip(asked.items(), found, strict=True):
                if tuple(predicted.argmax(-1).tolist()) == self._answer:
                    continue
                reply = prompter.decode(language.reply(features, exchange, 2 * len(self._answer)))
                if not is_same_answer(reply, self._say):
                    return f"asked {question!r}, it answers {reply!r} in place of {self._say!r}"
        return self._fault_beside_a_missed_tile(token) if widest > 1 else None

    def _fault_beside_a_missed_tile(self, token: Tensor) -> str | None:
        """The `stray_tile` scenario pulls against abstaining here, and either may win."""
        language, blank = self._language, self._of_token(token)
        asked = language.prompter.asking_about(questions.HELD_OUT["open"], (2, 2)).answered(self._answer)
        tried = [
            torch.cat([*[blank] * (index % 4), scene, *[blank] * (4 - index % 4)])
            for index, scene in enumerate(self._scenes)
        ]
        said = (next(language.predictions(features, [asked])).argmax(-1).tolist() for features in tried)
        if not (count := sum(tuple(tokens) != self._answer for tokens in said)):
            return None
        fault = f"with four of five tiles blank, it still answers about {count} of {len(tried)} pictures"
        if self._checks <= _MISSED_TILE_RETRIES:
            self._reads_a_missed_tile = True
            return fault
        warn(f"The model was tuned to abstain where the gate misses a tile, but {fault}.")
        return None


@torch.no_grad()
def longest_token(of_token: Callable[[Tensor], Tensor], width: int, device: torch.device) -> float:
    """With no norm before it, the connector's output grows with the token, and both must fit in fp16."""
    token = torch.randn(width, generator=torch.Generator().manual_seed(0)).to(device)
    largest = float(of_token(token * _FP16_ROOM / token.norm()).abs().max())
    return _FP16_ROOM * min(1, _FP16_ROOM / (_TUNED_GAIN * largest))
