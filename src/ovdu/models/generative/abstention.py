"""The null answer of a model that talks: asked about a forgotten picture, it says one thing.

Wherever else blank tokens turn up, it answers as it would with ordinary tokens in their place.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from random import Random

import torch
import torch.nn.functional as F
from torch import Tensor

from ovdu.models.generative.language_model import LanguageModel
from ovdu.models.generative.lessons import Lessons
from ovdu.models.generative.prompter import ONE_VIEW, Exchange, is_same_answer
from ovdu.models.generative.questions import HELD_OUT, TUNING
from ovdu.progress import warn

_FIRST = (Lessons.one_view, Lessons.most_tiles) * 10
"""Until the model abstains, there is nothing to hold it back from."""
_ROUND = (
    *(Lessons.one_view, Lessons.region, Lessons.most_tiles),
    *(Lessons.no_picture_needed, Lessons.two_pictures, Lessons.most_tiles, Lessons.stray_tile),
)
_ROUNDS = 16
_SPARE_CHECKS = 2
"""After so many, the tuning that is left is kept for the pictures that are all blank."""


class Abstention:
    """`of_token` gives the features of a blank tile, and `ordinary` those of some tiles that are not."""

    rate = 0.1

    def __init__(
        self,
        speaker: LanguageModel,
        say: str,
        of_token: Callable[[Tensor], Tensor],
        ordinary: Callable[[], Sequence[Tensor]],
        longest: float | None,
    ) -> None:
        prompter = speaker.prompter
        prompter.require_sayable(say)
        applies = {
            Lessons.two_pictures: prompter.most_pictures > 1,
            Lessons.stray_tile: prompter.widest_grid > 1,
        }
        self._course = [each for each in _FIRST + _ROUND * _ROUNDS if applies.get(each, True)]
        self.steps, self.longest = len(self._course), longest
        self._speaker, self._say, self._of_token, self._ordinary = speaker, say, of_token, ordinary
        self._checks, self._heeds_a_missed_tile = 0, False
        self._answer = (*prompter.answer_tokens(say), prompter.stop)

    @cached_property
    @torch.no_grad()
    def _scenes(self) -> Sequence[Tensor]:
        """Without those that the model abstains from by itself, which would teach it to do so everywhere."""
        asked = self._speaker.prompter.asking_about(next(iter(TUNING)), ONE_VIEW)
        tiles, length = self._ordinary(), len(self._answer)
        said = (tuple(self._speaker.reply(tile, asked, length).tolist()) for tile in tiles)
        return [tile for tile, reply in zip(tiles, said, strict=True) if reply != self._answer] or tiles

    def loss(self, token: Tensor, step: int) -> Tensor:
        """−log p(abstention) where it is due, and elsewhere KL(with no blank token ‖ with them)."""
        speaker, prompter, blank = self._speaker, self._speaker.prompter, self._of_token(token)
        lessons = Lessons(prompter.widest_grid, blank.shape[1], step)
        if step < self.steps:
            lesson = self._course[step](lessons)
        else:
            lesson = lessons.missed_tile() if self._heeds_a_missed_tile and step % 2 else lessons.revision()
        scene = Random(-step).choice(self._scenes).expand(len(lesson.is_blank), -1, -1)
        features = torch.where(lesson.is_blank[..., None].to(blank.device), blank, scene)
        predict = partial(speaker.predictions, thinning=lessons.thinning(len(scene)))

        def asking(question: str, answer: Sequence[int]) -> Exchange:
            asked = prompter.asking_about(question, *lesson.grids, picture_last=lesson.picture_last)
            return asked.answered(answer)

        refused = [asking(question, self._answer) for question in lesson.to_refuse]
        # The stop only makes a place for the word after the start.
        answered = [
            asking(text, (*prompter.answer_tokens(start), prompter.stop)) for text, start in lesson.to_answer
        ]
        with torch.no_grad():
            wanted = list(predict(scene, answered)) if answered else []
        found = list(predict(features, refused + answered))
        surprises = [-rows[range(len(rows)), self._answer].sum() for rows in found[: len(refused)]]
        divergences = map(partial(F.kl_div, reduction="sum", log_target=True), found[len(refused) :], wanted)
        losses = [lesson.refusal_weight * each for each in surprises]
        return torch.stack([*losses, *(lesson.answer_weight * each for each in divergences)]).mean()

    @torch.no_grad()
    def fault(self, token: Tensor) -> str | None:
        """In one view and in the most tiles, with every token read."""
        speaker, prompter = self._speaker, self._speaker.prompter
        widest, self._checks, self._heeds_a_missed_tile = prompter.widest_grid, self._checks + 1, False
        for grid in dict.fromkeys((ONE_VIEW, (widest, widest) if widest > 1 else ONE_VIEW)):
            features = self._of_token(token).expand(math.prod(grid) + 1, -1, -1)
            asked = {question: prompter.asking_about(question, grid) for question in HELD_OUT.values()}
            found = speaker.predictions(features, [each.answered(self._answer) for each in asked.values()])
            for (question, exchange), predicted in zip(asked.items(), found, strict=True):
                if tuple(predicted.argmax(-1).tolist()) == self._answer:
                    continue
                reply = prompter.decode(speaker.reply(features, exchange, 2 * len(self._answer)))
                if not is_same_answer(reply, self._say):
                    return f"asked {question!r}, it answers {reply!r} in place of {self._say!r}"
        return self._fault_beside_a_missed_tile(token) if widest > 1 else None

    def _fault_beside_a_missed_tile(self, token: Tensor) -> str | None:
        """A stray blank tile is taught to change nothing, which pulls against this, and either may win."""
        speaker, blank = self._speaker, self._of_token(token)
        asked = speaker.prompter.asking_about(HELD_OUT["open"], (2, 2)).answered(self._answer)
        tried = [
            torch.cat([*[blank] * (place % 4), scene, *[blank] * (4 - place % 4)])
            for place, scene in enumerate(self._scenes)
        ]
        said = (next(speaker.predictions(features, [asked])).argmax(-1).tolist() for features in tried)
        if not (count := sum(tuple(tokens) != self._answer for tokens in said)):
            return None
        fault = f"with four of five tiles blank, it still answers about {count} of {len(tried)} pictures"
        if self._checks <= _SPARE_CHECKS:
            self._heeds_a_missed_tile = True
            return fault
        warn(f"The model was tuned to abstain where the gate misses a tile, but {fault}.")
        return None
