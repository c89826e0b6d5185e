import json
import re
import subprocess
import sys

import pytest

import ovdu
from ovdu.commands.job import prepare_job
from tests.tiny import write_data


@pytest.fixture
def unlearn(cli, checkpoint, tmp_path):
    return lambda *arguments: cli("unlearn", "--model", checkpoint, "--out", tmp_path / "run", *arguments)


def test_json_is_one_value_with_the_promised_keys(unlearn, data):
    result = unlearn(data, "--forget", "INK", "--seen", "bars,Dots", "--method=tms", "--epochs", 1, "--json")
    printed = json.loads(result.stdout)
    assert printed["seen_classes"] == ["bars", "dots"]
    for moment in ("before", "after"):
        assert all(0 <= printed[moment][key] <= 100 for key in ("forget_accuracy", "retain_accuracy", "hm"))
    assert "Warning: Cells with fewer" in result.stderr


def test_the_summary_has_the_runs_figures(unlearn, data, tmp_path):
    result = unlearn(
        data,
        "--forget",
        "ink",
        "--test-per-cell",
        2,
        "--method=tms",
        "--set",
        "steps=8",
        "--general",
        data / "sand",
    )
    run = ovdu.open_run(tmp_path / "run")
    assert re.search(rf"HM +{run.before.hm:.1f}\d* +{run.after.hm:.1f}", result.stdout)
    assert "unseen classes" in result.stdout
    assert f"{run.general[0].before:.1f} before" in result.stdout


def test_data_without_classes_has_null_figures(unlearn, cli, data, tmp_path):
    domains = ["--domain", f"old={data / 'ink'}", "--domain", f"new={data / 'sand'}", "--forget", "old"]
    assert "--method gate" in unlearn(*domains, "--method", "tms").stderr
    printed = json.loads(unlearn(*domains, "--json").stdout)
    assert (printed["after"]["hm"], printed["seen_classes"]) == (None, [])
    assert json.loads(cli("eval", tmp_path / "run", "--json").stdout)["drift"] == printed["drift"]


def test_flags_overrule_the_config_file(unlearn, data, tmp_path):
    config = tmp_path / "settings.toml"
    lines = [
        f"data = '{data}'",
        "forget = ['ink']",
        "Seen-Fraction = 1",
        "method = 'tms'",
        "shots = 2",
        "steps = 2",
        "seed = 4",
        "forget_cap = 'None'",
    ]
    config.write_text("\r\n".join(lines), encoding="utf-8-sig")
    unlearn("--config", config, "--seen", "bars,dots", "--shots", 3, "--set", "tau={ink = 0.1}")
    run = ovdu.open_run(tmp_path / "run")
    assert (run.seen_classes, run.settings.shots, run.settings.seed) == (("bars", "dots"), 3, 4)
    assert (run.method_settings["steps"], run.method_settings["tau"]) == (2, {"ink": 0.1})
    assert run.method_settings["forget_cap"] is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--forget inc", "Did you mean 'ink'.*ink, neon, sand"),
        ("", "--forget"),
        ("--forget ink,neon,sand", "(?i)every domain"),
        ("--forget ink --seen bars,dost", "Did you mean 'dots'.*bars, checks"),
        ("--forget ink --method tms --seen bars", "--seen"),
        ("--forget ink --seen bars,dots --seen-fraction 0.5", "--seen"),
        ("--forget ink --method tsm", "Did you mean 'tms'.*gate"),
        ("--forget ink --preset papr", "'preset'.*'default', 'paper' or 'plain'"),
        ("--forget ink --method tms --set lerning_rate=1", "Did you mean 'learning_rate'"),
        ("--forget ink --method tms --set steps=many", "'many' for 'steps'"),
        ("--forget ink --method tms --set learning_rate=nan", "'learning_rate'"),
        ("--forget ink --set tau=0.5", "'tau' is a setting of tms.*--method tms"),
        ("--forget ink --preset paper", "'preset' is a setting of tms"),
        ("--forget ink --epochs 1", "'epochs' is a setting of tms"),
        ("--forget ink --select", "'select' is a setting of tms"),
        ("--forget ink --set steps", "NAME=VALUE"),
        ("--forget ink --shots 2 --set shots=3", "Keep one"),
        ("--forget ink --shots 0", "'shots'"),
        ("--forget ink --shots 16", "Too few pictures.*--shots"),
        ("--forget ink --template photo", "no {} for the class name"),
        ("--forget ink --device tpu", "--device"),
        ("--forget ink --config nowhere.toml", "Cannot read nowhere.toml"),
        ("--forget ink --method tms --set layers=9", "this model has 4"),
        ("--forget ink --method tms --shots 4 --set layers=1 --set tau=0.99999999", "mask is empty.*tau"),
        ("--forget ink --method tms --shots 1 --set learning_rate=1e30", "became (nan|-?inf).*learning rate"),
    ],
)
def test_a_mistake_gets_its_remedy_and_leaves_nothing(unlearn, data, tmp_path, arguments, message):
    result = unlearn(data, "--test-per-cell", 1, *arguments.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert re.search(message, result.stderr.partition("Error: ")[2])
    assert not (tmp_path / "run").exists()


def test_a_misspelt_key_in_a_config_file_is_named(unlearn, data, tmp_path):
    (tmp_path / "settings.toml").write_text("shoots = 2")
    result = unlearn(data, "--forget", "ink", "--config", tmp_path / "settings.toml")
    assert "'shoots'. Did you mean 'shots'" in result.stderr


def test_the_gate_is_the_default_for_data_with_classes_too(data):
    assert prepare_job({"data": data, "forget": "ink"}).method.name == "gate"


def test_one_class_is_too_few(unlearn, tmp_path):
    result = unlearn(write_data(tmp_path / "data", classes=["bars"]), "--forget", "ink", "--method", "tms")
    assert result.exit_code == 2
    assert "class" in result.stderr


@pytest.mark.parametrize(("arguments", "status"), [(["--help"], 0), (["unlearn", "--froget", "ink"], 2)])
def test_help_and_a_mistyped_flag_import_nothing_heavy(arguments, status):
    command = [sys.executable, "-X", "importtime", "-m", "ovdu", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    imported = set(re.findall(r"\| +(\w+)", result.stderr))
    assert result.returncode == status
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "numpy", "matplotlib", "sklearn"}
