"""`make gpu`, on the CPU at a small size."""

import pytest
import torch

import ovdu
from benchmarks import gpu
from ovdu.methods.registry import _BUILT_IN_MODULES

NOT_CHECKED = {"demo", "plan", "cache_usage", "load_model", "open_run", "OvduError", "Run"}
"""The demo needs real weights, and the others compute nothing by themselves."""


@pytest.mark.usefixtures("few_served_pictures")
def test_every_method_and_command_passes_offline(monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    rows = gpu.main(["--device", "cpu", "--size", "small", "--cpu-seconds", "0"])
    assert [row for row in rows if not row.passed] == []
    steps = {row.step for row in rows}
    assert {f"unlearn siglip {method}" for method in _BUILT_IN_MODULES} <= steps
    assert set(ovdu.__all__) - NOT_CHECKED <= {step.split()[0] for step in steps}
    assert "| Step" in capsys.readouterr().out


@pytest.mark.parametrize("fault", [0.01, torch.nan])
def test_a_result_that_differs_from_the_cpus_fails_its_step(fault, tmp_path):
    trial, results = gpu.Trial(torch.device("cpu"), tmp_path), iter([fault, 0.0])
    trial.step("one", lambda: trial.beside_cpu(lambda device: torch.tensor(next(results))))
    assert not trial.rows[0].passed
    assert "from the CPU's" in trial.rows[0].result
