"""The audit of a real gate, beside that of a trained edit."""

import json
import shutil

import pytest

import ovdu
from tests.report.made_up import text_of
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


def test_the_verdict_says_that_probes_read_a_trained_edits_embeddings(audits):
    said = "Handing out embeddings: no. In an audit, a probe still reads the embeddings of forgotten pictures"
    assert said in audits[1].answer.text


def test_a_gate_is_found_and_skipped_and_every_output_says_so(gate_run, cli, tmp_path):
    folder = shutil.copytree(gate_run.folder, tmp_path / "run")
    printed = " ".join(cli("audit", folder, "--checks", "attacks").stdout.split())
    stored = json.loads((folder / "audit.json").read_text())
    attacks, page = stored["checks"]["attacks"]["attacks"], (folder / "report.html").read_text()
    assert (attacks["skip-three"]["outcome"], attacks["skip-three"]["undone"]) == ("worked", 100)
    assert attacks["relearn-64"]["outcome"] == "not tried"
    cheapest = next(each for each in attacks.values() if each["outcome"] == "worked")
    for shown in (stored["with_weights"], printed, text_of(page, "answer")):
        assert f"by {cheapest['title']} ({cheapest['detail']}), the cheapest attack that worked" in shown
    for shown in (printed, text_of(page, "attacks")):
        assert all(each["detail"] in shown for each in attacks.values())
