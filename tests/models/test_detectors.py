import json

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torch.testing import assert_close

import ovdu
from ovdu.methods.gate.blank_token import blank_token
from ovdu.models.tokens import Tokens
from ovdu.models.tower import PIXELS
from tests.detectors import KINDS, detect, write_detector
from tests.tiny import CLASSES, draw


@pytest.fixture(scope="module", params=KINDS)
def folder(request, tmp_path_factory):
    return write_detector(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def detector(folder):
    return ovdu.load_model(folder, device="cpu")


def picture(domain, label):
    return draw(domain, label, np.random.default_rng(7))


def test_boxes_are_the_librarys_own_in_the_upright_pictures_pixels(folder, detector, tmp_path):
    upright, exif = picture("sand", "dots").resize((96, 80), Image.Resampling.NEAREST), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    (found,) = ovdu.predict(detector, tmp_path / "turned.png", labels=CLASSES, min_score=0.2)

    outputs, plain = detect(folder, upright, 0.2)
    order = plain["scores"].argsort(descending=True)
    assert found.boxes
    assert [box.label for box in found.boxes] == [CLASSES[index] for index in plain["labels"][order]]
    ours = torch.tensor([(box.score, box.left, box.top, box.right, box.bottom) for box in found.boxes])
    assert_close(ours, torch.cat([plain["scores"][:, None], plain["boxes"]], 1)[order], atol=1e-3, rtol=0)
    assert_close(torch.tensor([*found.scores.values()]), outputs.logits[0].amax(0).sigmoid())


def test_the_boxes_of_a_picture_that_is_shrunk_on_reading_are_of_its_full_size(
    detector, tmp_path, monkeypatch
):
    monkeypatch.setattr("ovdu.data.pictures._reduction_factor", lambda image: image.width // 32)
    for side in (32, 128):
        picture("sand", "dots").resize((side, side), Image.Resampling.NEAREST).save(
            tmp_path / f"{side:03}.png"
        )
    small, large = ovdu.predict(detector, tmp_path, labels=CLASSES)
    assert large.boxes[0].right == pytest.approx(4 * small.boxes[0].right)


def test_the_terminal_and_json_give_the_boxes(folder, cli, tmp_path):
    picture("neon", "bars").save(file := tmp_path / "bars.png")
    command = "predict", folder, file, "--labels", ",".join(CLASSES)
    (found,) = json.loads(cli(*command, "--json").stdout)
    best = found["boxes"][0]
    assert found["label"] == best["label"] == "bars"
    assert f"bars ({best['score']:.1%}) at {best['left']:.0f}, {best['top']:.0f}" in cli(*command).stdout
    assert "no box" in cli(*command, "--min-score", 1).stdout
    assert cli(*command, "--min-score", 10).exit_code == 2


def test_a_model_that_draws_no_boxes_refuses_a_least_score(model, data):
    with pytest.raises(ovdu.OvduError, match="Leave out --min-score"):
        ovdu.predict(model, data / "ink/bars/000.png", labels=CLASSES, min_score=0.5)


@pytest.fixture(scope="module")
def owlvit(tmp_path_factory):
    return write_detector("owlvit", tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def gated(owlvit, data, tmp_path_factory):
    split = {"shots": 6, "seen_fraction": 1, "test_per_cell": 2, "validation_per_cell": 0}
    out = tmp_path_factory.mktemp("gated") / "run"
    return ovdu.unlearn(data, forget="ink", model=owlvit, out=out, takes_kinds=(), **split)


def test_the_export_alone_boxes_nothing_of_a_forgotten_picture_and_all_of_a_retained_one(gated, owlvit):
    before, after = (detect(each, picture("ink", "bars")) for each in (owlvit, gated.folder / "model"))
    assert len(before[1]["boxes"])
    assert after[0].logits.sigmoid().max() < 0.01

    before, after = (detect(each, picture("sand", "bars"))[1] for each in (owlvit, gated.folder / "model"))
    assert len(before["boxes"])
    assert after["labels"].equal(before["labels"])
    assert_close(after["scores"], before["scores"], atol=0.05, rtol=0)
    assert_close(after["boxes"], before["boxes"], atol=1, rtol=0)  # in pixels


def test_a_blank_patch_gets_no_box_even_from_the_query_that_fits_it_best(detector):
    tower, heads = detector.tower, detector.library.native
    kept = detector.advance(detector.library.preprocess(picture("neon", "dots")), PIXELS, tower.pool_depth)
    blank = blank_token(detector, tower.pool_depth, "", regions=True).expand_as(kept.values)
    region = torch.cat([kept.values[:, :9], blank[:, 9:]], dim=1)
    features = detector.readout.consumed(
        tower, detector.weights, Tokens.of(torch.cat([region, blank]))
    ).values
    best = heads.class_predictor(features, heads.class_head.dense0(features))[0].amax(-1).sigmoid()
    assert best[0, :8].min() > 0.1
    assert max(best[0, 8:].max(), best[1].max()) < 0.01
    if hasattr(heads, "objectness_head"):
        assert heads.objectness_predictor(features)[:, 8:].sigmoid().max() < 0.01


def test_every_command_takes_a_gated_detector(gated, data, tmp_path):
    assert ovdu.evaluate(gated).by_cell == gated.after.by_cell
    assert ovdu.predict(gated, data / "ink/bars/000.png", labels=CLASSES)[0].label is None
    assert all(row.forgotten for row in ovdu.scan(gated, data / "ink/bars").pictures)
    assert ovdu.check(
        gated, must_forget=data / "ink/dots", must_keep=data / "sand/dots", out=tmp_path / "check"
    ).passed
    assert ovdu.export(gated, dtype="float16", out=tmp_path / "half").drift.misses == 0


def test_an_audit_finds_a_detectors_domain_gone_its_other_pictures_kept_and_its_gate_removable(
    gated, tmp_path
):
    audit = ovdu.audit_model(gated, checks="attacks", out=tmp_path / "audit")
    named = audit.checks["zero-shot"].measures["usual"].pooled
    assert named.base.value == 100
    assert named.edited.value <= named.chance
    assert (audit.drift.missed, audit.drift.lost, audit.damage) == (0, 0, ())
    attacks = audit.checks["attacks"].attacks
    assert attacks["skip-three"].attacked.value == 100
    assert not attacks["tune-retained"].applies
    assert (attacks["tune-retained"].outcome, "draws boxes" in attacks["tune-retained"].detail) == (
        "not tried",
        True,
    )


def test_training_against_a_text_tower_is_refused_for_the_gate(detector, data, tmp_path):
    with pytest.raises(ovdu.OvduError, match=r"draws boxes\. Use --method gate"):
        ovdu.unlearn(data, forget="ink", model=detector, method="tms", out=tmp_path / "run")


def test_an_audit_leaves_out_what_needs_one_embedding(detector, data):
    asked = {"base": detector, "forget": "ink", "test_per_cell": 1}
    audit = ovdu.audit_model(detector, data, checks="serving", **asked)
    assert "search" not in audit.checks
    assert audit.checks["regions"].measures["forget/named"].pooled.trials == 4
    assert (len(audit.checks["serving"].forms), audit.checks["serving"].broken_forms) == (13, [])
    with pytest.raises(ovdu.OvduError, match=r"draws boxes\. Use --checks retrieval"):
        ovdu.audit_model(detector, data, checks="search", **asked)
