"""`ovdu audit` from the outside: what it stores, and what it refuses."""

import json
import shutil

import pytest
import torch

import ovdu
from ovdu.audit.checks import examine
from ovdu.cli.audit import print_audit
from ovdu.runs.audit_file import read_audit
from ovdu.runs.checkpoint import weights_sha256
from ovdu.runs.folder import locked
from ovdu.scoring.zero_shot import text_features
from tests.tiny import CLASSES


def test_the_audit_is_stored_and_reaches_the_page_and_the_card(cli, pool_run, tmp_path):
    folder = pool_run.folder
    record, page = ((folder / name).read_bytes() for name in ("run.json", "report.html"))
    assert read_audit(folder) is None
    result = cli("audit", folder, "--checks", "all")
    audit = read_audit(folder)
    assert result.exit_code == 0
    assert f"Verdict: {audit.verdict}. " in result.stdout
    assert "unseen classes" in result.stdout
    assert f"Page: {folder / 'report.html'}" in result.stdout
    assert len(audit.checks) == 14
    assert all(check.measures for check in audit.checks.values())
    usual = audit.checks["zero-shot"].measures["usual"].pooled
    assert usual.edited.value == pytest.approx(pool_run.after.forget_accuracy)
    assert audit.checks["depth"].measures["pool"].pooled.edited.value > 90  # the gate's limit

    assert (folder / "run.json").read_bytes() == record
    assert (folder / "report.html").read_bytes() != page
    assert weights_sha256(folder / "model") == pool_run.checkpoint.sha256
    for checkpoint in (folder / "model", ovdu.export(folder, out=tmp_path / "exported").folder):
        card = (checkpoint / "README.md").read_text()
        assert f"**{audit.verdict}**" in card
        assert "Not audited" not in card
        assert str(tmp_path.parent) not in card


def test_a_requirement_sets_the_exit_status_and_the_json_is_what_is_stored(cli, pool_run):
    result = cli("audit", pool_run.folder, "--require", "erased-from-embeddings", "--json")
    assert result.exit_code == 1  # 40 pictures can never show erasure
    assert "below the required" in result.stderr
    assert json.loads(result.stdout) == json.loads((pool_run.folder / "audit.json").read_text())


def test_a_folder_that_cannot_be_written_still_gets_its_verdict(pool_run):
    with locked(pool_run.folder):
        busy = ovdu.audit_model(pool_run)
    (pool_run.folder / "audit.json").mkdir()  # unlike permissions, this stops root too
    blocked = ovdu.audit_model(pool_run)
    assert "Another process" in busy.warnings[-1]
    assert "Cannot write" in blocked.warnings[-1]
    assert busy.checks == blocked.checks
    assert "Not audited" in (pool_run.folder / "model" / "README.md").read_text()


def test_a_run_without_a_checkpoint_is_audited_from_its_edit(data, model, tmp_path):
    run = ovdu.unlearn(
        data, forget="ink", out=tmp_path / "run", model=model, method="adu", shots=2, test_per_cell=3, steps=2
    )
    audit = ovdu.audit_model(run, base=model, checks="depth,relearning")
    assert audit == read_audit(run.folder)
    assert not (run.folder / "model").exists()
    assert "leaving them out gives back the base model" in audit.with_weights
    usual = audit.checks["zero-shot"].measures["usual"].pooled
    assert usual.edited.value == pytest.approx(run.after.forget_accuracy)


def test_a_run_without_classes_is_probed_for_clusters_or_labels(cli, data, checkpoint, tmp_path):
    domains = {name: data / name for name in ("ink", "sand")}
    run = ovdu.unlearn(domains, forget="ink", out=tmp_path / "run", model=checkpoint, site="pool")
    clustered = ovdu.audit_model(run, checks="all")
    assert clustered.target == "clusters"
    assert "--labels" in clustered.checks["confidence"].notes[0]

    (tmp_path / "labels.txt").write_text("\ufeff" + "\r\n".join(CLASSES), encoding="utf-8")
    result = cli("audit", run.folder, "--labels", f"@{tmp_path / 'labels.txt'}", "--checks", "relearning")
    assert "own answers over 4 labels" in result.stdout
    assert read_audit(run.folder).checks["zero-shot"].measures["usual"].pooled.base.value == 100
    assert "nothing to choose" in cli("audit", run.folder, "--labels", "bars").stderr


