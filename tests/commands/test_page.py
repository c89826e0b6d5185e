import re
import shutil
from dataclasses import replace

import pytest

import ovdu
from ovdu.errors import OvduError
from ovdu.evaluation.comparison import Comparison
from ovdu.evaluation.outcomes import Mistake
from ovdu.runs.evidence import write_audit
from ovdu.runs.folder import PAGE, locked
from ovdu.runs.page import rewrite_page, write_page
from ovdu.runs.run import load_split
from tests.report.made_up import audit, text_of


@pytest.fixture(scope="module")
def shown(run, model):
    return Comparison.of(model, run.model(model), load_split(run), run.settings.templates)


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run.folder, tmp_path / "run")


def test_a_run_writes_its_page(run):
    html = (run.folder / PAGE).read_text(encoding="utf-8")
    assert text_of(html, "answer") == run.answer.text.replace("\n", " ")
    assert text_of(html, "identity") == (
        f"Run run Date {run.date} Checkpoint SHA-256 {run.checkpoint.sha256} Weights {run.edited_fingerprint}"
    )
    assert f"HM {run.before.hm:.1f} {run.after.hm:.1f}" in text_of(html, "accuracy")
    assert f"{run.diagnostics['mask_density']:.1f}% in all" in text_of(html, "mask")
    assert set(run.diagnostics["curves"]) <= set(text_of(html, "training").split())
    assert f"changed_weights {run.changed_weights}" in text_of(html, "settings")
    assert text_of(html, "examples").count("After:") == 6


def test_the_mistakes_are_the_records_and_never_a_second_count(run, shown, tmp_path):
    def mistakes(comparison, **changes):
        html = write_page(tmp_path, comparison, run.record.model_copy(update=changes), ()).read_text("utf-8")
        return text_of(html, "mistakes"), html.count("<img")

    unedited, trained = replace(shown, after=shown.before), shown.split.train[0]
    assert "32 missed" in mistakes(unedited, drift=unedited.drift, mistakes=())[0]
    assert mistakes(unedited, mistakes=()) == (None, 6)
    lost = Mistake(name="a.png", sha256=trained.sha256, kind="charts", side="retain", built_in=True)
    assert mistakes(unedited, mistakes=(lost,)) == (
        "Mistakes charts (built in) to retain 1 lost (false positives). a.png",
        7,
    )
    assert mistakes(None, drift=None, mistakes=()) == (None, 0)


def test_a_gate_that_finds_regions_shows_them(gate_run, deep_model, tmp_path):
    shown = Comparison.of(deep_model, gate_run.model(deep_model), load_split(gate_run), ["{}"])

    def shares(blanks_regions):
        record = gate_run.record.model_copy(update={"blanks_regions": blanks_regions})
        return re.findall(r"(\d+)% blank<", write_page(tmp_path, shown, record, ()).read_text("utf-8"))

    assert (shares(False), len(shares(True))) == ([], 6)


def test_rewriting_gives_the_same_bytes_and_then_adds_the_stored_audit(run, copy, model, shown):
    (copy / PAGE).unlink()
    assert rewrite_page(copy, model).read_bytes() == (run.folder / PAGE).read_bytes()
    write_audit(copy, audit(shown))
    assert "hidden" in text_of(rewrite_page(copy, model).read_text(encoding="utf-8"), "audit")


def test_rewriting_leaves_a_run_to_its_other_writer(copy, model):
    with locked(copy), pytest.raises(OvduError, match="Another process"):
        rewrite_page(copy, model)


def test_a_private_run_shows_no_picture_file_or_folder(data, deep_model, tmp_path):
    private = shutil.copytree(data, tmp_path / "some one" / "data")
    (private / "ink" / "bars" / "broken.png").write_bytes(b"")
    domains = {folder.name: folder for folder in private.iterdir()}
    run = ovdu.unlearn(domains, forget="ink", out=tmp_path / "run", model=deep_model, page_pictures=False)
    html = (run.folder / PAGE).read_text(encoding="utf-8")
    assert "Skipped files (1)." in text_of(html, "warnings")
    for hidden in ("<img", ".png", "some one", tmp_path.parent.name):
        assert hidden not in html


@pytest.mark.parametrize("with_pictures", [True, False])
def test_a_foreign_checkpoint_has_a_page_without_a_record(shown, tmp_path, with_pictures):
    html = write_page(tmp_path, shown, None, (), audit(shown), with_pictures=with_pictures).read_text(
        encoding="utf-8"
    )
    assert "<b>edited</b> beside its base" in html
    assert text_of(html, "settings") is None
    assert ("<img" in html) == with_pictures
