"""Evidence stays with the weights: through checks, audits, pins, lifts and further takedowns."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ovdu
from ovdu.data.builtin import KINDS
from ovdu.runs.folder import locked
from tests.report.made_up import text_of
from tests.tiny import CLASSES, draw, write_data

STORED = Path(__file__).parents[1] / "stored"


def copied(run, folder):
    return ovdu.open_run(shutil.copytree(run.folder, folder))


def status(run):
    return run.answer.permissions["answers"].status


def drawn(folder, counts, seed):
    """So many pictures of each domain. `blend` is a style that no gate was shown."""
    folder.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(seed)
    for domain, count in counts.items():
        for number in range(count):
            label = CLASSES[number % 4]
            if domain == "blend":
                picture = Image.blend(draw("neon", label, generator), draw("sand", label, generator), 0.5)
            else:
                picture = draw(domain, label, generator)
            picture.save(folder / f"{domain}-{number}.png")
    return folder


@pytest.fixture(scope="module")
def more(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("more") / "data", 16, seed=5)


@pytest.fixture
def first(gate_run, tmp_path):
    return copied(gate_run, tmp_path / "first")


@pytest.fixture(scope="module")
def pair(gate_run, more, tmp_path_factory):
    """A gate with a pin, and then a second one, whose data calls the first one's domain by another name."""
    root = tmp_path_factory.mktemp("pair")
    pinned = ovdu.amend(gate_run, must_keep=more / "neon/bars/000.png", out=root / "pinned")
    domains = {"lawsuit": more / "neon", "acmeclient": more / "ink", "sand": more / "sand"}
    return pinned, ovdu.unlearn(domains, forget="lawsuit", model=pinned, out=root / "second")


def test_a_failed_check_stays_with_the_run_and_reaches_its_page_and_card(first, more, tmp_path):
    page, card = first.folder / "report.html", first.folder / "model" / "README.md"
    assert (status(first), "Yes, within limits" in page.read_text()) == ("yes", True)
    accuracy = text_of(page.read_text(), "accuracy")
    result = ovdu.check(first, must_forget=more / "neon", must_keep=more / "sand", out=tmp_path / "elsewhere")
    assert ovdu.check(first, must_forget=more / "ink", must_keep=more / "sand").passed
    assert (result.passed, result.answer.may_serve, status(first)) == (False, False, "no")
    assert first.answer.permissions["answers"].command == f"ovdu amend {first.folder} --failed --out RUN2"
    assert "Yes, within limits" not in page.read_text()
    assert text_of(page.read_text(), "accuracy") == accuracy
    assert first.answer.text.splitlines()[0] in card.read_text()
    assert "neon" not in card.read_text()
    checks = [json.loads(each.read_text()) for each in (first.folder / "evidence").iterdir()]
    assert [(each["checkpoint"], each["date"]) for each in checks] == [
        (first.checkpoint.sha256, first.date)
    ] * 2

    ovdu.export(first, dtype="bfloat16")
    assert "Do not serve it" in card.read_text()
    ovdu.write_report(first.folder)
    assert "Not as it stands" in page.read_text()


def test_a_check_counts_though_another_command_holds_the_run(first, more, warned, monkeypatch):
    monkeypatch.setattr("ovdu.runs.page._PATIENCE_SECONDS", 0)
    with locked(first.folder):
        ovdu.check(first, must_forget=more / "neon/bars", must_keep=more / "sand/bars")
    assert (status(first), "earlier answer" in warned[-1]) == ("no", True)


def test_an_unreadable_file_holds_the_permission_back_until_its_folder_is_checked_again(
    first, more, tmp_path
):
    reported = shutil.copytree(more / "ink/bars", tmp_path / "reported")
    assert ovdu.check(first, must_forget=reported, must_keep=more / "sand/bars").passed
    (reported / "torn.png").write_bytes(b"no picture")
    assert not ovdu.check(first, again=True).passed
    ovdu.check(first, must_forget=more / "ink/dots", must_keep=more / "sand/bars")
    assert status(first) == "not tested"
    (reported / "torn.png").unlink()
    assert ovdu.check(first, again=True).answer.may_serve


