"""Data in the shapes that public sets have: read rightly, or refused with a flag that works."""

import datasets
import numpy as np
import pytest
from PIL import Image

import ovdu
from ovdu.commands.job import prepare_job
from ovdu.config import parse_names
from ovdu.data.pictures import decode
from ovdu.names import as_words
from tests.data.trees import read, saved


def write(root, *names):
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (number, 0, 0)).save(root / name, "PNG")
    return root


def tree(root, pattern, **levels):
    names = [pattern]
    for key, values in levels.items():
        names = [name.replace(f"<{key}>", value) for name in names for value in values.split()]
    return write(root, *(f"{name}/1.png" for name in names))


def test_a_union_beside_the_splits_is_left_out(tmp_path):
    found = ovdu.inspect_data(
        tree(tmp_path, "<d>/<s>/<c>", d="a b", s="train crossval test full", c="cat dog")
    )
    assert (found.classes, found.by_side) == (("cat", "dog"), {"train": 4, "validation": 4, "test": 4})
    assert ["/full/" in each.path for each in found.skipped] == [True] * 4


def test_another_folder_beside_the_splits_stops_with_a_layout_that_works(tmp_path):
    tree(tmp_path, "<d>/<s>/<c>", d="a b", s="train test extra", c="cat dog")
    with pytest.raises(ovdu.OvduError, match=r"extra .* --layout domain/split/class"):
        ovdu.inspect_data(tmp_path)
    assert ovdu.inspect_data(tmp_path, layout="domain/split/class").by_side == {"train": 4, "test": 4}


@pytest.mark.parametrize("sides", ["seg_train seg_test", "train2017 test2017", "TrainSet TestSet"])
def test_sides_are_found_inside_longer_names(sides, tmp_path):
    found = ovdu.inspect_data(tree(tmp_path, "<s>/<d>/<c>", s=sides, d="a b", c="cat train"))
    assert (found.domains, found.classes, found.by_side) == (
        ("a", "b"),
        ("cat", "train"),
        {"train": 4, "test": 4},
    )


@pytest.mark.parametrize("shards", ["00000 00001", "shard-0 shard-1", "2019 2020"])
def test_folders_that_count_are_no_classes(shards, tmp_path, checkpoint):
    found = ovdu.inspect_data(tree(tmp_path, "<d>/<s>", d="photo sketch", s=shards))
    assert (found.domains, found.classes) == (("photo", "sketch"), ())
    with pytest.raises(ovdu.OvduError, match="numbers or dates"):
        ovdu.evaluate(checkpoint, tmp_path)


def test_a_layout_describes_any_depth(tmp_path):
    tree(tmp_path, "<d>/<g>/<c>", d="a b", g="pets wild", c="cat dog")
    with pytest.raises(ovdu.OvduError, match=r"--layout 'domain/\*/class'"):
        ovdu.inspect_data(tmp_path)
    assert ovdu.inspect_data(tmp_path, layout="domain/*/class").counts["a"] == {"cat": 2, "dog": 2}
    assert ovdu.inspect_data(tmp_path, layout="*/domain/class").domains == ("pets", "wild")


@pytest.mark.parametrize(
    ("names", "doubt"),
    [
        ("a/arcade/1 a/attic/1 b/barn/1 b/bistro/indoor/1", "first letters"),
        ("A/anna A/arne B/bert", "first letters"),
        ("photo/0f/0f1 photo/c3/c31 sketch/0f/0f2 sketch/c3/c32", "first letters"),
        ("images/1 images/2", "kind of file"),
        ("JPEGImages/1 masks/1", "kind of file"),
        ("2020-01/1 2020-02/1", "numbers or dates"),
        ("animals/cat/1 animals/dog/1 plants/oak/1", "only other folders"),
        ("arcade/1 bistro/indoor/1 bistro/outdoor/1", "only other folders"),
    ],
)
def test_folders_that_may_be_no_classes_are_asked_about(names, doubt, tmp_path):
    write(tmp_path, *(f"{name}.png" for name in names.split()))
    with pytest.raises(ovdu.OvduError, match=f"{doubt}.*--layout.*manifest"):
        read(tmp_path, class_folders=True)


def test_the_question_shows_a_whole_path_whose_levels_a_layout_can_name(tmp_path):
    tree(tmp_path, "places/<s>/<c>", s="train val", c="a/arcade a/attic b/barn")
    with pytest.raises(ovdu.OvduError, match="name each level of places/train/a/arcade as"):
        read(tmp_path, class_folders=True)
    assert read(tmp_path, layout="*/split/*/class").classes == ("arcade", "attic", "barn")
    assert "--layout" in ovdu.inspect_data(tmp_path).warnings[0]


def test_one_class_is_never_scored(tmp_path, checkpoint):
    with pytest.raises(ovdu.OvduError, match="one class, 'dog'"):
        ovdu.evaluate(checkpoint, write(tmp_path, "dog/1.png", "dog/2.png"))


@pytest.mark.parametrize("column", ["key", "file_name"])
def test_shards_in_archives_are_named_as_the_cause_and_read_once_unpacked(column, tmp_path):
    datasets.Dataset.from_dict({column: ["00000/1.png"]}).to_parquet(tmp_path / "00000.parquet")
    (tmp_path / "00000.tar").write_bytes(bytes(1024))
    with pytest.raises(ovdu.OvduError, match=r"archives.*00000\.tar"):
        ovdu.inspect_data(tmp_path)
    assert ovdu.inspect_data(write(tmp_path, "00000/1.png")).images == 1


