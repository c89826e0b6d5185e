import pytest
from pydantic import TypeAdapter

from ovdu.config import SplitSettings
from ovdu.data.split import SplitRecord, draw_split, holds_split, restore_split
from ovdu.errors import OvduError
from tests.data.trees import CLASSES, DOMAINS, paths, read, write_pictures

STORED = TypeAdapter(SplitRecord)


@pytest.fixture
def split(tree):
    return draw_split(read(tree), SplitSettings(forget="sketch", shots=1))


def test_a_recorded_split_is_restored_from_moved_and_grown_data(tree, split):
    record = STORED.validate_json(STORED.dump_json(split.record()))
    moved = read(write_pictures(tree.rename(tree.with_name("moved")), paths(DOMAINS, CLASSES, count=5)))
    restored = restore_split(record, moved)
    assert holds_split(record, moved)
    assert restored == split
    assert "moved" in restored.test[0].picture.location


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [(lambda file: file.unlink(), "are missing"), (lambda file: file.write_bytes(b"x"), "have changed")],
)
def test_a_lost_or_changed_picture_is_named(tree, split, spoil, problem):
    name = split.test[0].name
    spoil(tree / name)
    assert holds_split(split.record(), read(tree))
    with pytest.raises(OvduError, match=f"1 of the run's 10 pictures {problem}.*{name}"):
        restore_split(split.record(), read(tree))


def test_other_data_does_not_hold_the_split(tmp_path, split):
    other = write_pictures(tmp_path / "other", paths(DOMAINS, ("cat", "dog")))
    assert not holds_split(split.record(), read(other))
