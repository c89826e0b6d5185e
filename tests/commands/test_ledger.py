"""Takedowns in a row, and amendments."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ovdu
from tests.tiny import DOMAINS, TMS, draw

SPLIT = {"seen_fraction": 1, "shots": 4, "test_per_cell": 4}


def forgotten(run, folder):
    return [(each.forgotten, each.gate) for each in ovdu.scan(run, folder).pictures]


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def runs(data, deep_checkpoint_of, tmp_path_factory):
    """`ink`, and then `neon` with no ink in its data. The first pictures are gone."""
    root, made, model = tmp_path_factory.mktemp("ledger"), [], deep_checkpoint_of("siglip")
    for name in ("ink", "neon"):
        folders = {
            each: shutil.copytree(data / each, root / "pictures" / each)
            for each in DOMAINS[DOMAINS.index(name) :]
        }
        model = ovdu.unlearn(folders, forget=name, model=model, out=root / name)
        made.append(model)
        shutil.rmtree(root / "pictures")
    return made


@pytest.fixture
def between(tmp_path):
    """Pictures that are a blend of `neon` and `sand`, so that a gate may go either way."""
    generator = np.random.default_rng(7)
    for side, label, share in (("forget", "bars", 0.3), ("keep", "dots", 0.7)):
        (tmp_path / side).mkdir()
        for index in range(3):
            blend = Image.blend(draw("sand", label, generator), draw("neon", label, generator), share)
            blend.save(tmp_path / side / f"{index}.png")
    return tmp_path


def test_a_second_takedown_keeps_the_first_and_scan_names_each_gate(runs, data):
    assert [gate.name for gate in runs[1].gates] == ["ink", "neon"]
    assert forgotten(runs[1], data / "neon").count((True, "neon")) >= 62  # of 64
    assert {gone for gone, _ in forgotten(runs[1], data / "ink")} == {True}
    assert (True, "ink") in forgotten(runs[1], data / "ink")
    assert set(forgotten(runs[1], data / "sand")) == {(False, None)}
    for file in ("report.html", "model/README.md"):
        assert all(name in (runs[1].folder / file).read_text() for name in ("ink", "neon"))


def test_removing_one_gate_leaves_the_other_and_removing_all_gives_the_base(runs, data, tmp_path):
    without = ovdu.amend(runs[1], remove="NEON", out=tmp_path / "one")
    assert without.edited_fingerprint == runs[0].edited_fingerprint
    assert set(forgotten(without, data / "neon")) != {(True, "neon")}
    lifted = ovdu.amend(without, remove="ink", out=tmp_path / "none")
    assert (lifted.gates, ovdu.load_model(lifted.folder / "model").fingerprint) == (
        (),
        runs[0].base.fingerprint,
    )


def test_an_export_holds_the_model_alone_and_a_takedown_goes_on_from_its_run(runs, data, tmp_path):
    base, export = Path(runs[0].base.name), shutil.copytree(runs[1].folder / "model", tmp_path / "export")
    assert {path.name for path in export.iterdir()} == {"README.md", *(path.name for path in base.iterdir())}
    with pytest.raises(ovdu.OvduError, match="continues from the run folder"):
        ovdu.unlearn(data, forget="sand", model=export, out=tmp_path / "run")
    with pytest.raises(ovdu.OvduError, match="holds a gate, and training it"):
        ovdu.unlearn(data, forget="sand", model=runs[1].folder / "model", out=tmp_path / "run", **TMS)


def test_a_third_takedown_needs_neither_earlier_run_nor_the_base(data, deep_checkpoint_of, tmp_path):
    base = model = shutil.copytree(deep_checkpoint_of("siglip"), tmp_path / "base")
    (base / "LICENSE").write_text("Terms.")
    for number, name in enumerate(("ink", "neon")):
        model = ovdu.unlearn(data, forget=name, model=model, out=tmp_path / str(number), **SPLIT)
    assert (model.earlier.domains, model.earlier.lost, model.drift.lost) == (("ink",), 0, 0)
    assert {each.domain for each in model.split.test} == {"neon", "sand"}
    shutil.rmtree(tmp_path / "0")
    shutil.rmtree(base)
    with pytest.raises(ovdu.OvduError, match="only exact copy"):
        ovdu.export(model, dtype="float16")
    third = ovdu.unlearn(
        {name: data / name for name in ("ink", "sand")}, forget="ink", model=model, out=tmp_path / "2"
    )
    shutil.rmtree(tmp_path / "1")
    assert (third.drift.misses, third.earlier.domains) == (0, ("ink",))
    assert "Earlier edits already take ink." in third.answer.text
    assert third.base().fingerprint == ovdu.load_model(deep_checkpoint_of("siglip")).fingerprint
    kept = ovdu.amend(third, must_keep=data / "ink" / "bars" / "000.png", out=tmp_path / "3")
    assert forgotten(kept, data / "ink" / "bars")[0] == (False, None)
    assert {gone for gone, _ in forgotten(kept, data / "ink" / "dots")} == {True}
    assert (kept.folder / "model" / "LICENSE").read_text() == "Terms."


@pytest.mark.usefixtures("style_words")
def test_many_alike_pins_hold_and_cross_validated_counts_follow_the_amended_weights(
    data, deep_model, tmp_path
):
    run = ovdu.unlearn(data, describe="ink", unlike="neon,sand", model=deep_model, out=tmp_path / "run")
    kept = ovdu.amend(run, must_keep=data / "ink" / "bars", out=tmp_path / "kept")
    assert set(forgotten(kept, data / "ink" / "bars")) == {(False, None)}
    lifted = ovdu.amend(run, remove="ink", out=tmp_path / "bare")
    assert (run.drift.misses, lifted.drift.misses, lifted.answer.may_serve) == (0, 100, False)
    assert (lifted.drift.forget_pictures, lifted.drift.cross_validated) == (run.drift.forget_pictures, True)


def test_the_ledger_of_another_run_is_refused(runs, tmp_path):
    mixed = shutil.copytree(runs[1].folder, tmp_path / "mixed")
    shutil.copy(runs[0].folder / "ovdu.ledger", mixed)
    with pytest.raises(ovdu.OvduError, match="ledger of another run"):
        ovdu.amend(mixed, remove="neon", out=tmp_path / "run")


def test_pins_hold_recompressed_and_in_later_amendments(runs, between, cli):
    before = files_of(runs[1].folder)
    result = cli("amend", runs[1].folder, "--must-forget", between / "forget", "--out", between / "first")
    assert ".png: now forgotten" in result.stdout
    second = ovdu.amend(between / "first", must_keep=between / "keep", out=between / "second")
    for side in ("forget", "keep"):
        for path in list((between / side).iterdir()):
            Image.open(path).save(file := io.BytesIO(), "JPEG", quality=60)
            path.with_suffix(".jpg").write_bytes(file.getvalue())
        assert {gone for gone, _ in forgotten(second, between / side)} == {side == "forget"}
    assert len(second.gates[1].pins) == 6
    assert files_of(runs[1].folder) == before
    with pytest.raises(ovdu.OvduError, match=r"Pinned both ways: .*0\.png"):
        ovdu.amend(second, must_keep=between / "forget" / "0.png", out=between / "third")


def test_mistakes_are_named_and_leave_no_folder(runs, data, between):
    picture = between / "keep" / "0.png"
    twin = Image.open(picture)
    twin.putpixel((0, 0), (0, 0, 0))
    twin.save(between / "twin.png")
    for message, arguments in {
        r"Pinned both to forget and to keep: .*0\.png": {"must_forget": picture, "must_keep": picture},
        r"too alike.*twin\.png": {"must_forget": picture, "must_keep": between / "twin.png"},
        "Unknown gate 'nein'. Did you mean 'neon'": {"remove": "nein"},
        "nothing to amend": {},
    }.items():
        with pytest.raises(ovdu.OvduError, match=message):
            ovdu.amend(runs[1], out=between / "run", **arguments)
        assert not (between / "run").exists()


def test_a_trained_edit_stays_as_a_fixed_layer_under_a_gate(data, deep_checkpoint_of, tmp_path, cli):
    trained = ovdu.unlearn(
        data, forget="ink", model=deep_checkpoint_of("siglip"), out=tmp_path / "tms", **TMS
    )
    with pytest.raises(ovdu.OvduError, match="no ledger of gates"):
        ovdu.amend(trained, must_keep=data / "ink" / "bars", out=tmp_path / "no")
    folders = {name: data / name for name in ("neon", "sand")}
    gated = ovdu.unlearn(folders, forget="neon", model=trained, out=tmp_path / "gate")
    printed = json.loads(
        cli("amend", gated.folder, "--remove", "neon", "--out", tmp_path / "back", "--json").stdout
    )
    assert (printed["gates"], printed["edited_fingerprint"]) == ([], trained.edited_fingerprint)


def test_an_amended_runs_figures_are_those_that_an_audit_finds(gate_run, data, tmp_path):
    tested = data / gate_run.split.test[0].name
    amended = ovdu.amend(gate_run, must_forget=tested, out=tmp_path / "run")
    assert amended.split == gate_run.split
    assert ovdu.evaluate(amended).by_cell == amended.after.by_cell
    assert ovdu.audit_model(amended).drift.misses == amended.drift.misses
