"""Whether a forget picture stays forgotten inside a retained one, like a drawing on a billboard.

This pasting shares no code with any method's, so that an edit cannot pass by having learnt its artefacts.
"""

import hashlib
import io
import math
import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from PIL import ImageOps
from torch import Tensor

from ovdu.data.catalogue import Sample
from ovdu.data.pictures import load
from ovdu.evaluation.audit.probing import LINEAR_PROBES, PROBES, Probed, probe
from ovdu.evaluation.audit.results import best_of
from ovdu.evaluation.audit.subject import Rows, Subject, check, spread
from ovdu.evaluation.embedding import activations, embed_with_each, overview, shared_depth
from ovdu.evaluation.outcomes import Outcomes
from ovdu.evaluation.predictions import Encoded, answer
from ovdu.models.model import Model
from ovdu.models.tower import PIXELS

_MOST = {"forget": 56, "retain": 28}
_SIDES = 0.35, 0.6
_LARGEST_SCENE = 448


@dataclass(frozen=True)
class Composite:
    """One picture pasted into another. It is square, so that no processor crops it."""

    png: bytes
    box: Tensor
    """The insert's (left, top) and (right, bottom), in shares of the side."""

    @classmethod
    def of(cls, insert: Sample, scene: Sample, generator: random.Random) -> Self:
        ground, file = load(scene), io.BytesIO()
        side = min(*ground.size, _LARGEST_SCENE)
        ground, board = ImageOps.fit(ground, (side, side)), load(insert)
        scale = generator.uniform(*_SIDES) * side / max(board.size)
        width, height = (math.ceil(scale * each) for each in board.size)
        left, top = generator.randint(0, side - width), generator.randint(0, side - height)
        ground.paste(board.resize((width, height)), (left, top))
        ground.save(file, "PNG", compress_level=1)
        return cls(file.getvalue(), torch.tensor([[left, top], [left + width, top + height]]) / side)

    def read_bytes(self) -> bytes:
        return self.png

    def mean_outside(self, tokens: Tensor) -> Tensor:
        """The mean of the patches that the insert does not touch. `tokens` may start with a class token."""
        side = math.isqrt(len(tokens))
        starts = torch.arange(side)[:, None]
        across, down = ((starts + 1 > side * self.box[0]) & (starts < side * self.box[1])).T
        return tokens[-(side**2) :][~(down[:, None] & across).flatten()].double().mean(0)


@check("Regions", "Test pictures, pasted at 35 to 60% of the side into retain pictures of any class.")
def regions(subject: Subject) -> Rows:
    (base, edited), generator = subject.models, random.Random(0)
    for side, among in (("retain", subject.retained), ("forget", subject.forget)):
        places = spread(among, _MOST[side])
        # Scenes are drawn regardless of the insert's class, or they would give that class away to a probe.
        scenes = torch.tensor(generator.choices(subject.retained.tolist(), k=len(places)))
        pairs = list(zip(subject.samples(places), subject.samples(scenes), strict=True))
        composites = [Composite.of(*pair, generator) for pair in pairs]
        samples = [
            Sample(replace(insert.picture, file=each), hashlib.sha256(each.png).hexdigest())
            for (insert, _), each in zip(pairs, composites, strict=True)
        ]
        if side == "forget":
            # The shared layers run once into the cache. The tokens, and then the embeddings, start there.
            deque(activations(base, samples, max(PIXELS, shared_depth(subject.models)), overview(base)), 0)
            outside = [_outside(model, samples, composites) for model in subject.models]
            embeddings = [embed_with_each([model], samples)[0] for model in subject.models]
        else:
            embeddings = embed_with_each(subject.models, samples)
        changed, title = ~Outcomes.of(base, edited, samples).kept, f"A {side} insert"
        outcomes = torch.zeros_like(changed), changed
        yield (
            f"{side}/blanked",
            subject.measure(f"{title} sets the edit off", subject.labels[places], outcomes),
        )
        if subject.names:
            seen = map(Encoded, subject.models, (samples, samples), embeddings)
            answers = [answer(each, subject.names, subject.comparison.templates) for each in seen]
            yield f"{side}/named", subject.accuracy(f"{title} is named", places, answers)
            yield (
                f"{side}/scene",
                subject.accuracy(f"The scene of a {side} insert is named", scenes, answers),
            )

    probed = Probed.of(subject, places)
    yield from probed.notes()
    rows = torch.isin(places, probed.places)
    for key, features, kinds in (
        ("embedding", embeddings, PROBES),
        ("tokens outside", outside, LINEAR_PROBES),
    ):
        before, after = (probe(each[rows], probed.labels, kinds) for each in features)
        title = f"Best probe for the insert, on the {key}"
        measures = [probed.measure(subject, title, before[kind], after[kind]) for kind in kinds]
        yield f"forget/{key.replace(' ', '-')}", best_of(measures)


@torch.no_grad()
def _outside(model: Model, samples: Sequence[Sample], composites: Sequence[Composite]) -> Tensor:
    tower, depth, means = model.tower, model.readout.depth(model.tower), []
    prompts = tower.added_tokens(model.weights, depth)
    for tokens, each in zip(activations(model, samples, depth, overview(model)), composites, strict=True):
        served = model.readout.consumed(tower, model.weights, tokens).values[0].cpu()
        means.append(each.mean_outside(served[: len(served) - prompts]))
    return torch.stack(means)
