import functools

import pytest

import ovdu
from ovdu.data.builtin import KINDS

SPLIT = {"forget": "ink", "shots": 6, "seen_fraction": 1, "test_per_cell": 6, "validation_per_cell": 0}


@pytest.fixture(scope="session")
def brief():
    """A tiny model knows three styles, and takes most built-in pictures for ink, so those are left out."""
    return {"method": "distil", "pictures": 96, "steps": 200, "noise": 0.3, "takes_kinds": tuple(KINDS)[1:]}


@pytest.fixture(scope="session")
def distil_run_of(data, deep_checkpoint_of, brief, tmp_path_factory):
    @functools.cache
    def distilled(kind):
        out = tmp_path_factory.mktemp("runs") / "distil"
        return ovdu.unlearn(data, out=out, model=deep_checkpoint_of(kind), **SPLIT, **brief)

    return distilled


@pytest.fixture(scope="session")
def distil_job(data, brief):
    from ovdu.commands.job import prepare_job

    return prepare_job({"data": data, **SPLIT, **brief})
