"""`ovdu audit` from the outside: what it stores, and what it refuses."""

import json
import shutil

import pytest
import torch

import ovdu
from ovdu.cli.audit import print_audit
from ovdu.evaluation.audit import probing
from ovdu.evaluation.audit.checks import examine
from ovdu.evaluation.predictions import text_features
from ovdu.runs.checkpoint import weights_sha256
from ovdu.runs.evidence import read_audit
from ovdu.runs.folder import locked
from tests.tiny import CLASSES


@pytest.fixture(autouse=True)
def _quick_probes(monkeypatch):
    """Nothing here turns on what a probe reads, and fitting them is most of an audit's time."""
    for kind in probing.PROBES:
        monkeypatch.setitem(probing.PROBES, kind, lambda fitted, labels, asked: labels[:1])


def test_the_audit_is_stored_and_reaches_the_page_and_the_card(cli, own_run, tmp_path):
    folder = own_run.folder
    record, page = ((folder / name).read_bytes() for name in ("run.json", "report.html"))
    assert read_audit(folder) is None
    result = cli("audit", folder, "--checks", "depth,handling")
    audit = read_audit(folder)
    assert result.exit_code == 0
    assert f"Verdict: {audit.verdict}. " in result.stdout
    assert "unseen classes" in result.stdout
    assert f"Page: {folder / 'report.html'}" in result.stdout
    assert all(audit.checks[name].measures for name in ("regions", "depth", "handling"))
    assert result.stdout.startswith(audit.answer.text)
    usual = audit.checks["zero-shot"].measures["usual"].pooled
    assert usual.edited.value == pytest.approx(own_run.after.forget_accuracy)

    assert (folder / "run.json").read_bytes() == record
    assert (folder / "report.html").read_bytes() != page
    assert weights_sha256(folder / "model") == own_run.checkpoint.sha256
    for checkpoint in (folder / "model", ovdu.export(folder, out=tmp_path / "exported").folder):
        card = (checkpoint / "README.md").read_text()
        assert f"**{audit.verdict}**" in card
        assert "Not audited" not in card
        assert str(tmp_path.parent) not in card

    result = cli("audit", folder, "--require", "erased-from-embeddings", "--json")
    assert result.exit_code == 1  # 32 pictures can never show erasure
    assert "below the required" in result.stderr
    assert json.loads(result.stdout) == json.loads((folder / "audit.json").read_text())
    assert read_audit(folder).checks["depth"] == audit.checks["depth"]  # a slow check is kept


def test_a_folder_that_cannot_be_written_still_gets_its_verdict(own_run):
    with locked(own_run.folder):
        busy = ovdu.audit_model(own_run)
    (own_run.folder / "audit.json").mkdir()  # unlike permissions, this stops root too
    blocked = ovdu.audit_model(own_run)
    assert "Another process" in busy.warnings[-1]
    assert "Cannot write" in blocked.warnings[-1]
    assert busy.checks == blocked.checks
    assert "Not audited" in (own_run.folder / "model" / "README.md").read_text()


def test_a_run_without_a_checkpoint_is_audited_from_its_edit(data, model, tmp_path):
    run = ovdu.unlearn(
        data, forget="ink", out=tmp_path / "run", model=model, method="adu", shots=2, test_per_cell=3, steps=2
    )
    audit = ovdu.audit_model(run, base=model, checks="depth,attacks")
    assert audit == read_audit(run.folder)
    assert not (run.folder / "model").exists()
    usual = audit.checks["zero-shot"].measures["usual"].pooled
    assert usual.edited.value == pytest.approx(run.after.forget_accuracy)
    assert "learned prompts" in audit.checks["attacks"].attacks["prune"].detail


def test_data_without_classes_is_probed_for_clusters_or_labels(cli, own_run, data, tmp_path):
    for domain in ("ink", "sand"):
        (tmp_path / "flat" / domain).mkdir(parents=True)
        for file in (data / domain).glob("*/01[0-3].png"):
            shutil.copy(file, tmp_path / "flat" / domain / f"{file.parent.name}{file.name}")
    flat = own_run.folder, tmp_path / "flat"
    clustered = ovdu.audit_model(*flat, forget="ink", checks="depth,handling")
    assert clustered.target == "clusters"
    assert "no classes" in clustered.target_note
    assert "--labels" in clustered.checks["confidence"].notes[0]

    (tmp_path / "labels.txt").write_text("\ufeff" + "\r\n".join(CLASSES), encoding="utf-8")
    asking = "audit", *flat, "--forget", "ink", "--labels"
    result = cli(*asking, f"@{tmp_path / 'labels.txt'}", "--out", tmp_path / "out")
    assert "own answers over 4 labels" in result.stdout
    assert read_audit(tmp_path / "out").checks["zero-shot"].measures["usual"].pooled.base.value == 100
    assert "nothing to choose" in cli(*asking, "bars").stderr


