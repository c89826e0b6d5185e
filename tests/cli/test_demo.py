import json
from functools import partial
from pathlib import Path
from shutil import copytree

import pytest

import ovdu
from ovdu.commands.job import prepare_job
from ovdu.data.demo import TRAIN_PER_CLASS, write_demo_pictures
from tests.tiny import write_data


@pytest.fixture
def _tiny_pictures(monkeypatch, tmp_path):
    """The tiny model knows patterns, and no emoji."""
    drawn = write_data(tmp_path / "drawn", per_cell=8, domains=("ink", "sand"))
    (drawn / "ink").rename(drawn / "line_drawing")
    (drawn / "sand").rename(drawn / "colour")
    monkeypatch.setattr(
        "ovdu.commands.demo.write_demo_pictures", partial(copytree, drawn, dirs_exist_ok=True)
    )


def test_both_styles_of_an_emoji_are_on_one_side_of_the_split(tmp_path):
    write_demo_pictures(tmp_path)
    values = {"data": tmp_path, "forget": "line_drawing", "shots": TRAIN_PER_CLASS, "test_per_cell": "all"}
    split = prepare_job(values).split
    train, test = ({Path(sample.name).stem for sample in side} for side in (split.train, split.test))
    assert (len(train), len(test), len(split.test)) == (20, 100, 200)
    assert not train & test


@pytest.mark.usefixtures("_tiny_pictures")
def test_the_demo_unlearns_and_audits_and_a_second_call_reuses_the_run(cli, deep_checkpoint_of, tmp_path):
    command = ("demo", "--out", tmp_path / "demo", "--model", deep_checkpoint_of("siglip"))
    printed = json.loads(cli(*command, "--json").stdout)
    run = ovdu.open_run(tmp_path / "demo" / "gate")
    assert (list(printed), printed["gate"]["after"]["hm"]) == (["gate"], run.after.hm)
    written = (run.folder / "edit.safetensors").stat().st_mtime_ns

    again = cli(*command).stdout

    assert (run.folder / "edit.safetensors").stat().st_mtime_ns == written
    assert again.startswith(run.answer.text)
    assert printed["gate"]["audit"]["verdict"] in again
    assert "OpenMoji" in again


def test_the_demo_leaves_a_folder_of_other_files_alone(cli, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    result = cli("demo", "--out", tmp_path)
    assert result.exit_code == 2
    assert "thesis.txt" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]
