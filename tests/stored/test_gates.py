"""The gates of earlier releases, in `gates/`. `scans.json` holds what those releases made of the pictures."""

import json
import shutil
from pathlib import Path

import pytest

import ovdu
from ovdu.commands.unlearn import with_config
from ovdu.settings import Request

RUNS = ("token", "pinned", "second", "words", "talk", "format-1")


@pytest.fixture(autouse=True)
def _inside_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "gates", tmp_path / "stored"))


def forgotten(run, domain):
    return {each.forgotten for each in ovdu.scan(run, f"data/{domain}").pictures}


@pytest.mark.parametrize("name", RUNS)
def test_each_scores_as_it_did_and_lifts_to_its_base(name):
    run, scanned = ovdu.open_run(name), json.loads(Path("scans.json").read_text())[name]
    for each in ovdu.scan(run, "data").pictures:
        drift, is_forgotten, gate = scanned[each.path]
        assert (each.drift, each.forgotten) == (pytest.approx(drift, abs=1e-3), is_forgotten)
        assert gate in (None, each.gate)
    if run.split.classes:
        assert ovdu.evaluate(run).retain_accuracy == run.after.retain_accuracy
    assert ovdu.export(run, out="again").dtype == run.checkpoint.dtype
    assert ovdu.load_model("again").fingerprint == run.edited_fingerprint
    lifted = ovdu.amend(run, remove=[gate.name for gate in run.gates], out="bare")
    assert lifted.edited_fingerprint == ovdu.load_model("talker" if run.talks else "base").fingerprint


def test_a_token_gate_moves_to_the_new_circuit_to_take_pins_without_its_pictures():
    shutil.copytree("data/sand/rungs", "pins")
    shutil.move("data", "moved")
    amended = ovdu.amend("token", must_forget="pins/000.png", out="new")
    shutil.move("moved", "data")
    assert (amended.drift, amended.answer.may_serve) == (None, False)
    assert amended.model().tower.block_count == amended.base().tower.block_count + 3
    assert (forgotten(amended, "ink"), forgotten(amended, "sand/bars")) == ({True}, {False})
    assert ovdu.scan(amended, "pins").pictures[0].forgotten


def test_one_of_two_is_lifted_and_stored_pins_go_on_holding():
    one = ovdu.amend("second", remove="ink", out="one")
    assert (forgotten(one, "neon"), forgotten(one, "sand")) == ({True}, {False})
    more = ovdu.amend("pinned", must_keep="data/sand/rungs/000.png", out="more")
    first = [ovdu.scan(more, f"data/{cell}").pictures[0].forgotten for cell in ("ink/bars", "sand/dots")]
    assert first == [False, True]


@pytest.mark.parametrize("name", ["token", "format-1"])
def test_a_new_gate_follows_and_leans_on_neither_folder(name):
    run = ovdu.unlearn({"neon": "data/neon", "sand": "data/sand"}, forget="neon", model=name, out="next")
    shutil.rmtree(name)
    assert [forgotten(run, domain) for domain in ("ink", "neon", "sand")] == [{True}, {True}, {False}]
    assert name == "token" or run.blanks_regions is False
    assert forgotten(ovdu.amend(run, remove="neon", out="less"), "ink") == {True}


@pytest.mark.parametrize("name", RUNS)
def test_a_copied_export_takes_no_further_gate(name):
    shutil.copytree(f"{name}/model", "copy")
    with pytest.raises(ovdu.OvduError, match="continues from the run folder"):
        ovdu.unlearn({"neon": "data/neon", "sand": "data/sand"}, forget="neon", model="copy", out="next")


@pytest.mark.parametrize("name", ["token", "format-1"])
def test_a_copied_export_is_not_trained_over(name):
    shutil.copytree(f"{name}/model", "copy", ignore=shutil.ignore_patterns("ovdu.ledger", "README.md"))
    with pytest.raises(ovdu.OvduError, match="holds a gate, and training it"):
        ovdu.unlearn("data", forget="neon", model="copy", method="tms", shots=2, test_per_cell=1, out="next")


def test_a_replay_leaves_out_the_settings_that_are_gone():
    replayed = with_config(Path("token"), {})
    assert {"site", "min_cosine"} <= ovdu.open_run("token").method_settings.keys()
    assert Request.parse(replayed).method_settings.regions


def test_a_run_without_a_list_of_takedowns_gets_its_own(monkeypatch):
    monkeypatch.chdir(Path(__file__).parent / "v1")
    run = ovdu.open_run("run")
    (takedown,) = run.trained
    assert takedown.name == "ink"