@pytest.mark.parametrize("is_checkpoint", [False, True])
def test_with_forget_a_run_is_audited_on_all_that_it_did_not_train_on(
    own_run, data, checkpoint, is_checkpoint
):
    model = own_run.folder / "model" if is_checkpoint else own_run
    audit = ovdu.audit_model(model, data, base=checkpoint, forget="ink", test_per_cell="all")
    fitted = [each for each in own_run.split.train + own_run.split.validation if each.domain == "ink"]
    usual = audit.checks["zero-shot"].measures["usual"]
    assert (usual.pooled.trials, usual.unseen.trials) == (4 * 16 - len(fitted), 2 * 16)
    assert "must hold none" not in "".join(audit.warnings)
    assert read_audit(own_run.folder) is None


def test_the_terminal_names_the_labels_of_wrong_answers_and_checks_not_made(subject_with, model, capsys):
    prompts = text_features(model, CLASSES, ["a photo of a {}."])

    def collapse(found):
        return (prompts[2] - prompts.mean(0)).expand_as(found)

    print_audit(examine(subject_with(collapse)))
    assert "Confident wrong answers fall on: dots (96)." in capsys.readouterr().out
    print_audit(examine(subject_with(collapse, has_classes=False)))
    assert "Confident wrong answers: Not measured" in capsys.readouterr().out


def test_models_in_memory_are_audited_into_a_folder_of_their_own(data, model, tmp_path):
    def audit(edited):
        return ovdu.audit_model(edited, data, base=model, forget="INK", out=tmp_path / "out", test_per_cell=1)

    assert audit(model.library.native) == audit(model.library.native) == read_audit(tmp_path / "out")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"audit.json", "report.html"}
    assert "DATA must hold none of them" in "".join(read_audit(tmp_path / "out").warnings)
    bias = model.tower.pool.mlp.down.bias
    with pytest.raises(ovdu.OvduError, match="audit of another model"):
        audit(model.with_weights({bias: model.weights[bias] + 1}))


def test_moved_data_is_given_as_data_and_changed_data_is_refused(cli, own_run, data, tmp_path):
    record = json.loads((own_run.folder / "run.json").read_text())
    record["data"]["location"] = str(tmp_path / "gone")
    (own_run.folder / "run.json").write_text(json.dumps(record))
    assert "give its new place as DATA" in cli("audit", own_run.folder).stderr
    moved = shutil.copytree(data, tmp_path / "moved")
    assert cli("audit", own_run.folder, moved).exit_code == 0
    first, second = (moved / picture.name for picture in own_run.split.test[:2])
    shutil.copy(second, first)
    assert "have changed" in cli("audit", own_run.folder, moved).stderr


def test_mistakes_are_refused_with_their_remedy(cli, own_run, data, checkpoint, checkpoint_of, tmp_path):
    (tmp_path / "unfinished").mkdir()
    (tmp_path / "unfinished" / "UNFINISHED").touch()
    run, foreign = own_run.folder, (checkpoint, data, "--forget", "ink")
    for arguments, said in [
        ((tmp_path / "unfinished",), "Run its command again"),
        ((tmp_path / "nothing",), "not a run folder"),
        (foreign, "--base MODEL --forget NAME"),
        ((*foreign, "--base", checkpoint_of("clip")), "different architectures"),
        ((checkpoint, data, "--forget", "inc", "--base", checkpoint), "Did you mean 'ink'"),
        ((*foreign, "--base", checkpoint, "--out", run), "already holds a finished run"),
        ((run, "--base", checkpoint_of("clip")), "has other weights"),
        ((run, "--checks", "dept"), "Did you mean 'depth'"),
        ((run, "--require", "erased"), "erased-from-embeddings"),
        ((run, "--test-per-cell", "5"), "add --forget ink"),
        ((run, "--out", tmp_path), "holds other files"),
    ]:
        result = cli("audit", *arguments)
        assert (result.exit_code, said in result.stderr) == (2, True), result.stderr
    assert read_audit(run) is None


def test_an_unrelated_model_of_the_same_architecture_is_no_edit(data, model):
    native = model.library.native
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        unrelated = type(native)(native.config)
    with pytest.raises(ovdu.OvduError, match="weights are unrelated"):
        ovdu.audit_model(unrelated, data, base=model, forget="ink", test_per_cell=1)


@pytest.mark.parametrize(
    ("content", "said"),
    [('{"format_version": 2}', "Upgrade ovdu"), ('{"format_version": 1}', "audit again"), ("{", "damaged")],
)
def test_a_newer_or_damaged_audit_file_is_refused(content, said, tmp_path):
    (tmp_path / "audit.json").write_text(content)
    with pytest.raises(ovdu.OvduError, match=said):
        read_audit(tmp_path)
