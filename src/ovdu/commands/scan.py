"""`scan`: which embeddings of an existing index a run's edit has moved."""

from pathlib import Path

from ovdu.data.catalogue import Skipped
from ovdu.data.messages import describe_skipped, warn_of_skipped
from ovdu.data.pictures import loose_pictures, verify
from ovdu.errors import OvduError
from ovdu.scoring.embedding import embed_with_each
from ovdu.scoring.metrics import FORGOTTEN_BELOW, Figures, cosines
from ovdu.store.run import ModelLike, Run, load_base_and_edit, open_run


class ScannedPicture(Figures):
    path: str
    drift: float
    """1 − the cosine between the base model's embedding and the edited model's."""
    forgotten: bool


class Scan(Figures):
    pictures: tuple[ScannedPicture, ...]
    skipped: tuple[Skipped, ...]


def scan(
    run: str | Path | Run, folder: str | Path, *, base: ModelLike | None = None, device: str | None = None
) -> Scan:
    """Each picture under `folder`, with its drift and whether the edit forgets it."""
    opened = open_run(run)
    samples, skipped = verify(loose_pictures([Path(folder).expanduser()]))
    if not samples:
        raise OvduError(
            f"No picture in {folder} can be read ({describe_skipped(skipped)}). Check the folder."
        )
    warn_of_skipped(skipped)
    similarity = cosines(*embed_with_each(load_base_and_edit(opened, base, device), samples)).tolist()
    pictures = (
        ScannedPicture(path=sample.name, drift=1 - cosine, forgotten=cosine < FORGOTTEN_BELOW)
        for sample, cosine in zip(samples, similarity, strict=True)
    )
    return Scan(pictures=tuple(pictures), skipped=tuple(skipped))
