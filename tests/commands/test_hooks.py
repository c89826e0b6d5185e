"""What a method gets, and what its edit may carry, shown on a method that needs no classes and trains."""

import csv
from typing import ClassVar

import numpy as np
import pytest
import torch

import ovdu
from ovdu.commands.job import draw_job
from ovdu.data.builtin import KINDS
from ovdu.domain.classifier import Classifier, Styles
from ovdu.methods import Edit, MethodSettings
from ovdu.settings import Request

pytestmark = pytest.mark.usefixtures("style_words")

WORDS = {"describe": "ink", "unlike": "neon,sand"}
STYLES = Styles(forget={"ink": 1}, retain={}, go=("ink",), stay=())


class Shift(MethodSettings):
    needs_classes: ClassVar[bool] = False
    size: float = 1e-3
    kind: str = "charts"

    def advice(self, side):
        return f"{'Raise' if side == 'forget' else 'Lower'} size, which is {self.size:g}."


def shift(model, train, validation, settings: Shift):
    """A small size forgets nothing, and a large one everything."""
    bias = model.weights[name := model.tower.pool.mlp.down.bias]
    direction = torch.randn(bias.shape, generator=torch.Generator().manual_seed(0))
    return Edit(
        {name: bias + settings.size * direction},
        styles=STYLES,
        takes_kinds=(settings.kind,),
        classifier=Classifier(direction, torch.tensor(2.0)),
    )


@pytest.fixture(scope="module")
def first(data, deep_checkpoint_of, tmp_path_factory):
    out = tmp_path_factory.mktemp("first")
    return ovdu.unlearn(data, model=deep_checkpoint_of("siglip"), method=shift, out=out, **WORDS)


def test_pictures_sorted_by_words_get_a_held_out_test(first):
    split = first.split
    assert not {each.sha256 for each in split.test} & first.fitted_pictures
    assert (first.drift.cross_validated, first.coverage, first.by_words) == (False, None, True)
    assert first.drift.forget_pictures + first.drift.retain_pictures == len(split.test)


@pytest.mark.parametrize("step", [3, 1])
def test_corrections_are_trained_on_unless_that_leaves_no_test(step, first, deep_model, tmp_path):
    with (first.folder / "manifest.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["domain"] != "unsure"]
    for row in rows[::step]:
        row["sorted_by"] = "user"
    with (tmp_path / "saved.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    job = draw_job(Request.parse({"data": tmp_path / "saved.csv"}, shift), load=lambda: deep_model)
    trained, tested = (
        {each.picture.location for each in side} for side in (job.train.samples, job.split.test)
    )
    assert (job.train.samples, trained & tested) == (job.split.train, set())
    assert {each.domain for each in job.split.test} == {"forget", "retain"}
    assert ({row["path"] for row in rows[::step]} <= trained) == (step > 1)
    assert any("corrected by hand" in each for each in job.warnings) == (step == 1)


def test_a_method_that_needs_classes_refuses_words(data, deep_model, tmp_path):
    with pytest.raises(ovdu.OvduError, match=r"class labels.*--method gate"):
        ovdu.unlearn(data, model=deep_model, method="tms", out=tmp_path, **WORDS)


def test_the_edits_styles_kinds_and_classifier_are_kept(first):
    assert (first.styles, set(first.ordinary)) == (STYLES, set(KINDS) - {"charts"})
    saved = np.load(first.folder / "classifier.npz")
    assert (list(saved["names"]), saved["weight"].shape[1], list(saved["bias"])) == (["ink"], 1, [2])


def test_the_methods_advice_follows_the_side_that_failed(first, data, deep_model, tmp_path):
    sides = {name: data / name for name in ("ink", "sand")}
    ruined = ovdu.unlearn(sides, forget="ink", model=deep_model, method=shift, size=1e4, out=tmp_path)
    for run, advised, other in ((first, "Raise size", "Lower size"), (ruined, "Lower size", "Raise size")):
        for text in (run.answer.text, " ".join(run.warnings)):
            assert (advised in text, other in text) == (True, False)


def test_a_further_training_spares_the_kinds_that_earlier_ones_took(first, data, tmp_path):
    sides = {name: data / name for name in ("neon", "sand")}
    further = {"method": shift, "max_per_domain": 20, "kind": "maps"}
    second = ovdu.unlearn(sides, forget="neon", model=first.model(), out=tmp_path / "2", **further)
    assert second.base.fingerprint == first.base.fingerprint
    assert set(second.ordinary) == set(KINDS) - {"charts", "maps"}
    assert not (second.folder / "classifier.npz").exists()


def test_what_an_earlier_training_forgot_does_not_count_as_lost(run, data, tmp_path):
    """That run forgot ink, which this one's data has as a domain to retain."""
    sides = {each.name: each for each in data.iterdir()}
    second = ovdu.unlearn(sides, forget="neon", model=run, method=shift, out=tmp_path)
    assert (second.earlier.domains, second.drift.lost) == (("ink",), 0)
    assert {each.domain for each in second.split.test} == {"neon", "sand"}


def test_a_gate_goes_on_top_and_only_the_gate_can_be_lifted(first, data, tmp_path):
    sides = {name: data / name for name in ("neon", "sand")}
    gated = ovdu.unlearn(sides, forget="neon", model=first, takes_kinds=(), out=tmp_path / "gate")
    assert [each.name for each in gated.takedowns] == ["ink", "neon"]
    assert "charts" not in gated.ordinary
    assert not (gated.folder / "classifier.npz").exists()
    with pytest.raises(ovdu.OvduError, match="holds a gate, and training it"):
        ovdu.unlearn(sides, forget="sand", model=gated, method=shift, out=tmp_path / "no")
    for run in (first, gated):
        with pytest.raises(ovdu.OvduError, match=r"trained edits cannot be lifted\. Go back"):
            ovdu.amend(run, remove="ink", out=tmp_path / "no")
    lifted = ovdu.amend(gated, remove="neon", out=tmp_path / "lifted")
    assert (lifted.edited_fingerprint, lifted.styles) == (first.edited_fingerprint, STYLES)