def test_evidence_counts_only_for_its_own_weights_and_must_be_whole(first, pair, more, tmp_path):
    ovdu.check(first, must_forget=more / "neon/bars", must_keep=more / "sand/bars")
    other, (file,) = copied(pair[0], tmp_path / "other"), (first.folder / "evidence").iterdir()
    shutil.copy(file, other.folder / "evidence")
    assert (status(first), status(other)) == ("no", "yes")
    file.write_text(file.read_text()[:-9])
    with pytest.raises(ovdu.OvduError, match="damaged"):
        status(first)


def test_an_audit_of_other_pictures_counts_and_no_later_audit_or_pin_undoes_it(first, more, tmp_path):
    domains = {"ink": more / "neon", "sand": more / "sand"}
    found = ovdu.audit_model(first, domains, forget="ink", out=tmp_path / "audit")
    assert (found.answer.may_serve, status(first)) == (False, "no")
    assert not ovdu.audit_model(first).answer.may_serve
    assert status(ovdu.amend(first, must_keep=more / "sand/bars/000.png", out=tmp_path / "pinned")) == "no"


def test_the_commands_that_a_failed_check_prints_mend_it(cli, first, tmp_path):
    reported = drawn(tmp_path / "re ported", {"ink": 38, "blend": 2}, 1)
    sides = "--must-forget", reported, "--must-keep", drawn(tmp_path / "photos", {"sand": 20}, 2)
    printed = cli("check", first.folder, *sides, "--max-missed", 0)
    commands = [line.partition(": ovdu ")[2] for line in printed.stdout.splitlines()[1:3]]
    assert (printed.exit_code, printed.stdout[:4]) == (1, "FAIL")
    assert all(command in text_of((first.folder / "check.html").read_text(), "cure") for command in commands)
    mended, again = (cli(*shlex.split(command)) for command in commands)
    assert "blend-1.png: now forgotten" in mended.stdout
    assert (again.exit_code, "0 of 40 missed" in again.stdout) == (0, True)
    assert (status(first), status(ovdu.open_run(tmp_path / "first-amended"))) == ("no", "yes")


def test_pins_mend_many_reported_pictures_and_only_new_ones_earn_a_pass(first, tmp_path):
    sides = {"must_keep": drawn(tmp_path / "photos", {"sand": 20}, 2)}
    reported = drawn(tmp_path / "reported", {"ink": 12, "blend": 4}, 1)
    assert not ovdu.check(first, must_forget=reported, **sides).passed
    amended = ovdu.amend(first, failed=True, out=tmp_path / "amended")
    assert ovdu.check(amended, again=True).passed
    assert (status(amended), amended.answer.permissions["answers"].command[:10]) == ("no", "ovdu check")
    again = drawn(tmp_path / "saved again", {"ink": 12}, 3)
    for path in reported.glob("blend*"):
        Image.open(path).save(again / f"{path.stem}.bmp")
    result = ovdu.check(amended, must_forget=again, **sides)
    assert (result.passed, result.sets[0].pictures, status(amended)) == (True, 16, "no")
    assert ovdu.check(amended, must_forget=drawn(tmp_path / "new", {"ink": 16}, 3), **sides).answer.may_serve


@pytest.fixture(scope="module")
def failing(deep_model, tmp_path_factory):
    """A fifth of its pictures to forget look like those to retain."""
    root = tmp_path_factory.mktemp("failing")
    drawn(root / "data" / "art", {"ink": 80, "blend": 20}, 0)
    drawn(root / "data" / "photo", {"sand": 60, "blend": 40}, 1)
    return ovdu.unlearn(root / "data", forget="art", model=deep_model, out=root / "run", takes_kinds=())


@pytest.mark.parametrize("how", ["themselves", "copies", "to the other side", "without the data"])
def test_pinning_the_missed_test_pictures_earns_no_pass(failing, tmp_path, how):
    run, data = copied(failing, tmp_path / "run"), Path(failing.data.location)
    missed = [data / each.name for each in run.mistakes if each.side == "forget" and not each.built_in]
    assert (status(run), len(missed)) == ("no", run.drift.missed)
    if how == "copies":
        for number, path in enumerate(missed):
            Image.open(path).save(tmp_path / f"{number}.bmp")
        missed = sorted(tmp_path.glob("*.bmp"))
    if how == "without the data":
        record = run.folder / "run.json"
        record.write_text(record.read_text().replace(str(data), str(tmp_path / "gone")))
    side = "must_keep" if how == "to the other side" else "must_forget"
    amended = ovdu.amend(run, **{side: missed}, out=tmp_path / "amended")
    again = ovdu.amend(amended, **{side: missed[0]}, out=tmp_path / "again")
    for each in (amended, again):
        assert status(each) == "no"
        assert each.drift is None if how == "without the data" else each.drift.missed >= len(missed)


