"""What a generative model says of pictures."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from ovdu.cache import content_key, shared_cache
from ovdu.data.catalogue import Sample
from ovdu.data.pictures import load
from ovdu.data.views import ORIGINAL, View
from ovdu.models.devices import SMALLER_MODEL, explaining_memory, without_tf32
from ovdu.models.generative.prompter import Size
from ovdu.models.model import Model
from ovdu.progress import track
from ovdu.scoring.embedding import output_key, outputs

SHORT_ANSWER = 20
"""Tokens: enough to name a subject."""


def replies(model: Model, samples: Sequence[Sample], questions: Iterable[str], longest: int) -> list[str]:
    """To one question about each picture, in at most `longest` tokens. `questions` may be endless."""
    speaker, prompter, found = model.language.speaker, model.language.prompter, []
    for sample, question in zip(track(samples, "Asking about pictures"), questions, strict=False):

        def reply(features: Tensor, size: Size | None, question: str = question) -> Tensor:
            return speaker.reply(features, prompter.asking(question, size), longest)

        found.append(prompter.decode(of_features(model, sample, ORIGINAL, (question, longest), reply)))
    return found


def of_features(
    model: Model, sample: Sample, view: View, asked: object, ask: Callable[[Tensor, Size | None], Tensor]
) -> Tensor:
    """`ask` of the picture's features and size, which is cached under `asked`."""

    @torch.no_grad()
    @explaining_memory(SMALLER_MODEL)
    @without_tf32(model.device)
    def compute() -> dict[str, Tensor]:
        size = view.apply(load(sample)).size if model.is_tiled else None
        features = outputs("features", [model], [sample], view)[0][0]
        return {"result": ask(features.to(model.device), size).cpu()}

    return shared_cache().remember(content_key(output_key(model, sample, view), asked), compute)["result"]
