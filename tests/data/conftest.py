import pytest

from tests.data.trees import CLASSES, DOMAINS, paths, write_pictures


@pytest.fixture
def tree(tmp_path):
    """`<domain>/<class>/` folders, deep enough that a search around them stays inside this test."""
    return write_pictures(tmp_path / "home" / "data", paths(DOMAINS, CLASSES))
