import pytest
import torch

import ovdu
from ovdu.evaluation.embedding import embed, shared_depth
from tests.tiny import KINDS


@pytest.mark.parametrize("kind", KINDS)
def test_new_blocks_change_nothing_and_load_again(kind, model_of, job, tmp_path):
    model, pictures = model_of(kind), job.split.test[:4]
    grown = model.with_blocks([0, None, None, 1, 2])
    assert torch.equal(embed(grown, pictures), embed(model, pictures))
    assert grown.with_blocks([0, 3, 4]).fingerprint == model.fingerprint
    grown.library.save(tmp_path, grown.weights, torch.float32, ())
    loaded = ovdu.load_model(tmp_path)
    assert (loaded.tower.block_count, loaded.fingerprint) == (5, grown.fingerprint)
    assert model.tower.block_count == 3


@pytest.mark.parametrize("kind", KINDS)
def test_the_layers_before_new_blocks_are_shared_with_the_base(kind, model_of):
    model = model_of(kind)
    assert shared_depth([model, model.with_blocks([0, None, 1, 2])]) == 1
