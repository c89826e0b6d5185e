"""What people add to a run's `model/`, and commands that meet in one folder."""

import errno
import os
import shutil
from functools import partial

import pytest
import safetensors.torch

import ovdu
from ovdu.commands import export as export_module
from ovdu.runs.card import update_card
from ovdu.runs.checkpoint import weights_sha256
from ovdu.runs.folder import held

OWN = ("handler.py", "onnx/model.onnx", ".git/HEAD", "head.safetensors")
CARD = "---\nlicense: mit\n---\n\n# By ovdu\n\nMay be served.\n\n## Use\n\nLoad it.\n\nNot audited.\n"


@pytest.fixture
def model_folder(run, tmp_path):
    return shutil.copytree(run.folder, tmp_path / "run") / "model"


def add_own_files(folder):
    for name in OWN:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")


def test_an_export_keeps_added_files_and_edits_to_the_card(model_folder, model):
    add_own_files(model_folder)
    card = model_folder / "README.md"
    card.write_text(card.read_text() + "\n## Our terms\n")
    export = ovdu.export(model_folder.parent, dtype="float16", base=model)
    assert [(model_folder / name).read_text() for name in OWN] == ["mine"] * len(OWN)
    assert "## Our terms" in card.read_text()
    assert ("float16" in card.read_text(), "float32" in card.read_text()) == (True, False)
    assert (export.warnings, (model_folder.parent / "replaced").exists()) == ((), False)
    assert ovdu.load_model(model_folder.parent).fingerprint != model.fingerprint


def test_changed_files_that_an_export_must_replace_are_set_aside(model_folder, run, model):
    names = ["model.safetensors", "config.json", "README.md"]
    for name in names:
        (model_folder / name).write_text("mine, from ovdu's")
    (warning,) = ovdu.export(model_folder.parent, base=model).warnings
    kept = model_folder.parent / "replaced" / "1"
    assert {path.name: path.read_text() for path in kept.iterdir()} == dict.fromkeys(
        names, "mine, from ovdu's"
    )
    assert str(kept) in warning
    assert weights_sha256(model_folder) == run.checkpoint.sha256


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_card_takes_the_new_answer_and_keeps_every_edit(newline, tmp_path, warned):
    def edit(text):
        text = text.replace("license: mit", "license: other").replace("Load it.\n", "")
        return text.replace("May be served.\n", "May be served.\nAsk us first.\n")

    update_card(tmp_path, CARD)
    card = tmp_path / "README.md"
    card.write_text(edit(card.read_text()) + "\n## Terms\n", newline=newline)
    for verdict in ("Audited: leaks.", "Audited: holds."):
        update_card(tmp_path, CARD.replace("Not audited.", verdict).replace("May be", "May not be"))
        expected = edit(CARD).replace("Not audited.", verdict).replace("May be", "May not be")
        assert card.read_text().partition("\n<!--")[0] == expected + "\n## Terms\n"
    assert not warned


def test_a_card_of_ones_own_stays_and_one_that_cannot_be_merged_is_set_aside(tmp_path, warned):
    card = tmp_path / "model" / "README.md"
    card.parent.mkdir()
    card.write_text("Ours alone.")
    update_card(card.parent, CARD)
    assert card.read_text() == "Ours alone."
    card.write_text(CARD + "Our terms.")
    update_card(card.parent, "Audited.")
    assert card.read_text().startswith("Audited.")
    assert (tmp_path / "replaced/1/README.md").read_text() == CARD + "Our terms."
    assert len(warned) == 2


def test_the_only_weights_are_in_place_at_every_rename_of_an_export(model_folder, run, monkeypatch):
    seen = []

    def watched(move, source, target):
        move(source, target)
        seen.append(weights_sha256(model_folder))

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, partial(watched, getattr(os, name)))
    ovdu.export(model_folder.parent)
    assert set(seen) == {run.checkpoint.sha256}


def test_the_only_weights_are_taken_back_from_a_hidden_name(model_folder, run):
    shutil.copytree(model_folder, model_folder.with_name(".model.new.partial"))
    add_own_files(model_folder)
    model_folder.rename(model_folder.with_name(".model.old.partial"))
    assert ovdu.export(model_folder.parent).sha256 == run.checkpoint.sha256
    assert (model_folder / "handler.py").exists()
    assert not list(model_folder.parent.rglob("*.partial"))


def test_the_only_weights_are_known_in_other_bytes(model_folder, run):
    """As an export leaves them that is killed before it writes the record."""
    file = model_folder / "model.safetensors"
    safetensors.torch.save_file(
        safetensors.torch.load(file.read_bytes()), file, {"format": "pt", "by": "another"}
    )
    assert ovdu.export(model_folder.parent).sha256 == run.checkpoint.sha256


@pytest.mark.parametrize("exists", [False, True])
def test_of_two_exports_to_one_folder_the_second_is_refused(exists, run, tmp_path, monkeypatch):
    out, save = tmp_path / "out", export_module.save_checkpoint
    if exists:
        out.mkdir()

    def save_as_another_starts(*arguments):
        with pytest.raises(ovdu.OvduError, match="Another process"):
            ovdu.export(run, out=out)
        return save(*arguments)

    monkeypatch.setattr(export_module, "save_checkpoint", save_as_another_starts)
    assert ovdu.export(run, out=out).sha256 == weights_sha256(out)
    assert {path.name for path in out.iterdir()} == {path.name for path in (run.folder / "model").iterdir()}
    assert list(tmp_path.iterdir()) == [out]


def test_an_export_that_was_killed_in_a_given_folder_finishes_there(run, tmp_path):
    (tmp_path / f".{tmp_path.name}.0.partial").mkdir()
    shutil.copy(run.folder / "model" / "model.safetensors", tmp_path)
    assert not ovdu.export(run, out=tmp_path).warnings
    assert {path.name for path in tmp_path.iterdir()} == {
        path.name for path in (run.folder / "model").iterdir()
    }


def test_a_sort_does_not_take_a_folder_that_another_command_holds(data, model, tmp_path):
    with held(tmp_path / "out"), pytest.raises(ovdu.OvduError, match="Another process"):
        ovdu.sort(data, describe="ink", model=model, out=tmp_path / "out")


def test_a_mount_without_chmod_or_fsync_takes_a_run(data, model, tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))

    for name in ("chmod", "fsync"):
        monkeypatch.setattr(os, name, refuse)
    quick = {"shots": 1, "test_per_cell": 1, "method": "tms", "steps": 1}
    run = ovdu.unlearn(data, forget="ink", model=model, out=tmp_path / "run", **quick)
    assert weights_sha256(run.folder / "model") == run.checkpoint.sha256
