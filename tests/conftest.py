import functools
import gc
import os
import pickle
import tempfile
from unittest.mock import patch

import pytest

from ovdu.progress import recorded_warnings
from tests import once

# Before torch is imported: on tiny models its threads spend more time waiting than working.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # nor is a tiny checkpoint worth a pool of threads
# Importing torch and transformers makes a million objects, and the collector would scan them again and again.
gc.set_threshold(100_000)

_SLOWEST_FILES = "test_real_model.py", "test_real_clip.py", "test_gpu_check.py", "test_faults.py"


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # the workers inherit the variable
        builds = tempfile.TemporaryDirectory(prefix="ovdu-tests-")
        config.add_cleanup(builds.cleanup)
        os.environ[once.VARIABLE] = builds.name


def pytest_runtest_setup():
    """Hide what has survived so far from later collections, such as the two in every export of a checkpoint.
    Each would otherwise take about a second."""
    gc.collect()
    gc.freeze()


def pytest_collection_modifyitems(items):
    """The slowest files come first, or one worker would run one of them alone at the end."""
    rank = {name: place for place, name in enumerate(_SLOWEST_FILES)}
    items.sort(key=lambda item: rank.get(item.path.name, len(rank)))


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["OVDU_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _built_in_pictures_drawn_once():
    """They take ten seconds to draw, so the workers share them."""
    from ovdu.data import builtin

    generate = builtin._generate

    def shared(*arguments):
        def write(folder):
            (folder / "samples").write_bytes(pickle.dumps(generate(*arguments)))

        return pickle.loads((once.built_once(arguments, write) / "samples").read_bytes())

    with patch.object(builtin, "_generate", shared):
        yield


@pytest.fixture(scope="module")
def few_built_in_pictures():
    """For the rest of the file, a fit gets 32 built-in pictures in place of 208, still of every kind.
    Of the 75 held-out ones there are 16, the fewest that a run needs.

    Do not use it in a file that asks for a shared run, which other files would then get in this form.
    """
    from ovdu.data import builtin

    generate, kinds, groups = builtin._generate, list(builtin.KINDS), builtin.FOR_FITTING

    def fewer(kind, assets, count):
        if kind == kinds[0] and assets in groups:
            return generate(kind, assets, 2)  # the blank token is tuned on these, and so stays the usual one
        own_kinds = kinds[groups.index(assets) :: len(groups)] if assets in groups else kinds[:16]
        return generate(kind, assets, 1) if kind in own_kinds else []

    def clear():
        builtin.fitting_groups.cache_clear()
        builtin.held_out_pictures.cache_clear()

    with patch.object(builtin, "_generate", fewer):
        clear()
        yield
    clear()


@pytest.fixture
def few_served_pictures(monkeypatch):
    """The audit's `serving` check runs two pictures of each side in each of its forms, and fits no probe."""
    monkeypatch.setattr("ovdu.evaluation.audit.serving._MOST_FORGET", 2)
    monkeypatch.setattr("ovdu.evaluation.audit.serving._MOST_RETAINED", 2)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OVDU_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def warned():
    with recorded_warnings() as messages:
        yield messages


@pytest.fixture(scope="module")
def style_words():
    """The tiny text towers know no styles. Here a domain's word points along the axis that `tiny` taught for
    it, and other words fit no picture."""
    import torch

    from ovdu.domain import vocabulary
    from tests.tiny import DOMAINS

    def embeddings(model, phrases):
        axes = 0.1 * torch.eye(model.text.width)
        return torch.stack(
            [
                axes[2 + DOMAINS.index(each)] if each in DOMAINS else axes[12 + len(each) % 4] - axes[0]
                for each in phrases
            ]
        )

    with patch.object(vocabulary, "phrase_embeddings", embeddings):
        yield


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """3 domains, 4 classes and 16 pictures a cell. Copy it before changing it."""
    from tests.tiny import write_data

    return write_data(tmp_path_factory.mktemp("tiny") / "data")


@pytest.fixture(scope="session")
def checkpoint_of(tmp_path_factory):
    """The folder of a tiny model of any of `tiny.KINDS`."""
    from tests.tiny import write_model

    return functools.cache(lambda kind: write_model(kind, tmp_path_factory.mktemp("models") / kind))


@pytest.fixture(scope="session")
def checkpoint(checkpoint_of):
    return checkpoint_of("siglip")


@pytest.fixture(scope="session")
def model_of(checkpoint_of):
    import ovdu

    return functools.cache(lambda kind: ovdu.load_model(checkpoint_of(kind), device="cpu"))


@pytest.fixture(scope="session")
def model(model_of):
    return model_of("siglip")


@pytest.fixture(scope="session")
def deep_checkpoint_of(tmp_path_factory):
    """The same kinds, deep and wide enough for a token gate."""
    from tests.tiny import DEEP, write_model

    return functools.cache(lambda kind: write_model(kind, tmp_path_factory.mktemp("deep") / kind, DEEP))


@pytest.fixture(scope="session")
def deep_model_of(deep_checkpoint_of):
    import ovdu

    return functools.cache(lambda kind: ovdu.load_model(deep_checkpoint_of(kind), device="cpu"))


@pytest.fixture(scope="session")
def deep_model(deep_model_of):
    return deep_model_of("siglip")


@pytest.fixture(scope="session")
def gate_run_of(data, deep_checkpoint_of, tmp_path_factory):
    """A gate on `ink`, in a model of any kind. Copy its folder before changing it."""
    import ovdu

    @functools.cache
    def gated(kind, **settings):
        out, model = tmp_path_factory.mktemp("runs") / "gate", deep_checkpoint_of(kind)
        split = {"shots": 6, "seen_fraction": 1, "test_per_cell": 10, "validation_per_cell": 0}
        return ovdu.unlearn(data, forget="ink", out=out, model=model, method="gate", **split, **settings)

    return gated


@pytest.fixture(scope="session")
def gate_run(gate_run_of):
    return gate_run_of("siglip")


@pytest.fixture(scope="session")
def job(data):
    """Forgetting `ink` with two seen classes and four shots: its `train`, `validation` and `split`."""
    from ovdu.commands.job import prepare_job

    return prepare_job({"data": data, "forget": "ink", "method": "tms", "shots": 4, "test_per_cell": 8})


@pytest.fixture(scope="session")
def run(data, model, tmp_path_factory):
    """A finished run of that job. Copy its folder before changing it."""
    import ovdu
    from tests.tiny import TMS

    out = tmp_path_factory.mktemp("runs") / "run"
    recipe = TMS | {"steps": 64, "learning_rate": 1e-3}
    return ovdu.unlearn(data, forget="ink", out=out, model=model, shots=4, test_per_cell=8, **recipe)


@pytest.fixture
def cli():
    """Run the command line in this process. The result has `exit_code`, `stdout` and `stderr`."""
    from typer.testing import CliRunner

    from ovdu.cli.app import app

    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
