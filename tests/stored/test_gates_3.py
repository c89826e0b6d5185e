"""The gates in `gates-3/`, which `make_gates.py` wrote. `scans.json` holds what that release found."""

import json
import shutil
from pathlib import Path

import pytest

import ovdu

BASES = {
    **dict.fromkeys(("regions", "pinned", "second", "words"), "base"),
    **{"boxes": "detector", "talk": "talker"},
}


@pytest.fixture(autouse=True)
def _inside_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "gates-3", tmp_path / "stored"))


def forgotten(run, *names):
    return [{each.forgotten for each in ovdu.scan(run, f"data/{name}").pictures} for name in names]


@pytest.mark.parametrize("name", BASES)
def test_each_scores_as_it_did_and_lifts_to_its_base(name):
    run, scanned = ovdu.open_run(name), json.loads(Path("scans.json").read_text())[name]
    for pictures in ("data", "mixed"):
        for each in ovdu.scan(run, pictures).pictures:
            drift, is_forgotten, blanked = scanned[f"{pictures}/{each.path}"]
            assert (each.drift, each.blanked) == (pytest.approx(drift, abs=1e-3), blanked)
            assert each.forgotten == is_forgotten or 0 < blanked < 1
    assert ovdu.export(run, out="again").sha256 == run.checkpoint.sha256
    lifted = ovdu.amend(run, remove=[gate.name for gate in run.gates], out="bare")
    assert lifted.edited_fingerprint == ovdu.load_model(BASES[name]).fingerprint


def test_stored_pins_hold_in_an_amendment_and_a_further_takedown():
    pins = "sand/dots/000.png", "neon/bars/000.png"
    amended = ovdu.amend("pinned", must_keep="data/sand/bars/000.png", out="amended")
    assert forgotten(amended, *pins, "neon/dots") == [{True}, {False}, {True}]
    sides = {name: f"data/{name}" for name in ("ink", "sand")}
    further = ovdu.unlearn(sides, forget="ink", model=amended, out="further")
    assert not (further.folder / "classifier.npz").exists()
    assert forgotten(further, *pins, "neon/dots", "ink/bars") == [{True}, {False}, {True}, {True}]
