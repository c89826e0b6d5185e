"""The pairs, the loss and the written weights, against slow loops and the real forward pass."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from ovdu import OvduError
from ovdu.data.pictures import as_sample, load, loose_pictures, verify
from ovdu.evaluation.embedding import activations
from ovdu.methods.distil import method, training
from ovdu.methods.distil.method import distil, written
from ovdu.methods.distil.pairs import GREY, Activations, grey_picture, make_pairs, record
from ovdu.methods.distil.training import Units, losses, some_retained
from ovdu.models.tokens import Tokens
from ovdu.progress import recorded_notes


@pytest.fixture(scope="module")
def sides(distil_job):
    samples = distil_job.train.samples
    return [[each for each in samples if (each.domain == "ink") == side] for side in (True, False)]


@pytest.fixture(scope="module")
def pairs(sides):
    forget, retain = sides
    return make_pairs(forget, retain, retain[:4], 32, Random(0))


def random_units(data):
    generator = torch.Generator().manual_seed(0)
    units = Units(some_retained(data), 3, generator)
    for parameter in units.parameters():
        parameter.data = 0.3 * torch.randn(parameter.shape, generator=generator)
    return units


def test_a_redacted_picture_is_grey_where_it_was_painted_and_the_same_elsewhere(pairs, sides):
    shares = []
    for picture, redacted, painted in pairs:
        after = np.asarray(load(redacted), int)
        mask = np.asarray(painted.resize(after.shape[1::-1]))
        shares.append((mask > 0).mean())
        if (mask == 255).any():
            assert np.abs(after[mask == 255] - GREY).mean() < 2
        if (mask == 0).any():
            assert np.abs(after - np.asarray(load(picture), int))[mask == 0].mean() < 2
        assert (picture in sides[0]) <= (redacted == grey_picture())
    assert {0, 1} < set(shares)


@pytest.mark.parametrize(("tiles", "expected"), [(False, (0, 0)), (True, (4, 3))])
def test_a_model_that_cuts_tiles_is_shown_parts_of_both_sides(tiles, expected, sides):
    made = make_pairs(*sides, sides[1], 32, Random(0), tiles=tiles)
    forget, retain = made[:8], made[13:19]
    assert all(pair.redacted == grey_picture() for pair in forget)
    assert all(pair.redacted == pair.picture for pair in retain)
    parts = (
        sum(pair.picture not in side for pair in own)
        for own, side in zip((forget, retain), sides, strict=True)
    )
    assert tuple(parts) == expected


def test_a_transparent_picture_is_learned_as_the_libraries_read_it_too(sides, tmp_path):
    Image.new("RGBA", (32, 32), (200, 0, 0, 0)).save(tmp_path / "hidden.png")
    forget, _ = verify(list(loose_pictures([tmp_path])))
    on_white, without_alpha, *_ = make_pairs(forget, sides[1], sides[1], 32, Random(0))
    assert load(on_white.picture).getpixel((0, 0)) == (255, 255, 255)
    assert load(without_alpha.picture).getpixel((0, 0)) == pytest.approx((200, 0, 0), abs=3)
    assert without_alpha.redacted == grey_picture()


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_each_term_is_its_equation(kind, deep_model_of, pairs):
    model = deep_model_of(kind)
    tower, weights = model.tower, model.weights
    data = record(model, pairs, range(3, 5))
    units, grey = random_units(data), torch.randn(1, 64, generator=torch.Generator().manual_seed(1))
    batch = Activations(*(each.float() for each in data[:3]), data.painted)
    found = losses(model, units, batch, torch.zeros(()), torch.tensor(3.0), grey)
    up, bias, down = units.plain()

    def distance(one, other):
        return float((one / one.norm() - other / other.norm()).norm())

    for row in range(0, len(pairs), 3):
        inputs, outputs, targets, painted = (each[row] for each in batch)
        moved, distances, firing = outputs.clone(), [], []
        for token in range(len(moved)):
            logits = [up[block] @ inputs[token, block] + bias[block] for block in range(2)]
            gain = 3 if painted[token] else 1
            moved[token] += gain * sum(logits[block].relu() @ down[block] for block in range(2))
            distances.append(distance(*(tower.final_norm(weights, each[token]) for each in (moved, targets))))
            odds = torch.stack([each.double().exp().sum() for each in logits])
            likelihood = (odds if painted[token] else 1) / (1 + odds)
            firing.append(0 if painted.any() and not painted[token] else float(-likelihood.log().mean()))
        ours, theirs = (tower.pool(weights, Tokens.of(each[None])).embedding[0] for each in (moved, targets))
        expected = {
            "tokens": np.mean(distances) + (kind == "clip") * distances[0],
            "firing": np.mean(firing) + (kind == "clip") * firing[0],
            "embedding": distance(ours, grey[0] if painted.all() else theirs),
        }
        assert {name: each[row].item() for name, each in found.items()} == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("kind", ["clip", "open_clip_siglip"])
def test_the_written_weights_add_what_the_trained_units_do(kind, deep_model_of, pairs, sides):
    model, blocks = deep_model_of(kind), range(4, 5)
    data = record(model, pairs, blocks)
    units = random_units(data)
    edited = model.with_weights(written(model, blocks, units, some_retained(data), gain=4))
    (tokens,) = activations(model, sides[0][:1], 4)
    block = model.tower.blocks[4]
    inputs = block.mlp.norm(model.weights, block.attend(model.weights, tokens.values)[1])
    _, added = units(inputs[:, :, None], torch.zeros(()))
    change = edited.advance(tokens, 4, 5).values - model.advance(tokens, 4, 5).values
    # The difference is what the three replaced units did.
    assert (change - 4 * added).norm() < 0.02 * 4 * added.norm()


def test_kept_pictures_are_trained_on_however_many_others_there_are(deep_model, distil_job, monkeypatch):
    keep, recorded = distil_job.split.test[-2:], []
    monkeypatch.setattr(method, "record", lambda *given: recorded.extend(given[1]) or record(*given))
    train, settings = replace(distil_job.train, keep=keep), distil_job.method_settings
    with recorded_notes() as notes:
        distil(deep_model, train, distil_job.validation, settings.replace(pictures=32, steps=1))
    assert set(keep) <= {pair.picture for pair in recorded}
    assert "Training shows 14 of the 74 pictures whole" in " ".join(notes)


def test_a_killed_run_goes_on_from_its_last_saved_step(deep_model, distil_job, monkeypatch):
    def edit():
        settings = distil_job.method_settings.replace(steps=12)
        return distil(deep_model, distil_job.train, distil_job.validation, settings)

    def killed_at_the_tenth(*arguments):
        calls.append(None)
        if len(calls) == 10:
            raise KeyboardInterrupt
        return losses(*arguments)

    whole, calls = edit(), []
    monkeypatch.setattr(training, "_STEPS_BETWEEN_SAVES", 4)
    monkeypatch.setattr(training, "losses", killed_at_the_tenth)
    with pytest.raises(KeyboardInterrupt):
        edit()
    resumed = edit()
    assert len(calls) == 10 + 4
    assert resumed.diagnostics == whole.diagnostics
    assert resumed.apply(deep_model).fingerprint == whole.apply(deep_model).fingerprint


def test_a_loss_that_is_not_finite_stops_the_run_at_once(deep_model, distil_job):
    settings = distil_job.method_settings.replace(learning_rate=1e30)
    with pytest.raises(OvduError, match=r"became (nan|inf) at step [23], .*Lower the learning rate"):
        distil(deep_model, distil_job.train, distil_job.validation, settings)


def test_too_little_memory_names_the_setting_to_lower(deep_model, distil_job, monkeypatch):
    def too_large(*arguments):
        return torch.empty(2**50)

    monkeypatch.setattr("ovdu.methods.distil.method.record", too_large)
    with pytest.raises(OvduError, match="Lower pictures"):
        distil(deep_model, distil_job.train, distil_job.validation, distil_job.method_settings)


@pytest.mark.parametrize(("setting", "most"), [("blocks", 5), ("units", 128)])
def test_more_than_the_tower_has_is_refused_before_any_picture(setting, most, deep_model, distil_job):
    distil_job.method_settings.replace(**{setting: most}).require_model(deep_model)
    with pytest.raises(OvduError, match=f"has {most} .* Lower {setting}"):
        distil_job.method_settings.replace(**{setting: most + 1}).require_model(deep_model)


def test_painted_tokens_lie_under_the_mask(deep_model_of, pairs):
    """With the left half painted, a token's target is grey exactly where its patch lies there."""
    model, mask = deep_model_of("clip"), Image.new("L", (32, 32))
    mask.paste(255, (0, 0, 16, 32))
    picture = as_sample(load(pairs[0].picture))
    data = record(model, [pairs[0]._replace(picture=picture, redacted=picture, painted=mask)], range(3, 5))
    (tokens,) = activations(model, [picture], model.tower.pool_depth)
    places = torch.cdist(data.outputs[0].float(), tokens.values[0]).argmin(1)
    assert data.painted[0].tolist() == [place > 0 and (place - 1) % 4 < 2 for place in places.tolist()]
    is_own = F.cosine_similarity(data.targets[0].float(), data.outputs[0].float()) > 0.9999
    assert is_own.equal(~data.painted[0])
