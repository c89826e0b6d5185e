import shutil

import pytest
import torch

import ovdu
from ovdu.runs.checkpoint import weights_sha256
from tests.plain import figures_alone, load_plain
from tests.tiny import TMS


@pytest.fixture
def copied(run, tmp_path):
    return shutil.copytree(run.folder, tmp_path / "copy")


def test_each_library_alone_gives_the_runs_figures_offline(data, model_of, tmp_path):
    runs = [
        ovdu.unlearn(
            data, forget="ink", out=tmp_path / kind, model=model_of(kind), shots=4, test_per_cell=4, **TMS
        )
        for kind in ("siglip", "clip", "open_clip")
    ]
    alone = figures_alone([run.folder for run in runs], tmp_path / "empty")
    for run, figures in zip(runs, alone, strict=True):
        assert figures == pytest.approx([run.after.forget_accuracy, run.after.retain_accuracy])
        assert run.after.forget_accuracy < run.before.forget_accuracy
        assert not [file for file in run.folder.rglob("*") if file.suffix in (".bin", ".pt", ".pkl")]


def test_the_checkpoint_is_rebuilt_from_the_edit(run, copied):
    shutil.rmtree(copied / "model")
    assert ovdu.evaluate(copied).by_cell == run.after.by_cell
    assert ovdu.export(copied).sha256 == weights_sha256(copied / "model") == run.checkpoint.sha256


def test_an_export_elsewhere_follows_a_link_and_leaves_the_run_alone(run, copied, tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "disk")
    export = ovdu.export(copied, dtype="float16", out=tmp_path / "link")
    assert weights_sha256(tmp_path / "disk") == export.sha256 != run.checkpoint.sha256
    assert (tmp_path / "disk" / "README.md").exists()
    assert ovdu.open_run(copied).record == run.record


def test_a_model_folder_that_was_moved_and_linked_is_rebuilt_where_it_lies(run, copied, tmp_path):
    (copied / "model").symlink_to((copied / "model").rename(tmp_path / "disk"))
    (tmp_path / "disk" / "model.safetensors").unlink()
    assert ovdu.export(copied).sha256 == weights_sha256(tmp_path / "disk") == run.checkpoint.sha256
    assert (copied / "model").is_symlink()


def test_an_export_finds_a_base_and_data_that_have_moved(data, checkpoint, tmp_path):
    old = tmp_path / "old"
    given = {"data": shutil.copytree(data, old / "data"), "model": shutil.copytree(checkpoint, old / "base")}
    run = ovdu.unlearn(
        **given, forget="ink", out=tmp_path / "run", shots=1, test_per_cell=1, method="tms", steps=1
    )
    new = old.rename(tmp_path / "new")
    assert ovdu.export(run).sha256 == run.checkpoint.sha256  # its own checkpoint gives the base back
    shutil.rmtree(run.folder / "model")
    with pytest.raises(ovdu.OvduError, match=r"There is no model folder.*--base"):
        ovdu.export(run)
    with pytest.raises(ovdu.OvduError, match="give its new place as DATA"):
        ovdu.export(run, dtype="float32", base=new / "base")
    assert ovdu.export(run, new / "data", dtype="float32", base=new / "base").sha256 == run.checkpoint.sha256


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("kind", ["siglip", "open_clip"])
def test_an_export_in_half_precision_scores_the_file_that_it_wrote(kind, dtype, data, model_of, tmp_path):
    run = ovdu.unlearn(
        data, forget="ink", out=tmp_path / "run", model=model_of(kind), test_per_cell=2, method="tms", steps=4
    )
    export = ovdu.export(run, dtype=dtype)
    assert export.scores.by_cell == ovdu.evaluate(run.folder).by_cell
    assert export.drift != run.drift
    assert ovdu.open_run(run).checkpoint.dtype == dtype
    if kind == "siglip":
        assert load_plain(export.folder).module.dtype == getattr(torch, dtype)


def test_a_failed_export_leaves_the_run_as_it_was(run, copied, checkpoint_of):
    with pytest.raises(ovdu.OvduError, match=r"that one has other weights.*--base"):
        ovdu.export(copied, base=checkpoint_of("clip"))
    with pytest.raises(ovdu.OvduError, match="already holds something"):
        ovdu.export(copied, out=copied.parent)
    with pytest.raises(ovdu.OvduError, match="Did you mean 'float16'"):
        ovdu.export(copied, dtype="flaot16")
    assert weights_sha256(copied / "model") == run.checkpoint.sha256
    assert {path.name for path in copied.iterdir()} == {path.name for path in run.folder.iterdir()}


def test_a_changed_checkpoint_is_not_passed_off_as_the_runs(copied, checkpoint):
    shutil.copy(checkpoint / "model.safetensors", copied / "model")
    with pytest.raises(ovdu.OvduError, match="ovdu export"):
        ovdu.load_model(copied)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("run.json", lambda data: data[:500], "damaged"),
        ("run.json", lambda data: b"[]", "did not write"),
        ("run.json", lambda data: data.replace(b'"format_version": 3', b'"format_version": 4'), "Upgrade"),
        ("run.json", lambda data: data.replace(b'"before"', b'"earlier"'), "damaged at 'before'"),
        ("edit.safetensors", lambda data: data[:-8], "truncated"),
    ],
)
def test_a_damaged_or_newer_run_is_refused_with_the_cause(copied, file, change, message):
    (copied / file).write_bytes(change((copied / file).read_bytes()))
    with pytest.raises(ovdu.OvduError, match=message):
        ovdu.open_run(copied)
