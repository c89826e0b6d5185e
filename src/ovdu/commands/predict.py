"""`predict`: what a model calls each picture."""

from collections.abc import Sequence
from pathlib import Path

from ovdu.config import DEFAULT_TEMPLATE, Names, Settings, Templates
from ovdu.data.messages import describe_skipped
from ovdu.data.pictures import loose_pictures, verify
from ovdu.errors import OvduError
from ovdu.scoring.embedding import embed
from ovdu.scoring.metrics import Figures
from ovdu.scoring.zero_shot import Seen, probabilities
from ovdu.store.run import ModelLike, as_run, load_model


class _Options(Settings):
    labels: Names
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
) -> list[Prediction]:
    """Choose among `labels` for each of `images`, which are files or folders."""
    run = as_run(model)
    default = run.settings.templates if run else DEFAULT_TEMPLATE
    asked = _Options.parse({"labels": labels, "templates": templates or default})
    names = list(dict.fromkeys(asked.labels))
    if not names:
        raise OvduError("There are no labels to choose among. Give --labels A,B or --labels @FILE.")
    paths = [images] if isinstance(images, str | Path) else images
    samples, unreadable = verify(loose_pictures(Path(path).expanduser() for path in paths))
    if unreadable or not samples:
        raise OvduError(
            f"Cannot read every picture ({describe_skipped(unreadable)}). Replace those, or leave them out."
        )

    loaded = load_model(model, device=device)
    return [
        Prediction(
            path=sample.name,
            label=names[int(row.argmax())],
            scores=dict(zip(names, row.tolist(), strict=True)),
        )
        for sample, row in zip(
            samples,
            probabilities(Seen(loaded, samples, embed(loaded, samples)), names, asked.templates),
            strict=True,
        )
    ]
