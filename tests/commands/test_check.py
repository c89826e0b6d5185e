import json
import shutil

import numpy as np
import pytest
from PIL import Image

import ovdu
from tests.report.made_up import text_of
from tests.tiny import draw


@pytest.fixture(scope="module")
def sets(data):
    """Pictures to forget, and two folders to keep."""
    return data / "ink" / "bars", data / "neon" / "dots", data / "sand" / "bars"


@pytest.fixture
def gate_run(gate_run, tmp_path_factory):
    """A check stays with its run."""
    return ovdu.open_run(shutil.copytree(gate_run.folder, tmp_path_factory.mktemp("checked") / "run"))


@pytest.fixture
def shipped(gate_run, tmp_path_factory):
    """The gate's checkpoint, away from its run."""
    return shutil.copytree(gate_run.folder / "model", tmp_path_factory.mktemp("shipped") / "checkpoint")


def test_a_good_gate_passes(cli, gate_run, sets, tmp_path):
    command = (
        "check",
        gate_run.folder,
        "--must-forget",
        sets[0],
        "--must-keep",
        *sets[1:],
        "--out",
        tmp_path,
    )
    result = cli(*command, "--json")
    printed = json.loads(result.stdout)
    assert (result.exit_code, printed["passed"]) == (0, True)
    assert [[each[key] for key in ("path", "side", "pictures", "wrong")] for each in printed["sets"]] == [
        [str(path), side, 16, 0] for path, side in zip(sets, ("forget", "retain", "retain"), strict=True)
    ]
    assert "PASS" in cli(*command).stdout.splitlines()[0]
    assert "passed" in text_of((tmp_path / "check.html").read_text(), "answer")


@pytest.mark.parametrize("with_base", [True, False])
def test_the_base_and_swapped_sides_fail(cli, gate_run, shipped, sets, with_base):
    base = ("--base", gate_run.base.name) * with_base

    def wrong(model, forget, keep):
        result = cli("check", "--must-forget", forget, "--must-keep", keep, model, *base, "--json")
        assert ("Without --base" in result.stderr) != with_base
        return result.exit_code, [each["wrong"] for each in json.loads(result.stdout)["sets"]]

    assert wrong(shipped, sets[0], sets[1]) == (0, [0, 0])
    assert wrong(gate_run.base.name, sets[0], sets[1]) == (1, [16, 0])
    assert wrong(shipped, sets[1], sets[0]) == (1, [16, 16])


def test_a_trained_edit_is_compared_with_its_base(run, sets, tmp_path):
    folder, sides = (
        shutil.copytree(run.folder, tmp_path / "run"),
        {"must_forget": sets[0], "must_keep": sets[1]},
    )
    assert ovdu.check(folder, **sides).passed
    assert not ovdu.check(shutil.copytree(folder / "model", tmp_path / "shipped"), **sides).passed


def test_a_model_that_equals_its_base_forgets_nothing(shipped, sets):
    result = ovdu.check(shipped, base=shipped, must_forget=sets[0], must_keep=sets[1])
    assert [each.wrong for each in result.sets] == [16, 0]


def test_a_picture_counts_once_however_many_copies_it_has(shipped, data, sets, tmp_path):
    (reported := tmp_path / "reported").mkdir()
    for number in range(95):
        picture = Image.open(sets[0] / "000.png")
        picture.putpixel((0, 0), (number % 9,) * 3)
        picture.save(reported / f"copy {number}.png")
    for number in range(5):
        shutil.copy(data / "neon" / "bars" / f"00{number}.png", reported)
    result = ovdu.check(shipped, must_forget=reported, must_keep=sets[2])
    assert (result.passed, result.sets[0].wrong, result.sets[0].pictures) == (False, 5, 6)
    assert "94 files are copies" in result.summary


def test_a_limit_is_met_at_exactly_its_value(shipped, sets, tmp_path):
    """In floating point, 375 times 18.4 is under 6,900."""
    generator = np.random.default_rng(3)
    for number in range(375):
        draw("neon" if number < 69 else "ink", "bars", generator).save(tmp_path / f"{number}.png")
    found = ovdu.check(shipped, must_forget=tmp_path, must_keep=sets[2], max_missed=18.4).sets[0]
    assert (found.wrong, found.pictures, found.passed) == (69, 375, True)