def test_a_general_loss_outlives_a_pin_and_a_further_takedown(data, more, deep_model, tmp_path):
    general = shutil.copytree(more / "ink", tmp_path / "general")
    domains = {each.name: each for each in data.iterdir()}
    run = ovdu.unlearn(domains, forget="ink", model=deep_model, out=tmp_path / "run", general=[str(general)])
    second = ovdu.unlearn(
        {each: more / each for each in ("neon", "sand")}, forget="neon", model=run, out=tmp_path / "2"
    )
    shutil.rmtree(general)
    amended = ovdu.amend(run, must_keep=more / "sand/bars/000.png", out=tmp_path / "amended")
    for each in (run, second, amended):
        assert "on a general set" in each.answer.text.splitlines()[0]
        assert each.general[0].after == run.general[0].after < 50


def test_a_lift_that_gives_earlier_weights_gives_their_verdict(pair, more, tmp_path):
    second = copied(pair[1], tmp_path / "second")
    ovdu.check(second, must_forget=more / "sand/dots", must_keep=more / "sand/bars")
    lifted = ovdu.amend(second, remove="lawsuit", out=tmp_path / "lifted")
    assert (lifted.edited_fingerprint, lifted.answer.text) == (
        pair[0].edited_fingerprint,
        pair[0].answer.text,
    )
    assert (status(second), status(lifted)) == ("no", "yes")
    assert "<title>Forgetting ink ·" in (lifted.folder / "report.html").read_text()
    for run, private in ((pair[1], "acmeclient"), (lifted, "acmeclient"), (lifted, "lawsuit")):
        assert private not in (run.folder / "model" / "README.md").read_text()
    with pytest.raises(ovdu.OvduError, match="gate that was lifted"):
        ovdu.audit_model(lifted)


def test_a_failure_outlives_a_further_takedown_and_one_found_later_returns_with_a_lift(first, more, tmp_path):
    domains = {each: more / each for each in ("neon", "sand")}
    second = ovdu.unlearn(domains, forget="neon", model=ovdu.load_model(first), out=tmp_path / "second")
    assert status(second) == "yes"
    ovdu.check(first, must_forget=drawn(tmp_path / "new", {"sand": 12}, 4), must_keep=more / "sand/bars")
    assert status(ovdu.amend(second, remove="neon", out=tmp_path / "lifted")) == "no"
    assert status(ovdu.unlearn(domains, forget="neon", model=first, out=tmp_path / "third")) == "no"


def test_every_change_of_side_is_reported_pins_included(pair, data, more, tmp_path):
    pinned, second = pair
    moved = {each.path: each.side for each in second.changed_sides}
    assert (
        sum(moved.get(each.name) == "forget" for each in pinned.split.pictures if each.domain == "neon") > 55
    )
    assert str(more / "neon/bars/000.png") not in moved  # its pin holds
    assert not any(name.startswith(("ink", "sand")) for name in moved)

    picture = drawn(tmp_path / "pins", {"blend": 1}, 6) / "blend-0.png"
    is_forgotten = ovdu.scan(pinned, picture.parent).pictures[0].forgotten
    held = ovdu.amend(second, must_forget=picture, out=tmp_path / "held")
    lifted = ovdu.amend(held, remove="lawsuit", out=tmp_path / "lifted")
    assert (is_forgotten, {each.path: each.side for each in lifted.changed_sides}[str(picture)]) == (
        False,
        "retain",
    )


def test_lifting_the_older_gate_leaves_the_newer_ones_verdict(pair, tmp_path):
    lifted = ovdu.amend(pair[1], remove="ink", out=tmp_path / "lifted")
    assert (status(pair[1]), status(lifted)) == ("yes", "yes")
    assert "ink" not in (lifted.folder / "model" / "README.md").read_text().split()


