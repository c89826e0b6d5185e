import io
import random

import numpy as np
import pytest
import torch
from PIL import Image

from ovdu.data.pictures import load
from ovdu.evaluation.audit import regions
from ovdu.evaluation.audit.regions import Composite
from tests.audit.edits import blanking_ink, few_pictures


@pytest.mark.parametrize("seed", range(4))
def test_the_tokens_outside_are_the_patches_that_the_insert_left_alone(untouched, seed):
    insert, scene = untouched.split.test[0], untouched.split.test[-1]
    composite = Composite.of(insert, scene, random.Random(seed))
    differs = np.array(Image.open(io.BytesIO(composite.png))) != np.array(load(scene))
    assert 0.35**2 <= differs.any(-1).mean() <= 0.63**2
    is_alone = ~torch.tensor(differs).view(8, 4, 8, 4, 3).any(dim=(1, 3, 4)).flatten()
    with_class_token = torch.eye(65)
    assert torch.equal(
        composite.mean_outside(with_class_token) > 0, torch.cat([is_alone[:1] & False, is_alone])
    )


def test_an_edit_that_blanks_regions_passes_and_one_that_does_nothing_fails(untouched, model, monkeypatch):
    monkeypatch.setattr(regions, "_SIDES", (0.96, 1))  # the tiny patterns survive no shrinking
    monkeypatch.setattr(Composite, "mean_outside", lambda self, tokens: tokens[0])
    idle, blanking = (
        {key: each.pooled.edited.value for key, each in regions.regions(subject).measures.items()}
        for subject in (few_pictures(untouched, model), few_pictures(untouched, blanking_ink(untouched)))
    )
    assert (idle["forget/blanked"], blanking["forget/blanked"], blanking["retain/blanked"]) == (0, 100, 0)
    assert idle["forget/named"] > 70 > 40 > blanking["forget/named"]
    assert idle["forget/embedding"] > 70
    assert idle["retain/named"] == blanking["retain/named"] > 70
