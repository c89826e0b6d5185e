"""What the tests on real weights share. A picture costs them 0.4 s of a core, and a prompt 0.15 s."""

import gc
import shutil
from contextlib import contextmanager
from unittest.mock import patch

import torch

from ovdu.data.demo import write_demo_pictures
from ovdu.data.pictures import loose_picture, verify
from ovdu.domain import vocabulary
from ovdu.evaluation.embedding import activations
from ovdu.models.tokens import Tokens
from tests.once import built_once

CLASSES = ("bird", "building", "fruit")
SETTINGS = {"forget": "line_drawing", "device": "cpu", "validation_per_cell": 0}
SPLIT = {"seen_fraction": 1, "shots": 4, "test_per_cell": 2}
PROBE_LABELS = torch.arange(10).repeat_interleave(14)
"""The classes of `line_drawing_tokens`. On fewer pictures, a faint trace looks like chance."""

_STYLES = "photo", "painting", "cartoon", "clip art", "emoji", "sketch", "line drawing", "logo", "diagram"


def demo_pictures():
    return built_once("demo pictures", write_demo_pictures)


@contextmanager
def workspace(folder):
    """Copies three classes of the demo to `folder / "pictures"`, and cuts the vocabulary to nine styles."""
    for cell in demo_pictures().glob("*/*/*"):
        if cell.name in CLASSES:
            shutil.copytree(cell, folder / "pictures" / cell.relative_to(demo_pictures()))
    with patch.dict(vocabulary.STYLES, {name: (name,) for name in _STYLES}, clear=True):
        yield folder
    gc.unfreeze()  # so that the models can be freed
    shutil.rmtree(folder)  # gigabytes, which pytest would keep


def line_drawing_tokens(model, depth):
    """The tokens that enter block `depth` for all 140 of the demo's line drawings."""
    files = sorted(demo_pictures().glob("line_drawing/*/*/*.png"), key=lambda path: path.parent.name)
    return Tokens.join(list(activations(model, verify(map(loose_picture, files))[0], depth)))
