import codecs

import pytest

import ovdu
from ovdu.methods import MethodSettings
from ovdu.methods.registry import find_method

SOURCE = """
from __future__ import annotations

from ovdu.methods import Edit, MethodSettings

class Scaling(MethodSettings):
    factor: float = 1

def scale(model, train, validation, settings: Scaling):
    name = model.tower.pool.mlp.down.weight
    return Edit({name: settings.factor * model.weights[name]}, {"classes": train.classes})

if __name__ == "__main__":
    raise RuntimeError
"""
HEAD = "def scale(model, train, validation, settings"


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "my: method.py"
    path.write_text(SOURCE)
    return path


@pytest.fixture
def unlearn(data, model, tmp_path):
    options = {"forget": "ink", "model": model, "shots": 2, "test_per_cell": 2, "out": tmp_path / "run"}
    return lambda **settings: ovdu.unlearn(data, **options, **settings)


def test_built_in_names_forgive_their_spelling():
    assert find_method(" NegGrad_Fisher ").name == "neggrad-fisher"
    with pytest.raises(ovdu.OvduError, match=r"Did you mean 'semu'.*FILE\.py:NAME"):
        find_method("seemu")


def test_a_method_in_a_file_runs_with_its_own_settings(file, unlearn, model, monkeypatch):
    monkeypatch.chdir(file.parent)
    run = unlearn(method=f"{file.name}:scale", factor="2")
    name = model.tower.pool.mlp.down.weight
    assert ovdu.load_model(run).weights[name].equal(2 * model.weights[name])
    assert run.settings.method == f"{file}:scale"
    assert run.method_settings == {"factor": 2}
    assert run.method_sha256 == find_method(f"{file}:scale").source_sha256
    assert run.diagnostics == {"classes": list(run.seen_classes)}


def test_an_edit_is_seen_at_once_and_the_way_of_saving_is_not_one(file):
    first = find_method(f"{file}:scale")
    file.write_bytes(codecs.BOM_UTF8 + SOURCE.replace("\n", "\r\n").encode())
    assert find_method(f"{file}:scale").source_sha256 == first.source_sha256
    file.write_text(SOURCE.replace("= 1", "= 3"))
    second = find_method(f"{file}:scale")
    assert second.source_sha256 != first.source_sha256
    assert (first.settings().factor, second.settings().factor) == (1, 3)


def test_a_function_needs_no_settings_and_may_have_optional_arguments():
    assert find_method(lambda model, train, validation, settings, extra=1: None).settings is MethodSettings


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def scale(:", "Cannot import .*SyntaxError.*line 1"),
        ("import no_such_package", "Cannot import .*no_such_package"),
        ("raise SystemExit(0)", "Cannot import .*SystemExit"),
        ("", "Unknown function .*none"),
        ("def scales(): ...", "Did you mean 'scales'"),
        ("scale = 3", "Unknown function"),
        ("scale = dict", "signature"),
        ("def scale(model, settings): ...", "must take four arguments"),
        ("def scale(model, train, validation, *, settings): ...", "must take four arguments"),
        (f"{HEAD}: dict): ...", "subclass of ovdu.methods.MethodSettings"),
        (f"{HEAD}: 'Missing'): ...", "Missing"),
    ],
)
def test_a_bad_file_is_explained(source, message, file):
    file.write_text(source)
    with pytest.raises(ovdu.OvduError, match=message):
        find_method(f"{file}:scale")


def test_a_file_that_is_missing_unnamed_or_not_utf8_is_explained(file):
    file.write_text(f"# Café\n{SOURCE}", "latin-1")
    for method, message in (
        (f"{file}:scale", "Save it as UTF-8"),
        (f"{file.with_name('other.py')}:scale", "Cannot read"),
        (str(file), r"FILE\.py:NAME"),
    ):
        with pytest.raises(ovdu.OvduError, match=message):
            find_method(method)


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        (SOURCE, {"facter": 2}, "Did you mean 'factor'"),
        (SOURCE, {"factor": "big"}, "Invalid value 'big' for 'factor'"),
        (SOURCE.replace("factor", "seed"), {}, "declares 'seed'"),
        (f"{HEAD}): return {{}}", {}, "returned dict. It must return an Edit"),
        (SOURCE.replace("{name:", "{'other':"), {}, "no such tensor"),
        (SOURCE.replace("train.classes", "object()"), {}, "plain JSON values"),
    ],
    ids=["unknown", "invalid", "clash", "no edit", "foreign tensor", "diagnostics"],
)
def test_a_faulty_method_or_setting_leaves_no_run(source, settings, message, file, unlearn, tmp_path):
    file.write_text(source)
    with pytest.raises(ovdu.OvduError, match=message):
        unlearn(method=f"{file}:scale", **settings)
    assert not (tmp_path / "run").exists()
