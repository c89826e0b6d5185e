"""What a model predicts for a picture: a zero-shot label, a reply in words, or boxes."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ovdu.cache import content_key, shared_cache
from ovdu.data.catalogue import Sample
from ovdu.data.listing import FORMATS
from ovdu.data.pictures import load
from ovdu.data.views import ORIGINAL, View
from ovdu.evaluation.embedding import batch_size, batched, output_key, outputs
from ovdu.evaluation.metrics import Figures
from ovdu.models.devices import SMALLER_MODEL, explaining_memory, without_tf32
from ovdu.models.generative.prompter import Size
from ovdu.models.model import Model
from ovdu.models.readout import BoxReadout, TextReadout
from ovdu.progress import track


@torch.no_grad()
def text_features(
    model: Model, names: Sequence[str], templates: Sequence[str], tower: TextReadout | None = None
) -> Tensor:
    """Each name's mean embedding over the templates, as a unit vector on the CPU.

    `tower` is for a detector, whose text tower is not its readout.
    """
    tower = tower or model.text
    cache, tokens = shared_cache(), tower.tokenize(names, templates)
    rows = tokens.flatten(0, 1)
    keys = [content_key(model.readout_key, row) for row in rows.tolist()]
    found = {key: entry["text"] for key in keys if (entry := cache.get(key))}
    missing = [index for index, key in enumerate(keys) if key not in found]
    # On a CPU each prompt runs alone, so that its bits do not depend on which others were cached.
    size = 1 if model.device.type == "cpu" else batch_size(model)
    for batch in batched(track(missing, "Reading prompts"), size):
        with without_tf32(model.device):
            encoded = tower.encode(rows[batch]).cpu()
        for index, feature in zip(batch, encoded, strict=True):
            found[keys[index]] = feature
            cache.put(keys[index], {"text": feature})
    features = torch.stack([found[key] for key in keys]).unflatten(0, tokens.shape[:2])
    return F.normalize(features.mean(1), dim=-1)


class Encoded(NamedTuple):
    """Pictures with their embeddings: what a model's readout needs in order to score class names."""

    model: Model
    samples: Sequence[Sample]
    embeddings: Tensor
    view: View = ORIGINAL

    def text(self, tower: TextReadout, names: Sequence[str], templates: Sequence[str]) -> Tensor:
        return text_features(self.model, names, templates, tower)

    def each(self, asked: object, ask: Callable[[Tensor, tuple[int, int] | None], Tensor]) -> Tensor:
        samples = track(self.samples, "Scoring the classes' names")
        return torch.stack([of_features(self.model, sample, self.view, asked, ask) for sample in samples])


def probabilities(seen: Encoded, names: Sequence[str], templates: Sequence[str]) -> Tensor:
    return seen.model.readout.probabilities(seen, names, templates)


class Answers(NamedTuple):
    labels: Tensor
    """The index of each picture's likeliest label."""
    confidence: Tensor


def answer(seen: Encoded, names: Sequence[str], templates: Sequence[str]) -> Answers:
    confidence, labels = probabilities(seen, names, templates).max(-1)
    return Answers(labels, confidence)


SHORT_ANSWER = 20
"""Enough tokens to name what a picture shows."""


def replies(model: Model, samples: Sequence[Sample], questions: Iterable[str], longest: int) -> list[str]:
    """Ask one of `questions` about each picture, and return replies of at most `longest` tokens."""
    speaker, prompter, found = model.language.language_model, model.language.prompter, []
    for sample, question in zip(track(samples, "Asking about pictures"), questions, strict=False):

        def reply(features: Tensor, size: Size | None, question: str = question) -> Tensor:
            return speaker.reply(features, prompter.asking(question, size), longest)

        found.append(prompter.decode(of_features(model, sample, ORIGINAL, (question, longest), reply)))
    return found


def of_features(
    model: Model, sample: Sample, view: View, asked: object, ask: Callable[[Tensor, Size | None], Tensor]
) -> Tensor:
    """Call `ask` on the picture's features and size, and cache the result under the key `asked`."""

    @torch.no_grad()
    @explaining_memory(SMALLER_MODEL)
    @without_tf32(model.device)
    def compute() -> dict[str, Tensor]:
        size = view.apply(load(sample)).size if model.is_tiled else None
        features = outputs("features", [model], [sample], view)[0][0]
        return {"result": ask(features.to(model.device), size).cpu()}

    return shared_cache().remember(content_key(output_key(model, sample, view), asked), compute)["result"]


class Box(Figures):
    """A box in the pixels of the upright picture. As in transformers, it may reach past the edge."""

    label: str
    score: float
    left: float
    top: float
    right: float
    bottom: float


def find_boxes(
    model: Model, samples: Sequence[Sample], names: Sequence[str], templates: Sequence[str], min_score: float
) -> Iterator[list[Box]]:
    """The boxes of each picture, with the highest score first."""
    readout = model.readout
    assert isinstance(readout, BoxReadout)
    queries = text_features(model, names, templates, readout.text)
    for sample in samples:
        features = outputs("features", [model], [sample])[0][0].to(model.device)
        found = readout.boxes(features, _own_size(sample), queries, min_score)
        rows = zip(*(found[key].tolist() for key in ("scores", "labels", "boxes")), strict=True)
        yield [
            Box(label=names[label], score=score, left=left, top=top, right=right, bottom=bottom)
            for score, label, (left, top, right, bottom) in sorted(rows, reverse=True)
        ]


def _own_size(sample: Sample) -> tuple[int, int]:
    """The upright size at full resolution. `load` turns a picture upright, but shrinks a very large one."""
    upright = load(sample)
    short, long = sorted(Image.open(io.BytesIO(sample.picture.read_bytes()), formats=FORMATS).size)
    return (long, short) if upright.width > upright.height else (short, long)
