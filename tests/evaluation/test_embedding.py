import json
import shutil
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import ovdu
from ovdu.data.pictures import loose_pictures, verify
from ovdu.data.views import MIRRORED
from ovdu.evaluation.embedding import activations, embed, embed_with_each
from ovdu.evaluation.predictions import text_features
from ovdu.models.readout import TextReadout
from ovdu.models.tokens import Tokens
from ovdu.models.tower import Block, Pool, Stem


@pytest.fixture
def samples(job):
    return job.split.test[::20]


@pytest.fixture
def passes(monkeypatch, empty_cache):
    """The name of each layer that runs, once for each picture, from an empty cache."""
    names = []
    for layer in (Stem, Block, Pool):

        def counted(self, *arguments, call=layer.__call__):
            names.extend([type(self).__name__] * len(arguments[1]))
            return call(self, *arguments)

        monkeypatch.setattr(layer, "__call__", counted)
    return names


def shifted(model, depth, by=0.1):
    name = model.tower.layers()[depth].names[0]
    return model.with_weights({name: model.weights[name] + by})


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("depth", [-1, 1, 3])
def test_shared_and_partly_cached_prefixes_give_the_plain_embeddings(
    model, samples, depth, size, empty_cache, monkeypatch
):
    monkeypatch.setattr("ovdu.evaluation.embedding.batch_size", lambda model: size)
    models = [model, shifted(model, depth)]
    list(activations(model, samples[1:3], 0))
    embed(model, samples[3:4])
    pixels = Tokens.join(list(activations(model, samples, -1)))
    plain = [F.normalize(each.forward(pixels).embedding, dim=-1) for each in models]
    assert_close(embed_with_each(models, samples), plain)
    assert_close(embed_with_each(models, samples), plain)


def test_frozen_layers_run_once_for_the_base_and_all_its_edits(model, samples, passes):
    for by in (0.1, 0.2, 0.1):
        embed_with_each([model, shifted(model, model.tower.pool_depth, by)], samples)
    assert [passes.count(name) / len(samples) for name in ("Stem", "Block", "Pool")] == [1, 3, 3]


def test_a_changed_picture_misses_the_cache_and_a_moved_one_does_not(model, samples, passes, tmp_path):
    embed(model, samples[:1])
    for source, total in ((samples[0], 1), (samples[1], 2)):
        shutil.copy(source.picture.file, tmp_path / "picture.png")
        embed(model, verify(loose_pictures([tmp_path / "picture.png"]))[0])
        assert passes.count("Stem") == total


def test_a_changed_weight_view_or_preprocessing_misses_the_cache(
    model, checkpoint, samples, passes, tmp_path
):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    base, copy = embed(model, samples), ovdu.load_model(folder, device="cpu")
    passes.clear()
    assert embed(copy, samples).equal(base)
    assert not passes

    config = json.loads((folder / "processor_config.json").read_text())
    config["image_processor"]["image_mean"] = [0.4] * 3
    (folder / "processor_config.json").write_text(json.dumps(config))
    assert not embed(ovdu.load_model(folder, device="cpu"), samples).equal(base)
    assert not embed(shifted(model, 0), samples).equal(base)
    assert not embed(model, samples, MIRRORED).equal(base)


def test_text_features_are_computed_once_and_templates_are_averaged(model, empty_cache, monkeypatch):
    templates = ["a photo of a {}.", "the {}"]
    first, second = (text_features(model, ["bars", "dots"], [template]) for template in templates)
    monkeypatch.setattr(TextReadout, "encode", lambda *_: pytest.fail("computed twice"))
    assert_close(text_features(shifted(model, 0), ["bars", "dots"], templates), F.normalize(first + second))


def test_a_changed_text_tower_misses_the_cache(model):
    assert (
        replace(model, known_digests={**model.digests, "logit_scale": "other"}).readout_key
        != model.readout_key
    )


@pytest.mark.parametrize("layer", [Block, Pool])
def test_running_out_of_memory_is_explained(model, samples, layer, empty_cache, monkeypatch):
    def exhaust(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(layer, "__call__", exhaust)
    with pytest.raises(ovdu.OvduError, match="Out of memory"):
        list(activations(model, samples, 1)) if layer is Block else embed(model, samples)
