import errno
import os
import shutil

import pytest
from safetensors import SafetensorError

import ovdu
from ovdu.runs.folder import UNFINISHED, claimed, writing_to


@pytest.fixture
def unlearn(data, model):
    return lambda out, **settings: ovdu.unlearn(
        data,
        forget="ink",
        out=out,
        model=model,
        shots=2,
        test_per_cell=1,
        **settings or {"method": "tms", "steps": 1},
    )


def never(model, train, validation, settings):
    pytest.fail("the work started")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_nothing_is_overwritten(unlearn, run, tmp_path):
    shutil.copytree(run.folder, tmp_path / "finished")
    (tmp_path / "mine" / "model").mkdir(parents=True)
    (tmp_path / "file").write_text("mine")
    before = contents(tmp_path)
    for name, message in (("finished", "finished run"), ("mine", "other files"), ("file", "is a file")):
        with pytest.raises(ovdu.OvduError, match=f"{message}.*--out"):
            unlearn(tmp_path / name)
    with pytest.raises(ovdu.OvduError, match="Cannot write"):
        unlearn(tmp_path / "file" / "run")
    assert contents(tmp_path) == before


def test_a_killed_run_is_plainly_unfinished_and_the_same_call_finishes_it(unlearn, tmp_path):
    (tmp_path / ".model.new.partial").mkdir()
    for name in (UNFINISHED, "edit.safetensors", ".lock"):
        (tmp_path / name).write_text("cut sh")
    with pytest.raises(ovdu.OvduError, match="unfinished"):
        ovdu.load_model(tmp_path)
    unlearn(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} - {"report.html"} == {
        "run.json",
        "edit.safetensors",
        "model",
    }


@pytest.mark.parametrize("key", ["model", "keep", "general"])
def test_finishing_a_killed_run_never_clears_what_it_was_given(key, data, checkpoint, tmp_path):
    shutil.copytree(checkpoint, tmp_path / "run/model")
    (tmp_path / "run" / UNFINISHED).touch()
    (tmp_path / "link").symlink_to(tmp_path / "run/model")
    before = contents(tmp_path)
    with pytest.raises(ovdu.OvduError, match="would also replace it"):
        ovdu.unlearn(data, forget="ink", out=tmp_path / "run", **{key: tmp_path / "link"})
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("error", "is_full"),
    [
        *((OSError(code, os.strerror(code)), True) for code in (errno.ENOSPC, errno.EDQUOT)),
        *(
            (OSError(code, os.strerror(code)), False)
            for code in (errno.EROFS, errno.ENAMETOOLONG, errno.ENOTDIR)
        ),
        (SafetensorError("I/O error: No space left on device (os error 28)"), True),
        (SafetensorError("I/O error: Read-only file system (os error 30)"), False),
    ],
)
def test_only_a_full_disk_is_called_full(error, is_full, tmp_path):
    with pytest.raises(ovdu.OvduError) as raised, writing_to(tmp_path):
        raise error
    assert ("Free some space" in str(raised.value)) == is_full


def test_two_runs_do_not_share_a_folder(unlearn, tmp_path):
    with claimed(tmp_path / "run"):
        with pytest.raises(ovdu.OvduError, match="Another process"):
            unlearn(tmp_path / "run")
        assert (tmp_path / "run" / UNFINISHED).exists()


def test_an_interrupted_run_leaves_nothing(unlearn, tmp_path):
    def interrupted(model, train, validation, settings):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        unlearn(tmp_path / "run", method=interrupted)
    assert not contents(tmp_path)


def test_a_disk_that_fills_is_explained_and_leaves_nothing(unlearn, model, tmp_path, monkeypatch):
    def save(folder, *arguments):
        (folder / "model.safetensors").write_text("cut sh")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(model.library, "save", save)
    with pytest.raises(ovdu.OvduError, match=r"No space left.*Free some space"):
        unlearn(tmp_path / "run")
    assert not contents(tmp_path)


@pytest.mark.parametrize("exists", [False, True])
def test_a_folder_that_cannot_be_written_is_noticed_before_the_work(unlearn, exists, tmp_path, monkeypatch):
    """Permissions do not bind root, so the refusal is staged."""

    def refuse(path, *arguments, **options):
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    with monkeypatch.context() as patch:
        patch.setattr(os, "open" if exists else "mkdir", refuse)
        with pytest.raises(ovdu.OvduError, match=r"Permission denied.*another folder"):
            unlearn(tmp_path if exists else tmp_path / "run", method=never)
    assert not contents(tmp_path)


def test_a_full_disk_is_noticed_before_the_work(unlearn, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    with pytest.raises(ovdu.OvduError, match="MB free"):
        unlearn(tmp_path / "run", method=never)
