import pytest

from ovdu.errors import OvduError
from tests.data.trees import CLASSES, DOMAINS, paths, read, rows, write_pictures


def write_list(file, names, line="{} 0\n"):
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(map(line.format, names)), newline="")
    return file


def sides(catalogue):
    return {picture.name: picture.side for picture in catalogue.pictures}


@pytest.mark.parametrize(
    "line",
    ["{} 1\n", "/home/author/PACS/kfold/{} 0\n", "./{}\t3 \r\n\r\n", "{},12\n", "{};1.0;\n", '"{}" 4\n'],
)
def test_list_variants_give_the_catalogue_of_the_folders(tree, line):
    expected = rows(read(tree))
    for domain in DOMAINS:
        write_list(tree / "splits" / f"{domain}.txt", paths(domain, CLASSES), line)
    assert rows(read(tree / "splits")) == expected


@pytest.mark.parametrize("line", ["{} 7\n", "{}\n"])
def test_a_list_names_files_of_any_ending_with_or_without_a_number(tmp_path, line):
    names = ["photo/hot dog/a 1.jpg_large", "photo/hot dog/b.v2.JPG", "photo/hot dog/download"]
    write_list(write_pictures(tmp_path, names) / "photo_test.txt", names, line)
    assert sides(read(tmp_path)) == dict.fromkeys(names, "test")


def test_pacs_tests_on_crossval_because_its_test_list_holds_everything(tmp_path, warned):
    root = write_pictures(tmp_path / "pacs" / "images", paths("sketch", "dog", count=3)).parent
    first, second, third = paths("sketch", "dog", count=3)
    write_list(root / "splits" / "sketch_train_kfold.txt", [first, second])
    write_list(root / "splits" / "sketch_crossval_kfold.txt", [third])
    write_list(root / "splits" / "sketch_test_kfold.txt", [first, second, third])
    assert sides(read(root)) == {first: "train", second: "train", third: "test"}
    assert not warned


def test_a_picture_listed_on_both_sides_is_never_tested_on(tree, warned):
    first, second = paths("photo", "dog")
    write_list(tree / "photo_train.txt", [first])
    write_list(tree / "photo_test.txt", [first, second])
    assert sides(read(tree)) == {first: "train", second: "test"}
    assert first in warned[0]


@pytest.mark.parametrize("listed", ["Real World", "Real_World", "RealWorld", "Real", "real"])
def test_office_home_lists_find_the_folder_however_they_spell_it(tmp_path, listed):
    write_pictures(tmp_path, ["Real World/Alarm_Clock/1.jpg"])
    catalogue = read(write_list(tmp_path / "list.txt", [f"{listed}/alarm clock/1.jpg"]))
    assert rows(catalogue) == [("Real World/Alarm_Clock/1.jpg", "Real World", "Alarm_Clock", None)]


def test_missing_pictures_and_stray_lines_are_reported(tree, warned):
    file = tree / "all.txt"
    file.write_text("My list\nphoto\\dog\\00.png 0\nphoto/dog/gone.png 0\n")
    catalogue = read(file)
    assert list(sides(catalogue)) == ["photo/dog/00.png"]
    assert [entry.path for entry in catalogue.skipped] == [f"{tree}/photo/dog/gone.png"]
    assert "line 1 'My list'" in warned[0]


def test_two_sets_of_lists_need_a_choice(tree):
    write_list(tree / "splits" / "photo_train.txt", paths("photo", CLASSES))
    write_list(tree / "splits_mini" / "photo_train.txt", paths("photo", "dog"))
    with pytest.raises(OvduError, match="--layout domain/class"):
        read(tree)
    assert read(tree / "splits_mini").classes == ("dog",)
    assert read(tree, layout="domain/class").domains == DOMAINS


def test_lists_without_their_pictures_say_where_to_put_them(tree):
    with pytest.raises(OvduError, match="beside the domain folders"):
        read(write_list(tree / "clipart.txt", paths("clipart", "dog")))


def test_a_list_in_utf16_is_read_and_what_it_passes_over_is_named(tree):
    (tree / "photo_train.txt").write_text("photo/dog/00.png 0\n", encoding="utf-16")
    catalogue = read(tree)
    assert sides(catalogue) == {"photo/dog/00.png": "train"}
    assert [entry.reason for entry in catalogue.skipped] == ["in no list"] * 11


@pytest.mark.parametrize("place", [".", "splits", "photo"])
@pytest.mark.parametrize(
    "levels",
    [(DOMAINS, "images"), (DOMAINS, "at_256"), (DOMAINS, ("train", "test")), (("train", "test"), DOMAINS)],
)
def test_lists_of_deeper_folders_give_what_the_folders_give(tmp_path, levels, place):
    root = write_pictures(tmp_path / "home" / "data", names := paths(*levels, ("cat", "dog")))
    expected = rows(read(root))
    write_list(root / place / "all.txt", names, "/home/author/office/{} 0\n")
    assert rows(read(root / place)) == expected


def test_a_list_of_an_absent_domain_is_not_matched_with_another(tmp_path):
    root = write_pictures(tmp_path / "home" / "data", paths("amazon", "images", CLASSES))
    with pytest.raises(OvduError, match="beside the domain folders"):
        read(write_list(root / "webcam.txt", paths("webcam", "images", CLASSES)))


@pytest.mark.parametrize(
    "lines",
    [
        ["photo/2020/a.png 0", "photo/2020/b.png 1"],
        ["set/images/a.png 0"],
        ["a/arcade/1.png 0", "b/bistro/indoor/1.png 1"],
        ["photo/pets/dog/1.png 0", "sketch/wild/fox/1.png 1"],
    ],
)
def test_lists_whose_folders_do_not_say_the_class_ask_for_a_manifest(tmp_path, lines):
    root = write_pictures(tmp_path / "home" / "data", [line.split()[0] for line in lines])
    with pytest.raises(OvduError, match="Give a manifest"):
        read(write_list(root / "all.txt", lines, "{}\n"))