@pytest.mark.usefixtures("style_words")
def test_figures_from_words_say_so_first_and_wait_for_a_person(data, more, deep_model, tmp_path):
    run = ovdu.unlearn(data, describe="ink", unlike="neon,sand", model=deep_model, out=tmp_path / "run")
    assert (status(run), "words' own labels" in run.answer.text.splitlines()[0]) == ("not tested", True)
    piles = {side: tmp_path / side for side in ("forget", "retain")}
    for side, folder in piles.items():
        folder.mkdir()
        for number, each in enumerate(
            each for each in run.split.test if (each.domain in run.split.forget) == (side == "forget")
        ):
            shutil.copy(data / each.name, folder / f"{number}.png")
    few = {"must_forget": piles["forget"] / "0.png", "must_keep": piles["retain"] / "0.png"}
    assert ovdu.check(run, **few).passed
    assert status(ovdu.amend(run, must_forget=few["must_forget"], out=tmp_path / "pinned")) == "not tested"
    assert ovdu.check(run, must_forget=piles["forget"], must_keep=piles["retain"]).answer.may_serve

    manifest = run.folder / "manifest.csv"
    manifest.write_text(manifest.read_text().replace(",words,", ",user,", 1))
    reviewed = ovdu.unlearn(manifest, model=deep_model, out=tmp_path / "reviewed")
    assert status(reviewed) == "yes"
    assert "<title>Forgetting ink ·" in (reviewed.folder / "report.html").read_text()


def test_a_checkpoint_that_holds_a_ledger_passes_neither_check_nor_audit(cli, first, more, tmp_path):
    shutil.copy(first.folder / "ovdu.ledger", first.folder / "model")
    sides = {"must_forget": more / "ink/bars", "must_keep": more / "sand/bars"}
    for model in (first, shutil.copytree(first.folder / "model", tmp_path / "shipped")):
        result = ovdu.check(model, **sides, base=first.base.name)
        assert (result.passed, "ovdu.ledger" in result.summary) == (False, True)
    printed = cli("audit", first.folder, "--require", "not-forgotten")
    assert (printed.exit_code, "ovdu.ledger" in printed.stdout.splitlines()[0]) == (1, True)
    ovdu.export(first)
    assert ovdu.check(first, **sides).answer.may_serve


def test_a_stored_run_with_two_gates_loses_nothing_by_its_first_gate(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "gates", tmp_path / "stored"))
    found = ovdu.audit_model("second", write_data(tmp_path / "new", 8, seed=3), forget="neon")
    assert (found.drift.lost, {each.name for each in found.domains}) == (0, {"neon", "sand"})
    assert "words' own labels" not in found.answer.text
    assert ovdu.open_run("words").by_words


def test_a_check_of_one_gate_does_not_clear_another(failing, more, tmp_path):
    sides = {"neon": more / "neon", "sand": more / "sand"}
    second = ovdu.unlearn(sides, forget="neon", model=failing, out=tmp_path / "second")
    keep = {"must_keep": drawn(tmp_path / "photos", {"sand": 60}, 2)}
    assert ovdu.check(second, must_forget=drawn(tmp_path / "neon", {"neon": 60}, 3), **keep).passed
    assert "get through" in second.answer.text.splitlines()[0]
    ovdu.check(second, must_forget=drawn(tmp_path / "ink", {"ink": 20}, 3), **keep)
    assert {each.tried for each in second.evidence if each.source == "check"} == {("neon",), ("art",)}


def test_a_further_takedown_that_takes_all_of_another_kept_domain_is_not_served(gate_run, tmp_path):
    """Beside ink alone, a blend of neon and sand is not told from either."""
    sides = {
        "blend": drawn(tmp_path / "blend", {"blend": 40}, 2),
        "ink": drawn(tmp_path / "ink", {"ink": 60}, 3),
    }
    loose = {"takes_kinds": tuple(KINDS), "false_alarm_percent": 50}
    second = ovdu.unlearn(sides, forget="blend", model=gate_run, out=tmp_path / "second", **loose)
    assert any(each.side == "forget" and "sand" in each.path for each in second.changed_sides)
    assert "before the last change, 40 of 40 pictures to keep are lost" in second.answer.text.splitlines()[0]
