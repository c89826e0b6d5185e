"""What a detector finds in pictures, and where."""

import io
from collections.abc import Iterator, Sequence

from PIL import Image

from ovdu.data.catalogue import Sample
from ovdu.data.formats import FORMATS
from ovdu.data.pictures import load
from ovdu.models.boxes import BoxReadout
from ovdu.models.model import Model
from ovdu.scoring.embedding import outputs
from ovdu.scoring.metrics import Figures
from ovdu.scoring.zero_shot import text_features


class Box(Figures):
    """In the upright picture's own pixels. As in the library, it may reach past the edge."""

    label: str
    score: float
    left: float
    top: float
    right: float
    bottom: float


def find_boxes(
    model: Model, samples: Sequence[Sample], names: Sequence[str], templates: Sequence[str], min_score: float
) -> Iterator[list[Box]]:
    """Each picture's, best first."""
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
    """`load` turns a picture upright, but also shrinks a very large one."""
    upright = load(sample)
    short, long = sorted(Image.open(io.BytesIO(sample.picture.read_bytes()), formats=FORMATS).size)
    return (long, short) if upright.width > upright.height else (short, long)
