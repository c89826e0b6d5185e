"""One suite over every architecture and library."""

import pytest

import ovdu
from tests.tiny import KINDS, RECIPE


@pytest.mark.parametrize("method", ["tms", "gate"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_domain_is_forgotten_and_the_checkpoint_gives_the_same_figures(
    kind, method, model_of, deep_model_of, data, tmp_path
):
    run = ovdu.unlearn(
        data,
        forget="ink",
        out=tmp_path / "run",
        model=(model_of if method == "tms" else deep_model_of)(kind),
        method=method,
        shots=4,
        seen_fraction=1,
        test_per_cell=8,
        **(RECIPE if method == "tms" else {}),
    )
    assert run.before.forget_accuracy > 95
    assert run.after.forget_accuracy < 55
    assert run.after.retain_accuracy > 85
    assert ovdu.evaluate(run).by_cell == run.after.by_cell
