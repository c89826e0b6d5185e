import shutil

from PIL import Image

from ovdu.data.demo import write_demo_pictures
from ovdu.data.inspection import inspect_data


def test_inspection_finds_gaps_copies_and_unreadable_files(tree):
    shutil.rmtree(tree / "sketch" / "train")
    shutil.copy(tree / "photo/dog/00.png", tree / "sketch/dog/copy.png")
    (tree / "photo/dog/01.png").write_bytes(b"")
    Image.open(tree / "photo/train/00.png").save(tree / "photo/train/01.png")

    found = inspect_data(tree)

    assert found.counts == {
        "photo": {"alarm_clock": 2, "dog": 1, "train": 2},
        "sketch": {"alarm_clock": 2, "dog": 3, "train": 0},
    }
    assert (found.images, found.by_domain) == (10, {"photo": 5, "sketch": 5})
    assert found.gaps == (("sketch", "train"),)
    assert found.duplicates == (("photo/dog/00.png", "sketch/dog/copy.png"),)
    assert found.near_copies == (("photo/train/00.png", "photo/train/01.png"),)
    assert found.model_dump(mode="json")["skipped"] == [
        {"path": f"{tree}/photo/dog/01.png", "reason": "empty file"}
    ]


def test_the_demo_has_distinct_pictures_with_both_styles_on_one_side(tmp_path):
    write_demo_pictures(tmp_path)
    found = inspect_data(tmp_path)
    assert (found.domains, len(found.classes)) == (("colour", "line_drawing"), 10)
    assert (found.by_side, found.duplicates, found.skipped) == ({"train": 80, "test": 200}, (), ())
    assert all(len({name.split("/")[0] for name in group}) == 1 for group in found.near_copies)
    colour, lines = ({f.relative_to(tmp_path / d) for f in (tmp_path / d).rglob("*")} for d in found.domains)
    assert colour == lines
