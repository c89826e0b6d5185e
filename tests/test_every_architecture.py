"""One suite over every architecture and library."""

import pytest

import ovdu
from tests.tiny import KINDS, TMS


@pytest.mark.parametrize("method", ["tms", "gate"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_domain_is_forgotten_and_the_checkpoint_gives_the_same_figures(
    kind, method, model_of, gate_run_of, data, tmp_path
):
    if method == "gate":
        run = gate_run_of(kind)
    else:
        split = {"shots": 4, "seen_fraction": 1, "test_per_cell": 8}
        run = ovdu.unlearn(data, forget="ink", out=tmp_path / "run", model=model_of(kind), **split, **TMS)
    assert run.before.forget_accuracy > 95
    assert run.after.forget_accuracy < 55
    assert run.after.retain_accuracy > 85
    assert ovdu.evaluate(run).by_cell == run.after.by_cell
