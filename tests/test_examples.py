import json
import runpy
import sys
from pathlib import Path

import pytest

import ovdu
from tests.tiny import CLASSES, RECIPE, TMS

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def script(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_unlearning_from_python_prints_the_runs_figures(script, data, checkpoint, tmp_path):
    printed = script("unlearn.py", data, "ink", tmp_path, "--model", checkpoint)
    run = ovdu.open_run(tmp_path)
    assert f"Forget accuracy: {run.before.forget_accuracy:.1f} -> {run.after.forget_accuracy:.1f}" in printed
    assert (tmp_path / "model/config.json").is_file()


def test_a_plain_pipeline_scores_the_labels_as_ovdu_does(script, data, model_of, tmp_path):
    """On CLIP: the pipeline pads SigLIP's prompts to 64 tokens, more than the tiny one takes."""
    run = ovdu.unlearn(
        data, forget="ink", out=tmp_path, model=model_of("clip"), shots=4, test_per_cell=2, **TMS
    )
    for picture in (data / "ink/bars/000.png", data / "sand/dots/000.png"):
        lines = script("use_export.py", run.folder / "model", picture, *CLASSES).splitlines()
        printed = {label: float(score) for label, score in (line.split(": ") for line in lines)}
        assert printed == pytest.approx(ovdu.predict(run, picture, labels=CLASSES)[0].scores, abs=1e-3)


def test_the_example_method_forgets_with_a_setting_of_its_own(cli, data, checkpoint, tmp_path):
    settings = [f"--set={key}={value}" for key, value in (RECIPE | {"margin": 2, "steps": 48}).items()]
    method = f"{EXAMPLES / 'own_method.py'}:demote"
    result = cli(
        "unlearn",
        data,
        "--forget=ink",
        f"--out={tmp_path}",
        f"--model={checkpoint}",
        f"--method={method}",
        "--shots=4",
        "--test-per-cell=4",
        "--json",
        *settings,
    )
    assert result.exit_code == 0, result.stderr
    run = json.loads(result.stdout)
    assert run["method_settings"]["margin"] == 2
    assert run["after"]["seen"]["forget_accuracy"] < 30
    assert run["after"]["retain_accuracy"] > 85
