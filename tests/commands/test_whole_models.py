"""What is loaded is the whole model, and what is written is what was measured."""

import json
import os
import shutil
import subprocess
import sys

import open_clip
import peft
import pytest
import torch
from transformers import AutoModel

import ovdu
from ovdu.models.transformers_library import TransformersLibrary
from tests.tiny import TMS

SETTINGS = {"forget": "ink", "shots": 2, "test_per_cell": 4} | TMS | {"steps": 4}


@pytest.fixture
def adapted(checkpoint):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    return peft.get_peft_model(AutoModel.from_pretrained(checkpoint), config)


def test_a_peft_model_exports_its_adapter_and_the_edit_in_one(adapted, model, data, tmp_path):
    run = ovdu.unlearn(data, model=adapted, out=tmp_path, **SETTINGS)
    assert run.base.fingerprint != model.fingerprint
    assert ovdu.load_model(tmp_path / "model").fingerprint == run.edited_fingerprint


def test_an_adapter_beside_the_weights_is_refused(adapted, checkpoint, tmp_path):
    adapted.save_pretrained(shutil.copytree(checkpoint, tmp_path / "tuned"))
    with pytest.raises(ovdu.OvduError, match="merge_and_unload"):
        ovdu.load_model(tmp_path / "tuned")


@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_a_folder_without_a_tokenizer_is_refused(kind, checkpoint_of, tmp_path):
    shutil.copytree(checkpoint_of(kind), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(ovdu.OvduError, match="lacks its tokenizer"):
        ovdu.load_model(tmp_path / "model")


def test_open_clips_folder_may_hold_anothers_config_too(checkpoint_of, model_of, tmp_path):
    folder = shutil.copytree(checkpoint_of("open_clip"), tmp_path / "model")
    (folder / "config.json").write_text('{"architecture": "vit"}')
    assert ovdu.load_model(folder).fingerprint == model_of("open_clip").fingerprint


def test_a_forced_image_size_reaches_the_export(checkpoint_of, data, tmp_path):
    name = f"local-dir:{checkpoint_of('open_clip')}"
    model = ovdu.load_model(open_clip.create_model(name, force_image_size=48), architecture=name)
    run = ovdu.unlearn(data, model=model, out=tmp_path, **SETTINGS)
    assert ovdu.evaluate(run).by_cell == run.after.by_cell


def test_tokenizer_files_are_passed_on_unchanged(run, checkpoint):
    for file in checkpoint.glob("tokenizer*"):
        assert (run.folder / "model" / file.name).read_bytes() == file.read_bytes()


def test_an_export_that_loads_as_another_model_is_not_kept(model, data, tmp_path, monkeypatch):
    save = TransformersLibrary.save
    monkeypatch.setattr(
        TransformersLibrary, "save", lambda self, folder, _, *rest: save(self, folder, {}, *rest)
    )
    with pytest.raises(ovdu.OvduError, match="has other weights"):
        ovdu.unlearn(data, model=model, out=tmp_path / "run", **SETTINGS)
    assert not (tmp_path / "run").exists()


def test_a_swapped_edit_is_refused(run, model, data, tmp_path):
    other = ovdu.unlearn(data, model=model, out=tmp_path, **SETTINGS)
    shutil.copy(run.folder / "edit.safetensors", other.folder)
    with pytest.raises(ovdu.OvduError, match="is not the edit that"):
        ovdu.open_run(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        {"settings": {"templates": ["no braces"]}},
        {"data": {"location": None}},
        {"split": {"forget": []}},
        {"split": {"test": []}},
        {"split": {"class_names": {}}},
    ],
)
def test_a_hand_edited_record_is_called_damaged(change, run, tmp_path):
    file = shutil.copytree(run.folder, tmp_path / "run") / "run.json"
    record = json.loads(file.read_text())
    file.write_text(json.dumps(record | {key: record[key] | value for key, value in change.items()}))
    with pytest.raises(ovdu.OvduError, match="is damaged"):
        ovdu.audit_model(file.parent)


def test_pictures_that_an_earlier_edit_kept_are_not_held_out_later(model, data, tmp_path):
    folders = {name: data / name for name in ("ink", "sand")}
    settings = {"max_per_domain": 30}
    first = ovdu.unlearn(
        folders, forget="ink", keep=data / "neon", model=model, out=tmp_path / "1", **settings
    )
    second = ovdu.unlearn(data, forget="neon", model=first, out=tmp_path / "2", test_per_cell=8)
    assert first.kept_pictures
    assert not {each.sha256 for each in second.split.test} & set(first.kept_pictures)


def test_a_terminal_in_cp1252_gets_its_table(data, tmp_path):
    shutil.copytree(data / "ink", tmp_path / "插图")
    shutil.copytree(data / "sand", tmp_path / "sand")
    command = [sys.executable, "-m", "ovdu", "inspect", tmp_path]
    done = subprocess.run(
        command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, check=True
    )
    assert b"128 usable pictures" in done.stdout


def test_a_lost_scheduler_is_named_and_no_job_is_blamed():
    from distributed import LocalCluster

    from ovdu.sharing import connected

    def lose(cluster):
        with connected(cluster.scheduler_address) as client:
            waiting = client.submit(abs, -1)
            cluster.close()
            waiting.result()

    with pytest.raises(ovdu.OvduError, match=r"scheduler at .* was lost"):
        lose(LocalCluster(n_workers=0, processes=False, protocol="tcp", dashboard_address=None))
