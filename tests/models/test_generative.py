"""Folders of generative models, as people have them. No model here is trained."""

import json

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import ovdu
from tests.talkers import FAMILIES, build, inputs_for

PICTURE = Image.effect_noise((40, 40), 60).convert("RGB")


def write(family, folder, shard="200KB"):
    model, processor = build(family)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size=shard)
    processor.save_pretrained(folder)
    return folder


def rewrite(path, without=(), **values):
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(kept | values))


def logits_of(folder):
    """By transformers alone."""
    model, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    inputs = inputs_for(AutoProcessor.from_pretrained(folder), PICTURE, "What is this?")
    return model(**inputs.to(model.dtype)).logits


@pytest.mark.parametrize(
    ("family", "config", "shard"),
    [
        *((family, {}, "50KB") for family in FAMILIES),
        ("llava", {"vision_feature_layer": 4}, "1GB"),
    ],
)
def test_a_tower_gains_and_loses_blocks_in_its_files(family, config, shard, tmp_path):
    def saved(model, name):
        (tmp_path / name).mkdir()
        model.library.save(tmp_path / name, model.weights, torch.bfloat16, ())
        assert torch.equal(logits_of(tmp_path / name), logits_of(base))
        loaded = ovdu.load_model(tmp_path / name)
        assert loaded.fingerprint == model.fingerprint
        return loaded

    base = write(family, tmp_path / "base", shard)
    rewrite(base / "config.json", **config)
    model = ovdu.load_model(base)
    grown = saved(model.with_blocks([0, 1, None, None, None, 2, 3, 4, 5]), "grown")
    assert grown.readout.depth(grown.tower) == model.readout.depth(model.tower) + 3
    assert saved(grown.with_blocks([0, 1, 5, 6, 7, 8]), "shrunk").fingerprint == model.fingerprint
