"""The newer stored folders, which have a gate with pins."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open

import ovdu
from ovdu.evaluation.audit import results
from ovdu.models import edit
from ovdu.runs import ledger_file, record
from ovdu.sweeps import folder

PINNED = [Path(__file__).parent / name for name in ("runs-3", "v5")]
NEWEST = PINNED[-1]


def test_every_format_that_is_written_today_is_stored():
    """Where this fails, a version has risen: write a new folder with `make.py`."""
    texts = {"gate/run.json": record, "run/audit.json": results, "sweep/sweep.json": folder}
    for file, module in texts.items():
        assert json.loads((NEWEST / file).read_text())["format_version"] == module.FORMAT_VERSION
    for file, module in {"gate/ovdu.ledger": ledger_file, "gate/edit.safetensors": edit}.items():
        with safe_open(NEWEST / file, "pt") as opened:
            assert int(opened.metadata()["format_version"]) == module.FORMAT_VERSION


def forgotten(run, *names):
    return [{each.forgotten for each in ovdu.scan(run, f"data/{name}").pictures} for name in names]


@pytest.mark.parametrize("stored", PINNED, ids=lambda each: each.name)
def test_pins_hold_in_the_checkpoint_the_edit_and_an_amendment_without_the_base(
    stored, tmp_path, monkeypatch
):
    """The pictures of one cell differ by noise alone, so those beside a pin may follow it."""
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "stored"))
    pins = "sand/dots/000.png", "ink/bars/000.png"
    assert forgotten("gate", *pins, "ink/dots", "sand/bars") == [{True}, {False}, {True}, {False}]
    assert ovdu.export("gate", out="again").sha256 == ovdu.open_run("gate").checkpoint.sha256

    shutil.rmtree("base")
    amended = ovdu.amend("gate", must_keep="data/ink/dots/000.png", out="amended")
    assert forgotten(amended, *pins, "ink/dots/000.png") == [{True}, {False}, {False}]
