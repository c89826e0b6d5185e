from pathlib import PurePosixPath

import datasets
import pytest

from ovdu.config import SplitSettings
from ovdu.data.split import draw_split
from ovdu.errors import OvduError
from tests.data.trees import CLASSES, DOMAINS, paths, picture_bytes, read, write_pictures


@pytest.fixture(autouse=True)
def _private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))


def table(names, *, indices=False, file_names=True):
    files = list(map(PurePosixPath, names))
    dataset = datasets.Dataset.from_dict(
        {
            "image": [
                {"bytes": picture_bytes(str(f)), "path": f.name if file_names else None} for f in files
            ],
            "domain": [file.parts[0] for file in files],
            "label": [file.parts[1] for file in files],
        }
    ).cast_column("image", datasets.Image())
    return dataset.class_encode_column("domain").class_encode_column("label") if indices else dataset


def test_every_format_gives_the_same_split(tmp_path):
    names = paths(DOMAINS, CLASSES, count=8)
    root = write_pictures(tmp_path / "data", names)
    shuffled = names[::-1]
    (root / "m.csv").write_text(
        "path,domain,class\n" + "".join(f"{n},{','.join(n.split('/')[:2])}\n" for n in shuffled)
    )
    (tmp_path / "all.txt").write_text("".join(f"{name} 0\n" for name in shuffled))
    table(shuffled).to_parquet(tmp_path / "strings [1].parquet")
    table(shuffled, indices=True).to_parquet(tmp_path / "indices" / "data" / "train-00000-of-00001.parquet")
    table(names, file_names=False).save_to_disk(tmp_path / "saved")

    def drawn(source):
        split = draw_split(read(tmp_path / source), SplitSettings(forget="sketch", shots=2, test_per_cell=3))
        roles = (split.train, split.validation, split.test)
        return split.class_names, [[(s.domain, s.label, s.sha256) for s in role] for role in roles]

    for source in ("data/m.csv", "all.txt", "strings [1].parquet", "indices", "saved"):
        assert drawn(source) == drawn("data"), source


def test_file_names_give_sides_and_loading_prints_nothing(tmp_path, capfd):
    table(paths("photo", "dog")).to_parquet(tmp_path / "data" / "train-00000-of-00001.parquet")
    table(paths("photo", "cat")).to_parquet(tmp_path / "data" / "test-00000-of-00001.parquet")
    capfd.readouterr()
    assert {(p.label, p.side) for p in read(tmp_path).pictures} == {("dog", "train"), ("cat", "test")}
    assert capfd.readouterr() == ("", "")


def test_cifar_columns_are_understood_and_crab_is_corrected(tmp_path):
    dataset = table(paths("photo", ("apple", "cra")), indices=True)
    names = {"image": "img", "label": "fine_label", "domain": "coarse_label"}
    dataset.rename_columns(names).to_parquet(tmp_path / "cifar.parquet")
    catalogue = read(tmp_path / "cifar.parquet")
    assert (catalogue.domains, catalogue.classes) == (("cifar",), ("apple", "crab"))


def test_a_benchmark_name_loads_its_hub_set_unless_a_local_path_has_that_name(tmp_path, monkeypatch):
    hub = {"flwrlabs/office-home": {"train": table(paths(DOMAINS, "dog"))}}
    monkeypatch.setattr(datasets, "load_dataset", hub.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert read("Office_Home").classes == read("flwrlabs/office-home").classes == ("dog",)
    with pytest.raises(OvduError, match="Cannot load the data set someone/else"):
        read("someone/else")
    write_pictures(tmp_path / "office-home", paths(DOMAINS, CLASSES))
    assert read("office-home").classes == CLASSES


def test_a_damaged_parquet_file_is_named(tmp_path):
    (tmp_path / "cut.parquet").write_bytes(b"PAR1")
    with pytest.raises(OvduError, match=r"Cannot load the data set .*cut\.parquet"):
        read(tmp_path / "cut.parquet")


@pytest.mark.parametrize("labels", [[[0], [0, 2]], [{"name": "dog"}] * 2, ['["dog"]', "cat"]])
def test_a_list_or_an_object_is_never_made_a_class(labels, tmp_path):
    table(paths(["photo"], ["dog"])).remove_columns("label").add_column("label", labels).to_parquet(
        file := tmp_path / "tagged.parquet"
    )
    with pytest.raises(OvduError, match="is a list or an object"):
        read(file)
    assert len(read(file, columns={"class": "none"}).pictures) == 2


def test_a_sound_table_is_not_blamed_for_an_unwritable_home(tmp_path, monkeypatch):
    table(paths(DOMAINS, CLASSES)).to_parquet(file := tmp_path / "set.parquet")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", file / "cache")
    with pytest.raises(OvduError, match=r"the system refuses .*HF_HOME moves it\.$"):
        read(file)
