"""Each form's check passes for a sound edit, and fails for one that is known to break in that form."""

import pytest
import torch

from benchmarks.serving import IN_ONNX_RUNTIME, main
from ovdu.evaluation.audit import serving
from ovdu.evaluation.audit.serving import Outputs, Trial
from ovdu.models.forms import FORMS
from ovdu.runs.checkpoint import save_checkpoint
from tests.audit.edits import blanking_ink, cancelling, few_pictures

FP16 = {"fp16", "fp16-autocast", "fp16-products", "fp16-norms", "onnx-fp16", "nf4", "nf4-double"}


@pytest.fixture
def check_of(untouched, monkeypatch):
    monkeypatch.setattr(serving, "_MOST_FORGET", 2)
    monkeypatch.setattr(serving, "_MOST_RETAINED", 3)
    return lambda edited: serving.serving(few_pictures(untouched, edited))


def with_fault(check, fault):
    return {name for name, each in check.forms.items() if fault in each.faults}


def test_a_model_that_only_gains_an_idle_block_holds_in_every_form(check_of, model):
    check = check_of(cancelling(model, [0.0], [0.0]))
    assert [each.faults for each in check.forms.values()] == [[]] * len(FORMS)
    assert check.forms["nf4"].cosines == check.forms["nf4"].base_cosines < (1, 1)


def test_terms_that_cancel_only_in_fp32_break_every_other_form(check_of, model):
    check = check_of(cancelling(model, [4097.0, 4083, 7, 7], [16.0, -16, -16, -16]))
    for fault in ("pictures change sides", "retained pictures drift"):
        assert with_fault(check, fault) == set(check.broken_forms) == set(FORMS) - {"fp32"}


def test_an_overflow_is_found_wherever_fp16_holds_it(check_of, model):
    check = check_of(cancelling(model, [8192.0], [0.0], gain=16))
    assert with_fault(check, "values are not finite") == set(check.broken_forms) == FP16


def test_a_large_constant_breaks_where_it_is_clipped(check_of, model):
    check = check_of(cancelling(model, [16384.0, 8192, 8192], [1.0, -1, -1]))
    assert set(check.broken_forms) - {"int8"} == {"onnx-fp16"}


def test_a_blank_that_cancels_nothing_leaks_in_fp32_and_is_rounded_away_in_bf16(untouched, monkeypatch):
    monkeypatch.setattr(serving, "FORMS", {name: FORMS[name] for name in ("fp32", "bf16")})
    check = serving.serving(few_pictures(untouched, blanking_ink(untouched)))
    assert with_fault(check, "a probe reads it") == {"fp32"}
    assert check.measures["fp32/tokens"].pooled.edited.value > 90
    assert check.measures["bf16/tokens"].pooled.base.value > 90


def test_a_confident_label_is_a_fault_and_a_picture_that_moves_a_little_changes_no_side():
    def outputs(*blank_tokens):
        ordinary, blank = torch.eye(4)[[1, 0]]
        tokens = [torch.cat([blank.expand(1, n, 4), ordinary.expand(1, 8 - n, 4)], 1) for n in blank_tokens]
        return Outputs.join(Outputs.of(each.mean((0, 1)), each) for each in tokens)

    sides = torch.tensor([True, False])
    trial = Trial(sides.long(), sides, outputs(0, 0), outputs(8, 0), lambda found: found[:, 0] * 0.51)
    served = trial.judge("fp16", outputs(0), outputs(8, 0))
    assert served.faults == ["a forgotten picture gets a label"]
    assert trial.judge("fp16", outputs(0), outputs(8, 3)).changed_sides == 0
    assert trial.judge("fp16", outputs(0), outputs(3, 5)).changed_sides == 2


@pytest.mark.parametrize(("kind", "forms"), [("siglip", list(IN_ONNX_RUNTIME)), ("open_clip", ["onnx-fp16"])])
def test_the_benchmark_finds_a_clipped_constant_in_a_checkpoint(
    model_of, checkpoint_of, data, tmp_path, capsys, kind, forms
):
    edited = cancelling(model_of(kind), [16384.0, 8192, 8192], [1.0, -1, -1])
    save_checkpoint(tmp_path / "export", edited, "float32")
    few = "--pictures", 2, "--retained", 3, "--forms", *forms
    main(list(map(str, (tmp_path / "export", checkpoint_of(kind), data, "--forget", "ink", *few))))
    out = capsys.readouterr().out
    rows = {line.split()[1]: line for line in out.splitlines() if line.startswith("| ")}
    assert "pictures change sides" in rows[forms[-1]]
    assert all(rows[form].endswith("|  |") for form in rows if form.endswith("fp32"))
