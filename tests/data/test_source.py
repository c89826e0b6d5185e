import subprocess
import sys

import pytest

from ovdu.data.source import Source
from ovdu.errors import OvduError
from tests.data.trees import DOMAINS, paths, read, write_pictures


def test_a_source_keeps_absolute_paths_and_survives_json(tree, monkeypatch):
    monkeypatch.chdir(tree.parent)
    source = Source.of("data", class_names="names.txt", layout=None)
    assert (source.location, source.class_names) == (str(tree), str(tree.parent / "names.txt"))
    assert Source.model_validate_json(source.model_dump_json()) == source
    assert Source.of(None, domains={"a": "data"}) == Source.of({"a": tree})
    assert Source.of("flwrlabs/pacs").location == "flwrlabs/pacs"


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (None, {}, "No pictures were given. Give DATA"),
        ("data", {"domains": {"a": "data"}}, "either DATA or --domain"),
        ({"Art": "data/photo", "art": "data/sketch"}, {}, "a name of its own"),
        ({"art": "absent"}, {}, "no folder at"),
        ("data", {"layout": "classes"}, "domain/class"),
        ("data", {"columns": {"clas": "x"}}, "Did you mean 'class'"),
        ("pcas", {}, "Did you mean 'pacs'"),
        ("data/absent", {}, "no file or folder at data/absent"),
        ("mini-domainnet", {}, "domainnet/splits_mini"),
    ],
)
def test_a_wrong_source_gets_the_remedy(tree, monkeypatch, data, options, message):
    monkeypatch.chdir(tree.parent)
    with pytest.raises(OvduError, match=message):
        read(data, **options)


def test_mini_domainnet_is_read_from_its_usual_place(tmp_path, monkeypatch):
    root = write_pictures(tmp_path / "domainnet", paths(DOMAINS, "dog"))
    (root / "splits_mini").mkdir()
    (root / "splits_mini" / "sketch_test.txt").write_text("sketch/dog/01.png 0\n")
    monkeypatch.chdir(tmp_path)
    assert [(p.name, p.side) for p in read("Mini-DomainNet").pictures] == [("sketch/dog/01.png", "test")]


def test_reading_data_imports_no_heavy_library():
    code = (
        "import sys, ovdu.data.inspection, ovdu.data.split; "
        "assert not {'torch', 'datasets'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
