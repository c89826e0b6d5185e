import json
import logging
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import ovdu
from ovdu.commands.job import prepare_job
from ovdu.methods import Edit
from tests.plain import load_plain
from tests.tiny import CLASSES, DOMAINS, RECIPE, write_data


@pytest.fixture
def unlearn(data, model, tmp_path):
    """A very short run into a new folder."""

    def run(data=data, **settings):
        out = tmp_path / f"run{len(list(tmp_path.glob('run*')))}"
        defaults = {"forget": "ink", "model": model, "method": "tms", "shots": 3, "test_per_cell": 2}
        steps = {} if {"method", "preset"} & settings.keys() else {"steps": 3}
        return ovdu.unlearn(data, out=out, **defaults | steps | settings)

    return run


def weights(run):
    return run.checkpoint.sha256


@pytest.fixture(params=["tms", "gate"])
def settings(request, model, deep_model):
    own = {"tms": {"model": model, "steps": 3}, "gate": {"model": deep_model}}
    return {"method": request.param, "shots": 4, **own[request.param]}


def test_one_seed_gives_one_result(unlearn, settings, monkeypatch):
    first, other = unlearn(**settings), unlearn(**settings, seed=1)
    monkeypatch.setenv("OVDU_CACHE", "off")
    again = unlearn(**settings)
    assert weights(first) == weights(again) != weights(other)
    assert first.after == again.after


def test_unseen_classes_pictures_and_names_change_no_weight(unlearn, settings, data, tmp_path):
    changed = write_data(tmp_path / "changed", per_cell=3, seed=5, classes=["bars"])
    for domain in DOMAINS:
        (changed / domain / "bars").rename(changed / domain / "aardvark")
        for label in ("checks", "dots"):
            shutil.copytree(data / domain / label, changed / domain / label)
    settings |= {"seen": "checks,dots"}
    assert weights(unlearn(**settings)) == weights(unlearn(changed, **settings))


def test_only_the_trained_layers_differ_in_the_checkpoint(unlearn, checkpoint, model):
    run = unlearn(layers=2)
    before, after = (load_plain(folder).module.state_dict() for folder in (checkpoint, run.folder / "model"))
    changed = {name: int((before[name] != after[name]).sum()) for name in before}
    assert {name for name in changed if changed[name]} <= set(model.tower.names(model.tower.pool_depth - 1))
    assert 0 < sum(changed.values()) == run.changed_weights


def test_several_domains_are_forgotten_at_once(unlearn):
    run = unlearn(forget="Neon, ink", seen_fraction=1, **RECIPE)
    assert max(run.after.by_domain["ink"], run.after.by_domain["neon"]) <= 50
    assert run.after.retain_accuracy == run.after.by_domain["sand"] > 85


@pytest.mark.parametrize(("method", "masked"), [("neggrad", False), ("neggrad-fisher", True)])
def test_neggrad_forgets_with_and_without_the_mask(unlearn, method, masked):
    run = unlearn(method=method, seen_fraction=1, **RECIPE)
    assert run.after.forget_accuracy <= 50
    assert ("mask_density" in run.diagnostics) == masked


def test_the_paper_preset_trains_every_layer_for_ten_epochs(unlearn):
    run = unlearn(preset="paper", shots=1)
    assert "stem" in run.diagnostics["mask_density_by_layer"]
    assert len(run.diagnostics["curves"]["total"]) == 10
    assert "anchor" not in run.diagnostics["curves"]
    assert run.diagnostics["mask_density"] == pytest.approx(30, abs=0.01)
    assert run.method_settings["augment"]


def test_every_format_gives_the_same_weights_and_figures(unlearn, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    root = write_data(tmp_path / "pictures", per_cell=6)
    files = sorted((file.relative_to(root) for file in root.rglob("*.png")), reverse=True)
    (root / "all.csv").write_text(
        "path,domain,class\n" + "".join(f"{file},{file.parts[0]},{file.parts[1]}\n" for file in files)
    )
    (tmp_path / "all.txt").write_text("".join(f"{file} {CLASSES.index(file.parts[1])}\n" for file in files))
    columns = {
        "image": [{"bytes": (root / file).read_bytes(), "path": file.name} for file in files],
        "domain": [file.parts[0] for file in files],
        "label": [file.parts[1] for file in files],
    }
    datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image()).to_parquet(
        tmp_path / "all.parquet"
    )
    first, *others = map(unlearn, (root, root / "all.csv", tmp_path / "all.txt", tmp_path / "all.parquet"))
    for run in others:
        assert (weights(run), run.before, run.after) == (weights(first), first.before, first.after)


