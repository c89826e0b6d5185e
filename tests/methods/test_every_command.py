import pytest

import ovdu


@pytest.mark.parametrize("method", ["adu", "semu", "sam"])
@pytest.mark.usefixtures("few_served_pictures")
def test_a_baselines_run_works_with_every_command(method, cli, data, checkpoint, tmp_path):
    run = tmp_path / "run"
    ovdu.unlearn(
        data, forget="ink", out=run, model=checkpoint, method=method, shots=2, test_per_cell=6, steps=2
    )
    for command in (
        ("eval", run, data),
        ("predict", run, data / "ink/bars/000.png", "--labels", "bars,dots"),
        ("audit", run),
        ("scan", run, data / "ink/bars"),
        ("report", run),
        ("entanglement", data, "--forget", "ink", "--model", run, "--pictures", 12),
    ):
        result = cli(*command)
        assert result.exit_code == 0, result.stderr
    exported = cli("export", run, "--out", tmp_path / "model")
    assert (exported.exit_code, (tmp_path / "model").exists()) == (
        (2, False) if method == "adu" else (0, True)
    )
