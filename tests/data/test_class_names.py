import sys

import pytest

from ovdu.config import parse_names
from ovdu.errors import OvduError
from tests.data.trees import paths, read, write_pictures


def names_from(tree, text):
    (tree / "names.csv").write_text(text, encoding="utf-8", newline="")
    return read(tree, class_names=tree / "names.csv").class_names


@pytest.mark.parametrize(
    "text",
    [
        "alarm_clock,clock, with bells\n",
        "\ufeffAlarm Clock\tclock, with bells\r\n\r\n",
        'class;name\n"alarm_clock";"clock, with bells";\n;;\n',
        'My names\nID,Name,Class,Checked\n0,"clock, with bells",alarm_clock,yes\n,,,\n',
        "alarm_clock,clock,\u00a0with  bells\n",
        "# nicer names\nalarm_clock = clock, with bells\n",
    ],
)
def test_a_file_renames_the_classes_that_it_lists(tree, text):
    assert names_from(tree, text) == {"alarm_clock": "clock, with bells", "dog": "dog", "train": "train"}


def test_a_table_row_with_an_unquoted_comma_is_refused(tree):
    with pytest.raises(OvduError, match="put quotes round"):
        names_from(tree, "class,name\nalarm_clock,clock, with bells\n")


def test_a_line_that_names_no_class_is_reported(tree, warned):
    assert names_from(tree, "dog,puppy\ntrian,locomotive\n")["dog"] == "puppy"
    assert "trian" in warned[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cat\ndog\n", "names none"),
        ("dog,a\ndog,b\n", "both"),
        ("dog,puppy,yes\ntrain,engine,no\n", "three columns"),
    ],
)
def test_a_faulty_file_is_refused(tree, text, message):
    with pytest.raises(OvduError, match=message):
        names_from(tree, text)


def test_numbered_classes_ask_for_names(tmp_path, warned):
    write_pictures(tmp_path, paths(("photo", "sketch"), ("0", "1")))
    assert names_from(tmp_path, "0 dog\n1 hot dog\n") == {"0": "dog", "1": "hot dog"}
    assert not warned
    read(tmp_path)
    assert "--class-names" in warned[0]


def test_class_numbers_that_pandas_made_floats_are_named_too(tree, warned):
    (tree / "m.csv").write_text("path,class\nphoto/dog/00.png,0.0\nphoto/train/00.png,1.0\n")
    (tree / "names.txt").write_text("0 dog\n1 train\n")
    assert list(read(tree / "m.csv", class_names=tree / "names.txt").class_names.values()) == ["dog", "train"]
    read(tree / "m.csv")
    assert "by a number" in warned[0]


def test_a_json_list_of_labels_is_not_taken_for_names_with_brackets(tmp_path):
    (tmp_path / "labels.json").write_text('["dog", "cat"]')
    with pytest.raises(OvduError, match="holds JSON"):
        parse_names(f"@{tmp_path / 'labels.json'}")


def test_a_few_wnid_folders_are_scored_over_all_of_imagenet(tmp_path):
    catalogue = read(write_pictures(tmp_path, paths("val", ("n01443537", "n15075141"))), forget=["x"])
    assert len(catalogue.classes) == 1000
    assert [catalogue.class_names[p.label] for p in catalogue.pictures[::2]] == ["goldfish", "toilet paper"]


def test_imagenet_names_without_their_library_name_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "open_clip", None)
    with pytest.raises(OvduError, match=r"pip install .*\[open-clip\]"):
        read(write_pictures(tmp_path, paths(("n01443537", "n15075141"))))