def test_general_sets_are_scored_before_and_after(unlearn, tmp_path):
    other = write_data(tmp_path / "other", per_cell=2, seed=3)
    run = unlearn(general=[other / "sand", other / "ink"], seen_fraction=1, **RECIPE)
    kept, hit = run.general
    assert (kept.pictures, kept.before, hit.before) == (8, 100, 100)
    assert kept.after == ovdu.evaluate(run, other / "sand").accuracy
    assert hit.after <= 50
    assert any(f"Accuracy suffered on {hit.data}" in warning for warning in run.warnings)


def test_unreadable_pictures_are_recorded_and_stop_nothing(unlearn, tmp_path):
    root = write_data(tmp_path / "pictures", per_cell=5)
    (root / "ink" / "bars" / "000.png").write_bytes(b"\x89PNG")
    assert [skipped.path for skipped in unlearn(root).split.skipped] == [str(root / "ink/bars/000.png")]


def test_a_bad_result_is_said_plainly(unlearn):
    def nothing(model, train, validation, settings):
        return Edit()

    def flood(model, train, validation, settings):
        return Edit({model.tower.pool.mlp.down.bias: 1000 * train.text_features(model)[0]})

    warnings = unlearn(method=nothing, test_per_cell=3).warnings
    assert [warning[:17] for warning in warnings] == ["Forgetting failed"]
    flooded = unlearn(method=flood)
    assert "Retention suffered" in " ".join(flooded.warnings)
    assert "fell on one label" in " ".join(flooded.notes)


@pytest.mark.parametrize("kind", ["siglip", "open_clip"])
def test_a_call_leaves_the_callers_model_and_process_as_they_were(unlearn, kind, checkpoint_of, capfd):
    module = load_plain(checkpoint_of(kind)).module.train()
    state = {name: tensor.clone() for name, tensor in module.state_dict().items()}

    def process():
        generators = (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
        return generators, logging.root.level, list(logging.root.handlers), torch.get_num_threads()

    before = process()
    capfd.readouterr()
    given = module
    if kind == "open_clip":
        given = ovdu.load_model(module, architecture=f"local-dir:{checkpoint_of(kind)}")
    with torch.no_grad():
        run = unlearn(model=given)
    assert weights(run) == weights(unlearn(model=given))
    assert run.base.fingerprint == ovdu.load_model(checkpoint_of(kind)).fingerprint
    assert capfd.readouterr() == ("", "")
    assert process() == before
    assert_close(module.state_dict(), state, atol=0, rtol=0)
    assert module.training
    assert all(weight.requires_grad for weight in module.parameters())


def test_a_run_is_replayed_from_its_record(unlearn, checkpoint, tmp_path):
    run = unlearn(model=checkpoint, seed=3, lambda_pref=1, templates="the {}, a photo")
    assert weights(ovdu.unlearn(config=run.folder / "run.json", out=tmp_path / "again")) == weights(run)
    changed = ovdu.unlearn(
        config=run.folder, out=tmp_path / "changed", method="TMS", seen="bars,dots", epochs=1
    )
    assert (changed.seen_classes, changed.settings.seed) == (("bars", "dots"), 3)
    assert (changed.method_settings["lambda_pref"], changed.method_settings["epochs"]) == (1, 1)


def test_replaying_a_run_of_a_model_in_memory_asks_for_the_model(run, tmp_path):
    with pytest.raises(ovdu.OvduError, match=r"in memory.*--model"):
        ovdu.unlearn(config=run.folder, out=tmp_path / "again")


def test_a_replay_runs_no_code(run, model, tmp_path):
    (tmp_path / "method.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")

    def replay_with_the_file_in(section):
        record = json.loads((run.folder / "run.json").read_text())
        record[section]["method"] = f"{tmp_path / 'method.py'}:method"
        (tmp_path / "run.json").write_text(json.dumps(record))
        return ovdu.unlearn(config=tmp_path / "run.json", model=model, out=tmp_path / "again", steps=1)

    with pytest.raises(ovdu.OvduError, match="never makes ovdu run code"):
        replay_with_the_file_in("settings")
    assert replay_with_the_file_in("method_settings").settings.method == "tms"
    assert not (tmp_path / "ran").exists()


def test_steps_and_tau_that_are_asked_for_overrule_the_presets_epochs_and_density(data):
    settings = prepare_job(
        {"data": data, "forget": "ink", "method": "tms", "preset": "paper", "steps": 3, "tau": 0.3}
    ).method_settings
    assert (settings.steps, settings.epochs, settings.density, settings.layers) == (3, None, None, "all")


def test_a_run_does_not_wait_for_scikit_learn_to_start():
    code = "import sys, ovdu.commands.unlearn; assert 'sklearn' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
