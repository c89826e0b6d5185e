import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import ModelCard, ModelCardData

import ovdu
from ovdu.evaluation.comparison import GeneralScores
from ovdu.runs.card import write_card
from ovdu.runs.checkpoint import save_checkpoint
from ovdu.runs.evidence import write_audit
from tests import detectors
from tests.plain import blanked_by_card
from tests.report.made_up import audit, comparison
from tests.tiny import KINDS


@pytest.mark.parametrize("kind", KINDS)
def test_the_snippet_tells_what_was_blanked(kind, gate_run_of, data):
    export = gate_run_of(kind).folder / "model"
    batch = [data / domain / "bars" / "015.png" for domain in ("ink", "sand", "ink")]
    assert blanked_by_card(export, *batch) == [1, 0, 1]


@pytest.mark.parametrize("kind", ["clip", "open_clip_siglip"])
def test_the_card_says_what_cannot_load_a_gate(kind, gate_run_of):
    card = " ".join((gate_run_of(kind).folder / "model" / "README.md").read_text().split())
    for words in ("has 9 blocks", "blocks 5 to 7 are the gate", "LoRA", "Up to k = 5", "de-duplication"):
        assert words in card
    assert "--method distil" in card.partition("## What cannot load it")[2]
    assert "whatever loads the base" not in card
    assert ("open_clip 4" in card) == (kind != "clip")


@pytest.mark.parametrize("kind", detectors.KINDS)
def test_the_snippet_and_the_check_see_a_detectors_blanks(kind, gate_run, data, tmp_path):
    base = ovdu.load_model(detectors.write_detector(kind, tmp_path / "base"))
    bias = base.tower.blocks[base.readout.depth(base.tower) - 1].mlp.names[-1]
    blind = base.with_weights({bias: 1000 * torch.arange(len(base.weights[bias])).cos()})
    save_checkpoint(tmp_path / "blind", blind, "float32")
    forget, keep = (data / domain / "bars" / "000.png" for domain in ("ink", "sand"))
    for folder, share in ((tmp_path / "base", 0), (tmp_path / "blind", 1)):
        write_card(folder, gate_run, base, folder)
        assert blanked_by_card(folder, forget) == [share]
        checked = ovdu.check(folder, base=base, must_forget=forget, must_keep=keep)
        assert [each.wrong for each in checked.sets] == [1 - share, share]


def test_a_trained_edit_claims_no_blanks(run):
    card = (run.folder / "model" / "README.md").read_text()
    assert "blank" not in card
    assert "cannot load" not in card
    assert "whatever loads the base" in card


def test_the_card_names_nothing_private(gate_run, deep_model, tmp_path):
    private = {
        "base": gate_run.base.model_copy(update={"name": "/home/secret/secret-model"}),
        "settings": gate_run.settings.model_copy(update={"method": "secret.py:mine"}),
        "general": (GeneralScores(data="secret", pictures=9, before=80, after=70, median_cosine=1),),
        "notes": ("secret.png was odd.",),
        "warnings": ("secret.png was skipped.",),
    }
    write_audit(
        tmp_path,
        audit(comparison(), name="secret").model_copy(
            update={"edited_fingerprint": gate_run.edited_fingerprint}
        ),
    )
    write_card(tmp_path, gate_run.record.model_copy(update=private), deep_model, tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert "forget ink" in card
    assert not re.findall(r"secret|some one|sand\b|neon|[0-9a-f]{12}|base_model|license", card)


def test_only_a_public_base_is_named_with_its_licence(gate_run, deep_model, tmp_path, monkeypatch):
    def front_matter(name):
        base = gate_run.base.model_copy(update={"name": name, "revision": "0" * 40})
        write_card(tmp_path, gate_run.record.model_copy(update={"base": base}), deep_model, tmp_path)
        data = ModelCard.load(tmp_path / "README.md").data
        assert (name in (tmp_path / "README.md").read_text()) == bool(data.base_model)
        return data.base_model, data.license

    public = {"maker/open": SimpleNamespace(card_data=ModelCardData(license="mit", base_model="maker/older"))}
    monkeypatch.setattr(
        "ovdu.runs.card.model_info", lambda name, token, timeout: token is False and public[name]
    )
    assert front_matter("maker/closed") == (None, None)
    assert front_matter("maker/open") == ("maker/open", "mit")
    public.clear()  # an audit writes the card again, perhaps without a network
    assert front_matter("maker/open") == ("maker/open", "mit")


def test_the_bases_licence_goes_with_an_export(run, checkpoint, tmp_path):
    base = shutil.copytree(checkpoint, tmp_path / "base")
    (base / "LICENSE.txt").write_text("Terms.")
    (base / "notes.txt").write_text("Private.")
    folder = ovdu.export(run, base=base, out=tmp_path / "out").folder
    assert {path.name: path.read_text() for path in folder.glob("*.txt")} == {"LICENSE.txt": "Terms."}