def test_a_numeric_split_stops_with_two_flags_that_work(tmp_path):
    write(tmp_path, *(f"{n}.png" for n in range(6)))
    (manifest := tmp_path / "m.csv").write_text(
        "path,split\n" + "".join(f"{n}.png,{n % 3}\n" for n in range(6))
    )
    with pytest.raises(ovdu.OvduError, match=r"--column sides=0:train,1:val,2:test.*--column split=none"):
        ovdu.inspect_data(manifest)
    assert ovdu.inspect_data(manifest, columns={"sides": "0:train,1:test,2:test"}).by_side == {
        "train": 2,
        "test": 4,
    }
    assert ovdu.inspect_data(manifest, columns={"split": "none"}).by_side == {}


def test_no_training_picture_comes_from_the_test_side(data, tmp_path):
    rows = (f"{path},{path.parts[-3]},{path.parts[-2]},test\n" for path in data.rglob("*.png"))
    (manifest := tmp_path / "m.csv").write_text("path,domain,class,split\n" + "".join(rows))
    with pytest.raises(ovdu.OvduError, match="--column split=none"):
        prepare_job({"data": manifest, "forget": "ink"})
    assert prepare_job({"data": manifest, "forget": "ink", "columns": {"split": "none"}}).split.train


def test_each_parquet_subset_keeps_its_own_label_names(tmp_path):
    for shade, (subset, names) in enumerate({"photo": ["cat", "dog"], "sketch": ["dog", "horse"]}.items()):
        images = [
            {"bytes": saved(Image.new("L", (4, 4), 9 * shade + n), "PNG"), "path": None} for n in (0, 1)
        ]
        features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=names))
        (tmp_path / subset).mkdir()
        table = datasets.Dataset.from_dict({"image": images, "label": [0, 1]}, features=features)
        table.to_parquet(tmp_path / subset / "train-00000-of-00001.parquet")
    assert ovdu.inspect_data(tmp_path).counts == {
        "photo": {"cat": 1, "dog": 1, "horse": 0},
        "sketch": {"cat": 0, "dog": 1, "horse": 1},
    }


@pytest.mark.parametrize(
    "wanted",
    [
        {"AnnualCrop": "annual crop", "TVStand": "tv stand", "iPod": "ipod", "747_jet": "747 jet"},
        {"001.Grey_Heron": "grey heron", "n02085620-Chihuahua": "chihuahua"},
        {"AnnualCrop": "annual crop", "001.Grey_Heron": "grey heron"},
    ],
)
def test_class_names_read_as_words(wanted):
    assert as_words(wanted) == wanted


def test_two_classes_with_one_prompt_are_named(tmp_path):
    found = ovdu.inspect_data(tree(tmp_path, "<c>", c="01.crane 02.crane 03.dog"), layout="class")
    assert "01.crane = 02.crane ('crane')" in found.warnings[0]


@pytest.mark.parametrize(
    ("present", "options", "competing"),
    [(200, {}, 200), (10, {}, 1000), (10, {"imagenet_classes": "present"}, 10)],
)
def test_how_many_of_imagenets_classes_compete(present, options, competing, tmp_path):
    from timm.data import ImageNetInfo

    tree(tmp_path, "<c>", c=" ".join(ImageNetInfo("imagenet-1k").label_names()[:present]))
    assert len(ovdu.inspect_data(tmp_path, **options).classes) == competing


@pytest.mark.parametrize(
    "text", ["bars, dots, hot dog", "bars;dots;hot dog\n;;\n", '"bars",\n"dots",\n\n"hot dog",']
)
def test_a_file_of_labels_gives_them_however_it_is_typed(text, tmp_path):
    (tmp_path / "labels.txt").write_text(text)
    assert parse_names(f"@{tmp_path / 'labels.txt'}") == ("bars", "dots", "hot dog")


def test_two_spellings_do_not_split_a_labels_score(model, data):
    picture = data / "ink" / "bars" / "000.png"
    assert ovdu.predict(model, picture, labels="bars,Bars,dots") == ovdu.predict(
        model, picture, labels="bars,dots"
    )


@pytest.mark.parametrize(
    ("white", "kind"),
    [(255, np.int32), (1023, np.uint16), (4095, np.uint16), (65535, np.int32), (4095, np.float32)],
)
def test_deep_greyscale_reads_alike_at_any_depth(white, kind):
    levels = np.arange(256).reshape(16, 16)
    found = np.asarray(decode(saved(Image.fromarray((levels * white / 255).round().astype(kind)), "TIFF")))
    assert np.array_equal(found[..., 0], levels)


@pytest.mark.parametrize(("size", "message"), [((20000, 1), "200 to 1"), ((9000, 9000), "64 megapixels")])
def test_a_picture_that_would_fill_the_memory_is_refused(size, message):
    with pytest.raises(ovdu.OvduError, match=message):
        decode(saved(Image.new("1", size), "PNG"))


def test_a_huge_jpeg_is_decoded_at_a_fraction_of_its_size():
    image = decode(saved(Image.new("L", (10000, 8000), 128), "JPEG"))
    assert (image.size, image.getpixel((0, 0))) == ((2500, 2000), (128, 128, 128))
