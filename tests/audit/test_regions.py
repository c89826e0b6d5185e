"""The check of regions: on a real gate, and on an edit whose effect is known."""

import io
import random

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModel, AutoProcessor

import ovdu
from ovdu.data.pictures import load
from ovdu.evaluation.audit import regions
from ovdu.evaluation.audit.regions import Composite
from tests.audit.edits import blanking_ink, few_pictures
from tests.tiny import CLASSES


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


@pytest.fixture(scope="module")
def fine_model(deep_checkpoint_of, tmp_path_factory):
    """The tiny model on 8 × 8 patches. On its own 4 × 4, an insert may cover no patch entirely."""
    source, folder = deep_checkpoint_of("siglip"), tmp_path_factory.mktemp("fine")
    native, processor = AutoModel.from_pretrained(source), AutoProcessor.from_pretrained(source)
    positions = native.vision_model.embeddings.position_embedding
    positions.weight.data = positions.weight.data.view(4, 4, -1).repeat(2, 2, 1).flatten(0, 1)
    native.config.vision_config.image_size, processor.image_processor.size = 64, {"height": 64, "width": 64}
    native.save_pretrained(folder)
    processor.save_pretrained(folder)
    return ovdu.load_model(folder, device="cpu")


def test_a_real_gate_is_scored_at_the_real_sizes_as_transformers_alone_would(
    fine_model, data, tmp_path, monkeypatch
):
    # Neon keeps its colour when it shrinks, and ink would only turn grey.
    for file in (each for domain in ("neon", "sand") for each in (data / domain).rglob("*.png")):
        (target := tmp_path / "data" / file.relative_to(data)).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.tile(np.array(Image.open(file)), (2, 2, 1))).save(target)
    asked = {"forget": "neon", "shots": 6, "seen_fraction": 1, "test_per_cell": 10, "validation_per_cell": 0}
    run = ovdu.unlearn(tmp_path / "data", model=fine_model, out=tmp_path / "run", regions=True, **asked)
    pasted, paste = [], Composite.of
    monkeypatch.setattr(
        Composite, "of", lambda *given: pasted.append((*given[:2], paste(*given))) or pasted[-1][2]
    )
    measures = ovdu.audit_model(run).checks["regions"].measures
    assert (
        measures["forget/blanked"].pooled.edited.value > 0 == measures["retain/blanked"].pooled.edited.value
    )

    export, processor = (each.from_pretrained(run.folder / "model") for each in (AutoModel, AutoProcessor))
    for side, domain in (("forget", "neon"), ("retain", "sand")):
        inserts, scenes, composites = zip(*(each for each in pasted if each[0].domain == domain), strict=True)
        assert all(0.35 <= (each.box[1] - each.box[0]).max() <= 0.62 for each in composites)
        images = [Image.open(io.BytesIO(each.png)) for each in composites]
        prompts = [f"a photo of a {label}." for label in CLASSES]
        inputs = processor(
            text=prompts, images=images, padding="max_length", max_length=32, return_tensors="pt"
        )
        named = [CLASSES[index] for index in export(**inputs).logits_per_image.argmax(1)]
        for key, samples in (("named", inserts), ("scene", scenes)):
            right = [given == each.label for given, each in zip(named, samples, strict=True)]
            assert measures[f"{side}/{key}"].pooled.edited.value == pytest.approx(100 * np.mean(right))


def test_an_edit_that_erases_the_insert_passes_and_one_that_does_nothing_fails(untouched, model, monkeypatch):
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
