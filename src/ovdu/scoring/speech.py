"""What a generative model says of pictures, and how likely it finds the names of classes."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from ovdu.cache import content_key, shared_cache
from ovdu.data.catalogue import Sample
from ovdu.data.pictures import load
from ovdu.data.views import ORIGINAL, View
from ovdu.models.devices import SMALLER_MODEL, explaining_memory
from ovdu.models.generative.speaker import Size
from ovdu.models.model import Model
from ovdu.progress import track
from ovdu.scoring.embedding import output_key, outputs

SHORT_ANSWER = 20
"""Tokens: enough to name a subject."""


def replies(model: Model, samples: Sequence[Sample], questions: Iterable[str], longest: int) -> list[str]:
    """To one question about each picture, in at most `longest` tokens. `questions` may be endless."""
    speaker, found = model.language.speaker, []
    for sample, question in zip(track(samples, "Asking about pictures"), questions, strict=False):

        def reply(features: Tensor, size: Size | None, question: str = question) -> Tensor:
            return speaker.reply(features, speaker.asking(question, size), longest)

        found.append(speaker.decode(_remember(model, sample, ORIGINAL, (question, longest), reply)))
    return found


def name_logits(
    model: Model, samples: Sequence[Sample], names: Sequence[str], templates: Sequence[str], view: View
) -> Tensor:
    """(pictures, names), on the CPU."""

    def score(features: Tensor, size: Size | None) -> Tensor:
        return model.language.logits(features, size, names, templates)

    pictures = track(samples, "Scoring the classes' names")
    return torch.stack([_remember(model, sample, view, (names, templates), score) for sample in pictures])


def _remember(
    model: Model, sample: Sample, view: View, asked: object, ask: Callable[[Tensor, Size | None], Tensor]
) -> Tensor:
    @torch.no_grad()
    @explaining_memory(SMALLER_MODEL)
    def compute() -> dict[str, Tensor]:
        size = view.apply(load(sample)).size if model.is_tiled else None
        features = outputs("features", [model], [sample], view)[0][0]
        return {"result": ask(features.to(model.device), size).cpu()}

    return shared_cache().remember(content_key(output_key(model, sample, view), asked), compute)["result"]
