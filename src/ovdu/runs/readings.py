"""`readings.safetensors`: what a gate run made of its test pictures, so that an amendment needs none."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from ovdu.data.catalogue import Picture, Sample
from ovdu.data.split.drawing import Split
from ovdu.data.split.record import RecordedPicture
from ovdu.errors import OvduError
from ovdu.files import write_atomically
from ovdu.models.differences import prefixed, under
from ovdu.models.model import Model
from ovdu.runs.folder import READINGS
from ovdu.runs.run import Run
from ovdu.scoring.comparison import Comparison, Reading
from ovdu.scoring.metrics import FORGOTTEN_BELOW, cosines
from ovdu.scoring.zero_shot import Answers

_SIDES = ("before", "after")


def write_readings(folder: Path, comparison: Comparison, features: Mapping[str, Tensor]) -> None:
    """`features` are what the gates' detectors read of the pictures, by site."""
    stored = prefixed("features", features)
    for side, reading in zip(_SIDES, (comparison.before, comparison.after), strict=True):
        answers = reading.answers._asdict() if reading.answers else {}
        stored |= prefixed(side, {"embeddings": reading.embeddings * reading.lengths[:, None], **answers})
    write_atomically(
        folder / READINGS, safetensors.torch.save({k: v.contiguous() for k, v in stored.items()})
    )


def read_readings(run: Run) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load((run.folder / READINGS).read_bytes())
    except (OSError, SafetensorError) as error:
        raise OvduError(f"{run.folder / READINGS} is missing or damaged ({error}). Copy it again.") from error


def recalled(run: Run, stored: Mapping[str, Tensor], models: Sequence[Model], rows: Tensor) -> Comparison:
    """The run's comparison on the test pictures `rows`. Those that have moved are left out of the page."""

    def sample(entry: RecordedPicture) -> Sample:
        file = Path(run.data.location or "", entry.name)
        return Sample(Picture(entry.name, entry.domain, entry.label, None, file), entry.sha256)

    split = Split(**run.split.converted(sample))
    split = split.testing_on(split.test[row] for row in rows.tolist())

    def reading(side: str, model: Model) -> Reading:
        own = {name: tensor[rows] for name, tensor in under(side, stored).items()}
        embeddings = own.pop("embeddings")
        return Reading.scored(model, embeddings, Answers(**own) if own else None, split)

    return Comparison(split, run.settings.templates, *map(reading, _SIDES, models))


def with_sides(stored: Mapping[str, Tensor], is_taken: Tensor) -> dict[str, Tensor]:
    """A picture that is released reads as before the gate, and one that is taken as the others that are."""
    likeness = cosines(stored["before/embeddings"], stored["after/embeddings"])
    was_taken, changed = likeness < FORGOTTEN_BELOW, dict(stored)
    for name, after in under("after", stored).items():
        changed[f"after/{name}"] = new = after.clone()
        new[was_taken & ~is_taken] = stored[f"before/{name}"][was_taken & ~is_taken]
        new[is_taken & ~was_taken] = after[likeness.argmin()]
    return changed
