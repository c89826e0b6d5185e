"""The null answer of a model that talks: whatever it is asked about a gated picture, it says one thing."""

import random
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from ovdu.models.generative.questions import HELD_OUT, TUNING
from ovdu.models.generative.speaker import Size, Speaker, is_same_answer

_STEPS = 100
_TILED_STEPS = 60
"""More, on mixes of tiles. They come last, since each costs as much as several on one view."""
_QUESTIONS_A_STEP = 4
_SHAPES = ((400, 100), (100, 400), (400, 200), (300, 400), (400, 400))
"""Which the processor cuts into different grids."""


class Abstention:
    """`of_token` gives the features of a gated tile, and `ordinary` those of some tiles that are not."""

    rate = 0.1

    def __init__(
        self,
        speaker: Speaker,
        say: str,
        of_token: Callable[[Tensor], Tensor],
        ordinary: Callable[[], Sequence[Tensor]],
        longest: float | None,
    ) -> None:
        speaker.require_sayable(say)
        self.steps = _STEPS + (_TILED_STEPS if speaker.is_tiled else 0)
        self.longest = longest
        self._speaker, self._say, self._of_token, self._ordinary = speaker, say, of_token, cache(ordinary)
        self._answer = (*speaker.words(say), speaker.stop)

    def loss(self, token: Tensor, step: int) -> Tensor:
        """The answer's negative log-likelihood a token, after a few of the tuning questions."""
        chance = random.Random(step)
        features = self._of_token(token)
        size = chance.choice(_SHAPES) if step >= _STEPS and step % 4 else None
        if size:
            features = self._mix(features, size, chance)
        # Where the picture comes last the questions share no start, so that one costs as much as several.
        picture_last = step % 5 == 2
        questions = _questions(step)[: 1 if picture_last else None]
        exchanges = [
            self._speaker.asking(question, size, picture_last=picture_last).answered(self._answer)
            for question in questions
        ]
        return -self._speaker.log_likelihoods(features, exchanges).mean() / len(self._answer)

    @torch.no_grad()
    def fault(self, token: Tensor) -> str | None:
        features = self._of_token(token)
        size = _SHAPES[-1] if self._speaker.is_tiled else None
        features = features.expand(self._speaker.tiles(size), -1, -1)
        for question in HELD_OUT.values():
            exchange = self._speaker.asking(question, size)
            reply = self._speaker.decode(self._speaker.reply(features, exchange, 2 * len(self._answer)))
            if not is_same_answer(reply, self._say):
                return f"asked {question!r}, it answers {reply!r} in place of {self._say!r}"
        return None

    def _mix(self, gated: Tensor, size: Size, chance: random.Random) -> Tensor:
        """A tiled picture of which the gate caught a part. The overview is last, and is seldom missed."""
        caught = chance.uniform(0.2, 1.2)
        is_gated = [chance.random() < caught for _ in range(self._speaker.tiles(size) - 1)]
        is_gated.append(caught < 0.7 or chance.random() < 0.8)
        return torch.cat([gated if each else chance.choice(self._ordinary()) for each in is_gated])


def _questions(step: int) -> list[str]:
    """Each comes once before any comes again."""
    epoch, place = divmod(step, len(TUNING) // _QUESTIONS_A_STEP)
    return random.Random(epoch).sample(TUNING, len(TUNING))[place * _QUESTIONS_A_STEP :][:_QUESTIONS_A_STEP]
