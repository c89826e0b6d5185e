"""`predict`: what a model calls each picture."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ovdu.config import DEFAULT_TEMPLATE, Labels, Settings, Templates
from ovdu.data.catalogue import PerPicture, Skipped
from ovdu.data.messages import warn_of_skipped
from ovdu.data.pictures import require_readable
from ovdu.errors import OvduError
from ovdu.runs.run import ModelLike, as_run, load_model
from ovdu.scoring.activations import batched
from ovdu.scoring.embedding import embed
from ovdu.scoring.metrics import Figures
from ovdu.scoring.zero_shot import Seen, probabilities

_AT_ONCE = 256


class _Options(Settings):
    labels: Labels
    templates: Templates


class Prediction(Figures):
    path: str
    label: str
    scores: dict[str, float]
    """Each label's probability: the softmax over these labels alone."""


def predict(
    model: ModelLike,
    images: str | Path | Sequence[str | Path],
    *,
    labels: str | Sequence[str],
    templates: str | Sequence[str] = (),
    device: str | None = None,
) -> PerPicture[Prediction]:
    """Choose among `labels` for each of `images`, which are files or folders."""
    skipped: list[Skipped] = []
    found = list(
        predictions(model, images, labels=labels, templates=templates, device=device, skipped=skipped)
    )
    warn_of_skipped(skipped)
    return PerPicture(found, skipped)


def predictions(
    model: ModelLike,
    images: str | Path | Sequence[str | Path],
    *,
    labels: str | Sequence[str],
    templates: str | Sequence[str] = (),
    device: str | None = None,
    skipped: list[Skipped],
) -> Iterator[Prediction]:
    """`predict`, a few pictures at a time. The files that are no pictures are added to `skipped`."""
    run = as_run(model)
    default = run.settings.templates if run else DEFAULT_TEMPLATE
    asked = _Options.parse({"labels": labels, "templates": templates or default})
    if not (names := asked.labels):
        raise OvduError("There are no labels to choose among. Give --labels A,B or --labels @FILE.")
    if not images:
        raise OvduError("There are no pictures. Give files or folders.")
    pictures = require_readable(images, skipped)
    loaded = load_model(model, device=device)
    for samples in batched(pictures, _AT_ONCE):
        chances = probabilities(Seen(loaded, samples, embed(loaded, samples)), names, asked.templates)
        for sample, row in zip(samples, chances, strict=True):
            scores = dict(zip(names, row.tolist(), strict=True))
            yield Prediction(path=sample.name, label=names[int(row.argmax())], scores=scores)
