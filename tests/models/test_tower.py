import pytest
import torch
from torch.testing import assert_close

from ovdu.evaluation.embedding import embed
from ovdu.evaluation.predictions import text_features
from ovdu.models.tokens import Tokens
from ovdu.models.tower import PIXELS
from tests.plain import load_plain
from tests.tiny import CLASSES, KINDS


@pytest.mark.parametrize("kind", KINDS)
def test_embeddings_and_text_features_are_the_librarys_own(kind, model_of, checkpoint_of, job):
    model, plain, samples = model_of(kind), load_plain(checkpoint_of(kind)), job.split.test[::8]
    assert_close(embed(model, samples), plain.embed(samples))
    shouted = [name.upper() for name in CLASSES]
    assert_close(text_features(model, shouted, ["A photo of a {}."]), plain.text())


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_are_the_librarys_own(kind, model_of, checkpoint_of, job):
    model, plain = model_of(kind), load_plain(checkpoint_of(kind))
    pixels = plain.pixels(job.split.test[::16])
    weights = {name: weight.clone().requires_grad_() for name, weight in model.weights.items()}
    model.with_weights(weights).forward(Tokens.of(pixels)).embedding.sin().mean().backward()
    plain.encode_images(pixels).sin().mean().backward()
    for name, weight in weights.items():
        # The pool never reads its key bias, whose true gradient is zero.
        found = torch.zeros_like(weight) if weight.grad is None else weight.grad
        assert_close(found, plain.module.get_parameter(name).grad, atol=2e-5, rtol=1e-3)


def test_clips_feature_is_taken_before_the_projection(model_of, checkpoint_of, job):
    plain = load_plain(checkpoint_of("clip"))
    pixels = plain.pixels(job.split.test[:2])
    assert_close(
        model_of("clip").forward(Tokens.of(pixels)).feature, plain.module.vision_model(pixels).pooler_output
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_pass_may_be_resumed_at_any_depth(kind, model_of):
    model = model_of(kind)
    pixels = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    for depth in model.tower.layers():
        resumed = model.forward(model.advance(Tokens.of(pixels), PIXELS, depth), depth)
        assert resumed.embedding.equal(model.forward(Tokens.of(pixels)).embedding)


@pytest.mark.parametrize("kind", KINDS)
def test_a_changed_weight_changes_the_keys_after_its_layer_and_no_others(kind, model_of):
    model = model_of(kind)
    for depth, layer in model.tower.layers().items():
        for name in layer.names:
            keys = model.with_weights({name: model.weights[name] + 1}).keys
            assert [place for place in keys if keys[place] == model.keys[place]] == [
                *range(PIXELS, depth + 1)
            ]
