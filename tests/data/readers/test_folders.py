import unicodedata

import pytest

from ovdu.errors import OvduError
from tests.data.trees import CLASSES, DOMAINS, paths, read, rows, write_pictures

SIDES = ("train", "test")


def test_domains_and_classes_come_from_folder_names(tree):
    catalogue = read(tree)
    assert (catalogue.domains, catalogue.classes) == (DOMAINS, CLASSES)
    assert catalogue.class_names["alarm_clock"] == "alarm clock"
    assert rows(catalogue) == [(name, *name.split("/")[:2], None) for name in paths(DOMAINS, CLASSES)]


def test_wrapper_folders_change_nothing(tree, tmp_path):
    assert rows(read(tmp_path, forget=["sketch"])) == rows(read(tree))


def test_a_level_shared_by_every_domain_is_stepped_over(tmp_path):
    assert read(write_pictures(tmp_path, paths(DOMAINS, "images", CLASSES))).classes == CLASSES


@pytest.mark.parametrize(
    "levels",
    [
        (SIDES, DOMAINS, CLASSES),
        (DOMAINS, SIDES, CLASSES),
        (DOMAINS, CLASSES, SIDES),
        ("archive", SIDES, "images", DOMAINS, CLASSES),
    ],
)
def test_a_train_and_test_level_gives_sides_although_train_is_also_a_class(tmp_path, levels):
    catalogue = read(write_pictures(tmp_path, paths(*levels, count=1)), forget=["sketch"])
    found = sorted((p.domain, p.label, p.side) for p in catalogue.pictures)
    assert found == sorted((d, c, s) for d in DOMAINS for c in CLASSES for s in SIDES)


def test_a_domain_whose_only_class_is_train_keeps_it(tmp_path):
    catalogue = read(write_pictures(tmp_path, paths("photo", CLASSES) + paths("sketch", "train")))
    assert {(p.label, p.side) for p in catalogue.pictures if p.domain == "sketch"} == {("train", None)}


def test_spellings_of_one_class_are_merged(tmp_path):
    names = paths("photo", ("Alarm Clock", "dog"), count=3) + paths("sketch", ("alarm_clock", "DOG"))
    assert read(write_pictures(tmp_path, names)).classes == ("Alarm Clock", "dog")


def test_clutter_is_ignored_and_misplaced_pictures_are_named(tree):
    hidden = ["photo/dog/._00.png", "photo/.ipynb_checkpoints/a.png", "__MACOSX/photo/dog/a.png"]
    decomposed = unicodedata.normalize("NFD", "photo/dog/é.JPG")
    write_pictures(tree, [*hidden, decomposed, "cover.png"])

    catalogue = read(tree)

    assert {p.name for p in catalogue.pictures} == {*paths(DOMAINS, CLASSES), "photo/dog/é.JPG"}
    assert [entry.path for entry in catalogue.skipped] == [f"{tree}/cover.png"]


def test_names_that_differ_only_in_unicode_form_stay_two_pictures(tmp_path):
    write_pictures(tmp_path, ["\u00e9.png", "e\u0301.png"])
    assert len(set(read({"all": tmp_path}).pictures)) == len(list(tmp_path.iterdir()))


def test_two_levels_are_domains_or_classes_as_the_command_needs(tmp_path, warned):
    root = write_pictures(tmp_path / "pets", paths(("cat", "dog")))
    assert rows(read(root, forget=["cat"]))[0] == ("cat/00.png", "cat", None, None)
    assert rows(read(root, class_folders=True))[0] == ("cat/00.png", "pets", "cat", None)
    assert read(root, layout="class").classes == ("cat", "dog")
    assert not warned
    assert read(root).domains == ("cat", "dog")
    assert "--layout" in warned[0]


def test_the_number_of_folders_never_decides_between_domains_and_classes(tmp_path, warned):
    names = tuple("abcdefghijkl")
    root = write_pictures(tmp_path, paths([f"{name}-thing" for name in names]))
    assert (len(read(root).domains), len(read(root, layout="class").classes)) == (len(names), len(names))
    assert "--layout class" in warned[0]


def test_subfolders_that_no_domains_share_are_not_classes(tmp_path, warned):
    names = paths("photo", ("2019", "holiday")) + paths("sketch", ("scans", "tablet"))
    catalogue = read(write_pictures(tmp_path, names), forget=["sketch"])
    assert (catalogue.domains, catalogue.classes, len(catalogue.pictures)) == (DOMAINS, (), 8)
    assert "--layout domain" in warned[0]


@pytest.mark.parametrize(
    ("names", "layout", "classes"),
    [
        (paths(CLASSES, DOMAINS), "class/domain", CLASSES),
        (paths("photo", ("a", "b", "misc")) + paths("sketch", ("c", "d", "misc")), "domain", ()),
        (paths(DOMAINS, "images"), "domain", ()),
    ],
    ids=["forget name at the class level", "few shared subfolders", "one subfolder"],
)
def test_an_ambiguous_tree_names_the_option_that_settles_it(tmp_path, names, layout, classes):
    write_pictures(tmp_path, names)
    with pytest.raises(OvduError, match=f"--layout {layout} ?"):
        read(tmp_path, forget=["sketch"])
    catalogue = read(tmp_path, forget=["sketch"], layout=layout)
    assert (catalogue.domains, catalogue.classes) == (DOMAINS, classes)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["#recycle/a.png"], "holds no pictures"),
        (["a.png"], "--domain NAME=FOLDER"),
        (paths((*SIDES, "extra"), DOMAINS, CLASSES), "look like a split"),
    ],
)
def test_a_tree_that_cannot_be_read_says_why(tmp_path, names, message):
    with pytest.raises(OvduError, match=message):
        read(write_pictures(tmp_path, names))


def test_domain_folders_are_read_to_any_depth_without_classes(tree):
    catalogue = read({"keep": tree / "photo", "drop": tree / "sketch" / "dog"})
    assert (catalogue.domains, catalogue.classes, len(catalogue.pictures)) == (("drop", "keep"), (), 8)
    assert rows(catalogue)[-1] == ("keep/train/01.png", "keep", None, None)
    with pytest.raises(OvduError, match="also part of 'keep'"):
        read({"keep": tree, "drop": tree / "sketch"})