def test_with_forget_a_run_is_audited_on_all_that_it_did_not_train_on(pool_run):
    audit = ovdu.audit_model(pool_run, forget="ink", test_per_cell="all")
    fitted = [each for each in pool_run.split.train + pool_run.split.validation if each.domain == "ink"]
    usual = audit.checks["zero-shot"].measures["usual"]
    assert (usual.pooled.trials, usual.unseen.trials) == (4 * 36 - len(fitted), 2 * 36)
    assert read_audit(pool_run.folder) is None


def test_a_run_s_checkpoint_is_never_scored_on_what_the_run_trained_on(cli, pool_run, ample_data, checkpoint):
    beside_its_base = ("--base", checkpoint, "--forget", "ink", "--test-per-cell", "all")
    result = cli("audit", pool_run.folder / "model", ample_data, *beside_its_base, "--json")
    fitted = [each for each in pool_run.split.train + pool_run.split.validation if each.domain == "ink"]
    usual = json.loads(result.stdout)["checks"]["zero-shot"]["measures"]["usual"]
    assert (usual["pooled"]["trials"], usual["unseen"]["trials"]) == (4 * 36 - len(fitted), 2 * 36)
    assert "must hold none" not in result.stderr


def test_the_terminal_names_the_labels_of_wrong_answers_and_checks_not_made(subject_with, model, capsys):
    prompts = text_features(model, CLASSES, ["a photo of a {}."])

    def collapse(found):
        return (prompts[2] - prompts.mean(0)).expand_as(found)

    print_audit(examine(subject_with(collapse)))
    assert "Confident wrong answers fall on: dots (96)." in capsys.readouterr().out
    print_audit(examine(subject_with(collapse, has_classes=False), ["relearning"]))
    assert "Relearning: Not measured" in capsys.readouterr().out


def test_models_in_memory_are_audited_into_a_folder_of_their_own(data, model, tmp_path):
    def audit(edited):
        return ovdu.audit_model(edited, data, base=model, forget="INK", out=tmp_path / "out", test_per_cell=1)

    assert audit(model.library.native) == audit(model.library.native) == read_audit(tmp_path / "out")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"audit.json", "report.html"}
    assert "DATA must hold none of them" in "".join(read_audit(tmp_path / "out").warnings)
    bias = model.tower.pool.mlp.down.bias
    with pytest.raises(ovdu.OvduError, match="audit of another model"):
        audit(model.with_weights({bias: model.weights[bias] + 1}))


def test_moved_data_is_given_as_data_and_changed_data_is_refused(cli, pool_run, ample_data, tmp_path):
    record = json.loads((pool_run.folder / "run.json").read_text())
    record["data"]["location"] = str(tmp_path / "gone")
    (pool_run.folder / "run.json").write_text(json.dumps(record))
    assert "give its new place as DATA" in cli("audit", pool_run.folder).stderr
    moved = shutil.copytree(ample_data, tmp_path / "moved")
    assert cli("audit", pool_run.folder, moved).exit_code == 0
    first, second = (moved / picture.name for picture in pool_run.split.test[:2])
    shutil.copy(second, first)
    assert "have changed" in cli("audit", pool_run.folder, moved).stderr


def test_mistakes_are_refused_with_their_remedy(cli, pool_run, data, checkpoint, checkpoint_of, tmp_path):
    (tmp_path / "unfinished").mkdir()
    (tmp_path / "unfinished" / "UNFINISHED").touch()
    run, foreign = pool_run.folder, (checkpoint, data, "--forget", "ink")
    for arguments, said in [
        ((tmp_path / "unfinished",), "Run its command again"),
        ((tmp_path / "nothing",), "not a run folder"),
        (foreign, "--base MODEL --forget NAME"),
        ((*foreign, "--base", checkpoint_of("clip")), "different architectures"),
        ((checkpoint, data, "--forget", "inc", "--base", checkpoint), "Did you mean 'ink'"),
        ((*foreign, "--base", checkpoint, "--out", run), "already holds a finished run"),
        ((run, "--base", checkpoint_of("clip")), "made for another base model"),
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
