"""Zero-shot accuracy on data that has nothing to do with the edit (the paper's Table 4)."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from ovdu.data.catalogue import Catalogue, Sample
from ovdu.data.source import Source, read_catalogue
from ovdu.data.split.choices import require_rivals
from ovdu.data.split.drawing import draw_test
from ovdu.errors import OvduError
from ovdu.models.model import Model
from ovdu.scoring.embedding import embed_with_each
from ovdu.scoring.metrics import Figures, cosines, score
from ovdu.scoring.zero_shot import Seen, answer


@dataclass(frozen=True)
class GeneralSet:
    location: str
    samples: tuple[Sample, ...]
    classes: tuple[str, ...]
    class_names: tuple[str, ...]


class GeneralScores(Figures):
    data: str
    pictures: int
    before: float
    after: float
    median_cosine: float
    chance: float | None = None


def draw_general(
    location: str,
    most: int,
    trained_on: Collection[str] = (),
    read: Callable[..., Catalogue] = read_catalogue,
) -> GeneralSet:
    """The same draw for every run and seed, less the pictures whose hashes are in `trained_on`."""
    catalogue = read(Source.of(location), class_folders=True)
    if not catalogue.classes:
        raise OvduError(
            f"--general {location} has no classes to score. Give <class>/ folders or a labelled set."
        )
    require_rivals(catalogue.classes)
    drawn, _ = draw_test(catalogue, per_cell="all", limit=most)
    samples = tuple(sample for sample in drawn if sample.sha256 not in trained_on)
    if not samples:
        raise OvduError(f"The run trains on every picture of --general {location}. Give other pictures.")
    names = tuple(catalogue.class_names[label] for label in catalogue.classes)
    return GeneralSet(location, samples, catalogue.classes, names)


def score_general(general: GeneralSet, base: Model, edited: Model, templates: Sequence[str]) -> GeneralScores:
    embeddings = embed_with_each([base, edited], general.samples)
    seen = (
        Seen(model, general.samples, found) for model, found in zip((base, edited), embeddings, strict=True)
    )
    answers = (answer(each, general.class_names, templates).labels for each in seen)
    before, after = (score(general.samples, labels, general.classes, ()).accuracy for labels in answers)
    return GeneralScores(
        data=general.location,
        pictures=len(general.samples),
        before=before,
        after=after,
        median_cosine=float(cosines(*embeddings).median()),
        chance=100 / len(general.classes),
    )
