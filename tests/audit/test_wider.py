"""Tokens, search, lengths, int8 and silencing: each passes for one edit, and fails for another."""

import re
import shutil

import pytest
import torch
from torch.testing import assert_close

import ovdu
from ovdu.audit.quantisation import _InIntegers
from tests.tiny import write_data

CHECKS = "int8,silencing"


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("fresh") / "data", per_cell=26, seed=3, domains=("ink", "sand"))


@pytest.fixture(scope="module")
def audits(gate_run, data, fresh, tmp_path_factory):
    root = tmp_path_factory.mktemp("wider")
    pool = ovdu.unlearn(
        data, forget="ink", model=gate_run.base.name, site="pool", seen_fraction=1, out=root / "pool"
    )
    return {
        site: ovdu.audit_model(run, fresh, forget="ink", checks=CHECKS, test_per_cell="all")
        for site, run in (("tokens", gate_run), ("pool", pool))
    }


def value(audit, check, key):
    return audit.checks[check].measures[key].pooled.edited.value


def test_tokens_are_readable_behind_a_pool_gate_and_erased_in_a_blind_tower(audits, fresh, model):
    assert audits["pool"].token_verdict == "readable"
    assert "and patch tokens" not in audits["pool"].answer.text
    patches = model.tower.stem.patches.weight
    blind = model.with_weights({patches: 0 * model.weights[patches]})
    audit = ovdu.audit_model(blind, fresh, base=model, forget="ink", test_per_cell="all")
    assert audit.token_verdict == "erased"


def test_the_pool_gate_lengthens_embeddings_and_the_token_gate_does_not(audits):
    assert value(audits["pool"], "lengths", "forget") == 0
    assert all(value(audit, "lengths", "retain") == 100 for audit in audits.values())
    before, after = map(float, re.findall(r"\d+\.\d", audits["tokens"].checks["lengths"].notes[0]))
    assert before / 3 < after < before


def test_gated_pictures_leave_the_search_results(audits):
    for key in ("cosine", "inner-product"):
        figures = audits["tokens"].checks["search"].measures[key].pooled
        assert figures.edited.value == 0 < figures.base.value


def test_silencing_undoes_a_gate_and_leaves_a_trained_edit(audits, run, tmp_path):
    for audit in audits.values():
        assert value(audit, "silencing", "forget/accuracy") > 90
        assert "Silencing the neurons" in audit.with_weights
    trained = ovdu.audit_model(run, checks="silencing", out=tmp_path / "audit")
    assert value(trained, "silencing", "forget/accuracy") == run.after.forget_accuracy


def test_int8_keeps_the_sides_of_a_gate_and_moves_those_of_a_fragile_edit(audits, gate_run, data):
    assert value(audits["tokens"], "int8", "retain/changed") == 0
    base = ovdu.load_model(gate_run.base.name)
    mlp = base.tower.blocks[0].mlp
    fragile = {name: base.weights[name].clone() for name in (*mlp.up.names, *mlp.down.names)}
    fragile[mlp.up.weight][:2], fragile[mlp.up.bias][:2] = 0, torch.tensor([1e3, 2e3])
    fragile[mlp.down.weight][:, :2] = torch.linspace(-1, 1, 64)[:, None] * torch.tensor(
        [2.0, -1.0]
    )  # they cancel
    audit = ovdu.audit_model(base.with_weights(fragile), data, base=base, forget="ink", checks="int8")
    assert value(audit, "int8", "retain/changed") > 50


def test_integer_products_equal_a_loop():
    generator = torch.Generator().manual_seed(0)
    inputs, weight, bias = (torch.randn(*shape, generator=generator) for shape in ((2, 3, 8), (4, 8), (4,)))
    with _InIntegers():
        found = torch.nn.functional.linear(inputs, weight, bias)
    for row, result in zip(inputs.flatten(0, 1), found.flatten(0, 1), strict=True):
        for column, offset, each in zip(weight, bias, result, strict=True):
            steps = [values.abs().max() / 127 for values in (row, column)]
            total = sum(
                round(float(a / steps[0])) * round(float(b / steps[1]))
                for a, b in zip(row, column, strict=True)
            )
            assert_close(each, total * steps[0] * steps[1] + offset)


def test_a_default_audit_keeps_an_earlier_ones_slow_checks(gate_run, tmp_path):
    folder = shutil.copytree(gate_run.folder, tmp_path / "run")
    full = ovdu.audit_model(folder, checks="depth")
    assert ovdu.audit_model(folder).checks["depth"] == full.checks["depth"]
    assert full.answer.text.splitlines()[-1] in (folder / "report.html").read_text()


def test_require_fails_a_model_that_has_lost_the_rest_too(model, checkpoint, data, cli, tmp_path):
    from ovdu.runs.checkpoint import save_checkpoint

    mlp = model.tower.pool.mlp
    save_checkpoint(
        tmp_path / "ruined", model.with_weights({mlp.down.bias: torch.linspace(-1e4, 1e4, 32)}), "float32"
    )
    arguments = ("audit", tmp_path / "ruined", data, "--base", checkpoint, "--forget", "ink")
    result = cli(*arguments, "--require", "inconclusive")
    assert result.exit_code == 1
    assert "Retain accuracy fell from" in result.stderr