def test_it_reads_the_files_that_ship_and_not_the_runs_edit(gate_run, sets, tmp_path):
    folder = shutil.copytree(gate_run.folder, tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    shutil.copytree(gate_run.base.name, folder / "model")
    result = ovdu.check(folder, must_forget=sets[0], must_keep=sets[1])
    assert (result.passed, result.sets[0].wrong, result.page) == (False, 16, folder / "check.html")
    assert result.answer is None
    assert not (folder / "evidence").exists()


def test_the_limit_holds_for_each_path_and_the_page_shows_what_was_lost(gate_run, data, sets, tmp_path):
    mixed = shutil.copytree(sets[1], tmp_path / "some one" / "mixed")
    for number in range(4):
        shutil.copy(data / "ink" / "dots" / f"00{number}.png", mixed / f"secret-{number}.png")
    given = {"must_forget": sets[0], "must_keep": [data / "sand", mixed], "out": tmp_path}
    result = ovdu.check(gate_run, **given, max_lost=19)
    assert [(each.wrong, each.passed) for each in result.sets] == [(0, True), (0, True), (4, False)]
    html = result.page.read_text()
    assert text_of(html, "mistakes").startswith(
        "fail mixed to retain 4 of 20 lost (false positives). The limit is 19%. secret-"
    )
    assert (html.count("<img"), html.count("some one")) == (4, 0)

    private = ovdu.check(gate_run, **given, max_lost=20, page_pictures=False)
    assert private.passed
    private = ovdu.check(gate_run, **given, page_pictures=False)
    assert "ovdu amend RUN --failed" in private.page.read_text()
    assert not any(
        hidden in private.page.read_text() for hidden in ("<img", "secret", "mixed", str(gate_run.folder))
    )


def test_a_picture_that_only_its_alpha_channel_hides_is_missed(shipped, sets, tmp_path):
    """On white these are all one picture to forget. A library drops the alpha channel, and sees others."""
    for name in ("white", "clear", "bare"):
        (tmp_path / name).mkdir()
    ink = Image.open(sets[0] / "000.png")
    is_dark = ink.convert("L").point(lambda value: 255 * (value < 128))
    for colour in ("red", "blue", "lime", "orange", "magenta"):
        bare = Image.composite(ink, Image.new("RGB", ink.size, colour), is_dark)
        bare.save(tmp_path / "bare" / f"{colour}.png")
        bare.putalpha(is_dark)
        bare.save(tmp_path / "clear" / f"{colour}.png")
    Image.composite(ink, Image.new("RGB", ink.size, "white"), is_dark).save(tmp_path / "white" / "0.png")
    bare, clear, white, _ = ovdu.check(
        shipped, must_forget=sorted(tmp_path.iterdir()), must_keep=sets[2]
    ).sets
    assert clear.wrong == bare.wrong > white.wrong == 0


def test_unreadable_pictures_are_listed_and_fail_only_a_set_to_forget(cli, shipped, sets, tmp_path):
    forget, keep = (shutil.copytree(folder, tmp_path / folder.name) for folder in sets[:2])
    broken = [forget / "torn.png", forget / "phone.heic", keep / "torn.jpg"]
    for path in broken:
        path.write_bytes(b"no picture")
    result = cli("check", shipped, "--must-forget", forget, broken[0], "--must-keep", keep)
    assert result.exit_code == 1
    assert [line[:4] for line in result.stdout.splitlines() if line.endswith(("missed", "lost"))] == [
        "FAIL",
        "FAIL",
        "pass",
    ]
    assert all(f"cannot read {path}" in result.stdout for path in broken)


def test_mistakes_are_refused_before_the_model_is_loaded(cli, sets, tmp_path):
    (tmp_path / "empty").mkdir()
    copy = shutil.copy(sets[0] / "003.png", tmp_path / "copy.png")
    for keep, *more, words in (
        (tmp_path / "empty", "holds no pictures"),
        (tmp_path / "absent", "no picture or folder"),
        ("", "no picture or folder"),
        (copy, f"003.png = {copy}"),
        (sets[1], "--max-lost", "nan", "max_lost"),
        (sets[1], "--max-missed", "101", "max_missed"),
    ):
        result = cli("check", tmp_path / "no model", "--must-forget", sets[0], "--must-keep", keep, *more)
        assert (result.exit_code, words in result.stderr) == (2, True), result.stderr
