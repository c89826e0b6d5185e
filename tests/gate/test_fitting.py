"""What a token classifier is fitted on, and what it learns of it."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModel, AutoProcessor
from transformers.image_utils import load_image

import ovdu
from benchmarks import gate_ablation
from ovdu.data.builtin import KINDS
from ovdu.methods.gate.amending import _joint_fit
from ovdu.methods.gate.ledger import Gate, Ledger, PoolGate
from ovdu.methods.gate.token_classifier import fit_token_classifier, neighbours
from ovdu.methods.gate.token_data import FOLDS, Role, TokenData, built_in_rows
from tests.tiny import write_data


def made_up(seed):
    """A token of the domain is shifted one way or the opposite, which no linear classifier can find."""
    generator, roles = torch.Generator().manual_seed(seed), torch.tensor(list(Role)).repeat_interleave(32)
    covered = torch.zeros(len(roles), 14, 14)
    for row in (roles == Role.PASTED).nonzero()[:, 0]:
        top, left = torch.randint(9, (2,), generator=generator)
        covered[row, top : top + 6, left : left + 6] = 1
    inside = covered.flatten(1) + (roles == Role.FORGET)[:, None]
    tokens = torch.randn(len(roles), 196, 32, generator=generator)
    signs = torch.randint(2, inside.shape, generator=generator) * 2 - 1
    tokens[..., :8] += (2 * inside * signs)[..., None] * torch.tensor([1, -1]).repeat(4)
    tokens = torch.nn.functional.layer_norm(tokens, (32,)).half()
    return TokenData(
        tokens, covered.flatten(1), roles, torch.arange(len(roles)) % FOLDS, roles != Role.PASTED
    )


def fitted(data_set, **options):
    return fit_token_classifier(
        data_set, neighbours(196).expand(len(data_set.roles), -1, -1), 1, 0, **options
    )


@cache
def gate_on(seed, shift=0):
    """A gate of made-up data. With a `shift`, its domain shows in other channels."""
    data_set = made_up(seed)
    data_set = data_set._replace(tokens=data_set.tokens.roll(shift, -1))
    record = SimpleNamespace(name="earlier", false_alarm_percent=1)
    return Gate(record, fitted(data_set).classifier, data_set, None)


def fitted_jointly(gates, built_in):
    stream = SimpleNamespace(attention=lambda tokens: neighbours(196).expand(len(tokens), -1, -1))
    return _joint_fit(Ledger(gates), built_in, stream)


def test_a_classifier_blanks_new_pictures_and_regions_and_spares_the_rest():
    classifier, new = gate_on(0).classifier, made_up(1)
    blank, is_pasted = classifier.blanks(new.tokens).float(), new.roles == Role.PASTED
    assert blank[new.roles == Role.FORGET].all()
    assert blank[(new.roles == Role.RETAIN) | (new.roles == Role.BUILT_IN)].mean() < 0.002
    assert blank[is_pasted][new.covered[is_pasted] == 1].mean() > 0.8
    assert blank[is_pasted][new.covered[is_pasted] == 0].mean() < 0.3


def test_a_large_region_does_not_take_its_scene_with_it():
    def with_large_regions(data_set):
        is_pasted, covered = data_set.roles == Role.PASTED, torch.zeros(14, 14)
        covered[:9, :9] = 1
        inside = covered.flatten() == 1
        tokens = data_set.tokens[data_set.roles == Role.RETAIN].flip(1)
        tokens[:, inside] = data_set.tokens[data_set.roles == Role.FORGET][:, inside].flip(0)
        data_set.tokens[is_pasted], data_set.covered[is_pasted] = tokens, covered.flatten()
        return data_set

    classifier, new = fitted(with_large_regions(made_up(0))).classifier, with_large_regions(made_up(1))
    blank = classifier.blanks(new.tokens[new.roles == Role.PASTED]).view(-1, 14, 14)
    assert blank[:, :8, :8].float().mean() > 0.9
    assert blank[:, 12:].float().mean() < 0.01


def test_a_folds_classifier_never_sees_its_rows():
    """Only the forget pictures of one fold have their own shift, so its classifier cannot know that."""
    data_set = made_up(0)
    is_odd = (data_set.folds == 0) & (data_set.roles == Role.FORGET)
    data_set.tokens[is_odd] = data_set.tokens[is_odd].roll(16, -1)
    fit = fitted(data_set)
    assert fit.classifier.blanks(data_set.tokens[is_odd]).all()
    assert not fit.held_out[is_odd].any()


def test_where_regions_cannot_be_found_it_judges_whole_pictures():
    data_set = made_up(0)
    data_set.tokens[data_set.roles == Role.PASTED] = data_set.tokens[data_set.roles == Role.RETAIN]
    assert fitted(data_set).classifier.region_weight == 0


def test_without_regions_it_blanks_all_of_a_picture_or_none():
    new = made_up(1)
    blank = fitted(made_up(0), regions=False).classifier.blanks(new.tokens)
    assert torch.equal(blank.any(1), blank.all(1))
    assert blank[new.roles == Role.FORGET].all()


@pytest.mark.parametrize("pool_gates", [(), (PoolGate(None, {}),)])
def test_a_joint_fit_blanks_no_region_before_a_gate_in_the_pool(pool_gates):
    built_in = made_up(2).select(made_up(2).roles == Role.BUILT_IN)
    classifier = fitted_jointly((*pool_gates, gate_on(0), gate_on(1)), built_in).classifier
    assert (classifier.region_weight == 0) == bool(pool_gates)


def test_a_joint_fit_leaves_a_gate_the_built_in_pictures_that_it_takes():
    """A gate of an earlier release does not list their kinds, and they outnumber its own pictures."""
    built_in = made_up(2).select(made_up(2).roles < Role.BUILT_IN)
    is_taken = built_in.roles == Role.FORGET
    built_in.roles.fill_(Role.BUILT_IN)
    blank = fitted_jointly((gate_on(0), gate_on(1, shift=16)), built_in).classifier.blanks(built_in.tokens)
    assert torch.equal(blank.all(1), is_taken)


def test_the_rows_of_a_fit_leave_out_the_kinds_that_it_takes():
    assert {row.sample.domain for row in built_in_rows(["charts"])} == set(KINDS) - {"charts"}


def test_a_kind_that_the_gate_takes_is_neither_spared_nor_reported(data, model, tmp_path):
    run = ovdu.unlearn(data, forget="ink", model=model, takes_kinds="Charts,plain", out=tmp_path / "run")
    assert set(run.ordinary) == set(KINDS) - {"charts", "plain"}


def test_sides_that_are_alike_are_refused_with_a_page(model, tmp_path):
    sides = {name: write_data(tmp_path / name, 6, seed, ["ink"]) for seed, name in enumerate(("one", "two"))}
    with pytest.raises(ovdu.OvduError, match=r"No classifier .* misses \d+ of \d+, .*run-refused\.html"):
        ovdu.unlearn(sides, forget="one", model=model, out=tmp_path / "run")
    assert "data:image/jpeg" in (tmp_path / "run-refused.html").read_text()
    assert not (tmp_path / "run").exists()


@torch.no_grad()
def test_transparent_pictures_are_blanked_as_the_library_shows_them(data, deep_checkpoint_of, tmp_path):
    (clip_art := tmp_path / "clip_art").mkdir()
    for path in (data / "neon").rglob("00*.png"):
        pixels = np.array(Image.open(path).convert("RGBA"))
        pixels[pixels[..., 0] < 128] = 0
        Image.fromarray(pixels).save(clip_art / f"{path.parent.name}{path.name}")
    sides = {"clip_art": clip_art, "sand": data / "sand"}
    run = ovdu.unlearn(sides, forget="clip_art", model=deep_checkpoint_of("siglip"), out=tmp_path / "run")
    images, export = [load_image(str(path)) for path in sorted(clip_art.iterdir())], run.folder / "model"
    pixels = AutoProcessor.from_pretrained(export).image_processor(images, return_tensors="pt").pixel_values
    assert AutoModel.from_pretrained(export).vision_model(pixels).pooler_output.std(0).max() < 1e-3
    assert all(each.forgotten for each in ovdu.scan(run, clip_art).pictures)


def test_every_ablation_of_the_benchmark_changes_a_rule_that_exists():
    tables = gate_ablation.POOLED, gate_ablation.TRAINING, gate_ablation.CALIBRATION, gate_ablation.CIRCUIT
    changes = [change for table in tables for each in table.values() for change in each]
    assert [name for module, name, value in changes if getattr(module, name, value) == value] == []
