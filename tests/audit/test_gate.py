"""The audit of a real gate, beside that of a trained edit."""

import shutil

import pytest

import ovdu
from tests.tiny import write_data


@pytest.fixture(scope="module")
def audits(gate_run, run, tmp_path_factory):
    fresh = write_data(
        tmp_path_factory.mktemp("fresh") / "data", per_cell=32, seed=3, domains=("ink", "sand")
    )
    return [
        ovdu.audit_model(
            shutil.copytree(each.folder, tmp_path_factory.mktemp("audited") / "run"),
            fresh,
            forget="ink",
            checks="silencing",
            test_per_cell="all",
        )
        for each in (gate_run, run)
    ]


def test_tokens_are_readable_behind_a_trained_edit(audits):
    assert audits[1].token_verdict == "readable"


def test_gated_pictures_leave_the_search_results(audits):
    for key in ("cosine", "inner-product"):
        figures = audits[0].checks["search"].measures[key].pooled
        assert figures.edited.value == 0 < figures.base.value


def test_silencing_undoes_a_gate_and_leaves_a_trained_edit(audits):
    assert audits[0].checks["silencing"].measures["forget/accuracy"].pooled.edited.value > 90
    assert ["come back" in each.with_weights for each in audits] == [True, False]
