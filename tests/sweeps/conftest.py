import pytest

from ovdu.commands import execution

OWN_METHODS = '''
import os
import sys
import time
from pathlib import Path

from ovdu.methods import Edit, MethodSettings


class Settings(MethodSettings):
    scale: float = 0.5
    gate: str = ""


def shrink(model, train, validation, settings: Settings):
    """Waits, with a note of its process, while the folder `gate` holds a file for its seed."""
    closed = Path(settings.gate, f"closed-{train.seed}")
    if settings.gate and closed.exists():
        closed.rename(closed.with_name(f"held-by-{os.getpid()}"))
        time.sleep(300)
    name = list(model.weights)[-1]
    return Edit({name: model.weights[name] * settings.scale + train.seed})


def crash(model, train, validation, settings):
    raise ZeroDivisionError("on purpose")


def leave(model, train, validation, settings):
    sys.exit(3)


def vandal(model, train, validation, settings):
    for tensor in model.weights.values():
        tensor.data.zero_()
    return Edit()
'''


@pytest.fixture
def own(tmp_path):
    """A user's file of methods."""
    path = tmp_path / "own.py"
    path.write_text(OWN_METHODS)
    return path


@pytest.fixture
def no_pages(monkeypatch):
    """Drawing its page takes most of a tiny job's time."""
    monkeypatch.setattr(execution, "write_page", lambda *arguments: None)


@pytest.fixture(scope="session")
def plan_of(data, checkpoint):
    """A plan of quick jobs. A key of the grid takes the place of the setting."""

    def build(grid=None, settings=None, **parts):
        quick = {"data": str(data), "model": str(checkpoint), "forget": "ink", "method": "neggrad"}
        quick |= {"shots": 2, "test_per_cell": 3, "validation_per_cell": 1, "layers": 1, "steps": 2}
        quick |= settings or {}
        fixed = {key: value for key, value in quick.items() if key not in (grid or {}) and value is not None}
        return {"settings": fixed, "grid": grid or {}, **parts}

    return build
