"""Takedowns in a row, and amendments."""

import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import ovdu
from tests.tiny import DOMAINS, TMS, draw


def forgotten(run, folder):
    return [(each.forgotten, each.gate) for each in ovdu.scan(run, folder).pictures]


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module", params=["tokens", "pool"])
def runs(request, data, deep_checkpoint_of, tmp_path_factory):
    """`ink`, and then `neon` with no ink in its data. The first pictures are gone."""
    root, made, model = tmp_path_factory.mktemp("ledger"), [], deep_checkpoint_of("siglip")
    for name in ("ink", "neon"):
        folders = {
            each: shutil.copytree(data / each, root / "pictures" / each)
            for each in DOMAINS[DOMAINS.index(name) :]
        }
        model = ovdu.unlearn(folders, forget=name, model=model, site=request.param, out=root / name)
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
    assert set(forgotten(runs[1], data / "neon")) == {(True, "neon")}
    assert {gone for gone, _ in forgotten(runs[1], data / "ink")} == {True}
    assert (True, "ink") in forgotten(runs[1], data / "ink")
    assert set(forgotten(runs[1], data / "sand")) == {(False, None)}
    for file in ("report.html", "model/README.md"):
        assert all(name in (runs[1].folder / file).read_text() for name in ("ink", "neon"))


def test_removing_one_gate_leaves_the_other_and_removing_all_gives_the_base(runs, data, tmp_path):
    without = ovdu.amend(runs[1], remove="NEON", out=tmp_path / "one")
    assert without.edited_fingerprint == runs[0].edited_fingerprint
    assert {each.side for each in without.changed_sides} == {"retain"}
    bare = ovdu.amend(without, remove="ink", out=tmp_path / "none")
    assert (bare.gates, ovdu.load_model(bare.folder / "model").fingerprint) == ((), runs[0].base.fingerprint)
    assert not (bare.folder / "model" / "ovdu.ledger").exists()


def test_a_gate_keeps_its_place_when_an_earlier_one_is_lifted_and_the_next_takes_the_free_one(
    runs, data, tmp_path
):
    site, before = runs[1].gates[1].site, ovdu.load_model(runs[1]).ledger.gates[1]
    less = ovdu.amend(runs[1], remove="ink", out=tmp_path / "less")
    folders = {name: data / name for name in ("ink", "sand")}
    again = ovdu.unlearn(folders, forget="ink", model=less, site=site, out=tmp_path / "again")
    places = [gate.place for gate in (before, *ovdu.load_model(again).ledger.gates)]
    assert places == ([1, 1, 0] if site == "tokens" else [0, 0, 0])
    gone = [{each for each, _ in forgotten(again, data / name)} for name in ("ink", "neon", "sand")]
    assert gone == [{True}, {True}, {False}]


def test_a_takedown_goes_on_from_an_export_alone(runs, data, tmp_path):
    export = shutil.copytree(runs[0].folder / "model", tmp_path / "export")
    assert b".png" not in (export / "ovdu.ledger").read_bytes()
    folders = {name: data / name for name in ("neon", "sand")}
    run = ovdu.unlearn(folders, forget="neon", model=export, site=runs[0].gates[0].site, out=tmp_path / "run")
    assert run.edited_fingerprint == runs[1].edited_fingerprint
    shutil.rmtree(export)
    assert (
        ovdu.scan(ovdu.amend(run, remove="neon", out=tmp_path / "less"), data / "ink").pictures[0].forgotten
    )


def test_pins_hold_recompressed_and_in_later_amendments(runs, between, cli):
    before = files_of(runs[1].folder)
    result = cli("amend", runs[1].folder, "--must-forget", between / "forget", "--out", between / "first")
    assert "0.png: now forgotten" in result.stdout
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
        r"the gate 'ink' forgets it: .*000\.png": {"must_keep": data / "ink" / "bars" / "000.png"},
        r"cannot all hold.*twin\.png": {"must_forget": picture, "must_keep": between / "twin.png"},
        "Unknown gate 'nein'. Did you mean 'neon'": {"remove": "nein"},
        "nothing to amend": {},
    }.items():
        with pytest.raises(ovdu.OvduError, match=message):
            ovdu.amend(runs[1], out=between / "run", **arguments)
        assert not (between / "run").exists()


def test_a_full_tower_names_its_gates(model, data, tmp_path):
    model = ovdu.unlearn(data, forget="ink", model=model, site="pool", out=tmp_path / "0")
    folders = {name: data / name for name in DOMAINS[1:]}
    for number in (1, 2):
        model = ovdu.unlearn(folders, forget="neon", model=model, site="pool", out=tmp_path / str(number))
    with pytest.raises(ovdu.OvduError, match=r"is full: it holds 3 gates .*\(ink, neon, neon-2\)"):
        ovdu.unlearn(folders, forget="neon", model=model, site="pool", out=tmp_path / "more")


def test_a_trained_edit_stays_as_a_fixed_layer_under_a_gate(data, deep_checkpoint_of, tmp_path, cli):
    trained = ovdu.unlearn(
        data, forget="ink", model=deep_checkpoint_of("siglip"), out=tmp_path / "tms", **TMS
    )
    with pytest.raises(ovdu.OvduError, match="no ledger of gates"):
        ovdu.amend(trained, remove="ink", out=tmp_path / "no")
    folders = {name: data / name for name in ("neon", "sand")}
    gated = ovdu.unlearn(folders, forget="neon", model=trained, out=tmp_path / "gate")
    printed = json.loads(
        cli("amend", gated.folder, "--remove", "neon", "--out", tmp_path / "back", "--json").stdout
    )
    assert (printed["gates"], printed["edited_fingerprint"]) == ([], trained.edited_fingerprint)


def test_an_amended_runs_figures_are_those_that_an_audit_finds(gate_run, data, tmp_path):
    tested = data / gate_run.split.test[0].name
    amended = ovdu.amend(gate_run, must_forget=tested, out=tmp_path / "run")
    assert len(amended.split.test) == len(gate_run.split.test) - 1
    assert ovdu.evaluate(amended).by_cell == amended.after.by_cell
    assert ovdu.audit_model(amended).drift.misses == amended.drift.misses
