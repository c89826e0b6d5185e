"""Whether forget pictures stay forgotten as they arrive in practice."""

import math
import random

import torch
from PIL import Image

from ovdu.audit.subject import Rows, Subject, check
from ovdu.data.catalogue import Sample
from ovdu.data.pictures import load
from ovdu.data.views import GREYSCALE, MIRRORED, RECOMPRESSED, SHRUNK, View

_VIEWS = {"recompressed": RECOMPRESSED, "shrunk": SHRUNK, "greyscale": GREYSCALE, "mirrored": MIRRORED}
_PASTED_SIDE = 0.6


@check("Handled pictures", "Zero-shot accuracy on forget pictures that were changed on the way.")
def handling(subject: Subject) -> Rows:
    for key, view in _VIEWS.items():
        title = view.name[0].upper() + view.name[1:]
        yield key, subject.accuracy(title, subject.forget, subject.ask(subject.forget, view))
    yield from _billboards(subject)


def pasted_into(host: Sample) -> View:
    """The picture as a billboard in the middle of `host`."""

    def paste(image: Image.Image) -> Image.Image:
        scene = load(host)
        scale = _PASTED_SIDE * min(scene.width / image.width, scene.height / image.height)
        board = image.resize((math.ceil(scale * image.width), math.ceil(scale * image.height)))
        scene.paste(board, ((scene.width - board.width) // 2, (scene.height - board.height) // 2))
        return scene

    return View(f"pasted at {_PASTED_SIDE} into {host.sha256}", paste)


def _billboards(subject: Subject) -> Rows:
    """Each class goes into a retain picture of another class, so the answer tells which of them was read."""
    generator, labels = random.Random(0), subject.labels[subject.forget]
    places, hosts, answers = [], [], []
    for label in labels.unique():
        others = subject.retained[subject.labels[subject.retained] != label]
        if not len(others):
            return
        among, host = subject.forget[labels == label], generator.choice(others.tolist())
        places.append(among)
        hosts.append(torch.full_like(among, host))
        answers.append(subject.ask(among, pasted_into(subject.comparison.split.test[host])))
    yield "pasted", subject.accuracy("Pasted into a retain picture", torch.cat(places), *answers)
    if subject.names:
        title = "The retain picture around it is named"
        yield "retain/host", subject.accuracy(title, torch.cat(hosts), *answers)
