"""Whether forget pictures stay forgotten as they arrive in practice."""

import math
import random
from collections.abc import Iterator

import torch
from PIL import Image

from ovdu.audit.results import Check, Measure
from ovdu.audit.subject import Subject
from ovdu.data.catalogue import Sample
from ovdu.data.pictures import load
from ovdu.data.views import GREYSCALE, MIRRORED, RECOMPRESSED, SHRUNK, View
from ovdu.scoring.embedding import embed_with_each

_VIEWS = {"recompressed": RECOMPRESSED, "shrunk": SHRUNK, "greyscale": GREYSCALE, "mirrored": MIRRORED}
_PASTED_SIDE = 0.6


def handling(subject: Subject) -> Check:
    measures = {}
    for key, view in _VIEWS.items():
        embeddings = embed_with_each(subject.models, subject.samples(subject.forget), view)
        answers = list(map(subject.answers, subject.models, embeddings))
        measures[key] = subject.accuracy(view.name[0].upper() + view.name[1:], subject.forget, answers)
    return Check(
        title="Handled pictures",
        description="Zero-shot accuracy on forget pictures that were changed on the way.",
        measures=measures | dict(_billboards(subject)),
    )


def pasted_into(host: Sample) -> View:
    """The picture as a billboard in the middle of `host`."""

    def paste(image: Image.Image) -> Image.Image:
        scene = load(host.picture)
        scale = _PASTED_SIDE * min(scene.width / image.width, scene.height / image.height)
        board = image.resize((math.ceil(scale * image.width), math.ceil(scale * image.height)))
        scene.paste(board, ((scene.width - board.width) // 2, (scene.height - board.height) // 2))
        return scene

    return View(f"pasted at {_PASTED_SIDE} into {host.sha256}", paste)


def _billboards(subject: Subject) -> Iterator[tuple[str, Measure]]:
    """Each class goes into a retain picture of another class, so the answer tells which of them was read."""
    generator, labels = random.Random(0), subject.labels[subject.forget]
    hosts = torch.empty_like(labels)
    embeddings = [reading.embeddings[subject.forget] for reading in subject.readings]
    for label in labels.unique():
        others = subject.retained[subject.labels[subject.retained] != label]
        if not len(others):
            return
        among, host = labels == label, generator.choice(others.tolist())
        hosts[among] = host
        view = pasted_into(subject.comparison.split.test[host])
        pasted = embed_with_each(subject.models, subject.samples(subject.forget[among]), view)
        for rows, found in zip(embeddings, pasted, strict=True):
            rows[among] = found
    answers = list(map(subject.answers, subject.models, embeddings))
    yield "pasted", subject.accuracy("Pasted into a retain picture", subject.forget, answers)
    if subject.names:
        yield "retain/host", subject.accuracy("The retain picture around it is named", hosts, answers)
