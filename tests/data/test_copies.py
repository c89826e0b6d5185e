import random

import numpy as np
import pytest
from PIL import Image

from ovdu.config import SplitSettings
from ovdu.data.copies import copy_groups
from ovdu.data.pictures import verify
from ovdu.data.split import draw_split
from tests.data.trees import DOMAINS, in_memory, paths, saved
from tests.tiny import draw

EDITS = {
    "": lambda image: saved(image, "PNG"),
    " encoded": lambda image: saved(image, "JPEG", quality=40),
    " shrunk": lambda image: saved(image.resize((48, 48)), "WEBP"),
    " enlarged": lambda image: saved(image.resize((200, 200), Image.Resampling.NEAREST), "JPEG"),
}


def blotches(name):
    return Image.frombytes("RGB", (6, 6), random.Random(name).randbytes(108)).resize((96, 96))


def with_copies(names, **options):
    content = {name + mark: edit(blotches(name)) for name in names for mark, edit in EDITS.items()}
    return in_memory(content, content=content, **options)


def originals(samples):
    return {sample.name.split()[0] for sample in samples}


def test_each_picture_is_in_one_group_with_its_copies():
    samples, _ = verify(with_copies(paths("photo", "dog", count=30)).pictures)
    assert copy_groups(samples) == [index - index % len(EDITS) for index in range(len(samples))]
    assert copy_groups([]) == []


def test_pictures_that_only_resemble_each_other_are_no_copies():
    generator = np.random.default_rng(0)
    images = [draw("ink", "bars", generator) for _ in range(100)]
    images += [Image.new("RGB", (8, 8), (level,) * 3) for level in range(10)]
    images += [blotches("one"), blotches("one").convert("L")]
    content = {f"a/b/{index}": saved(image, "PNG") for index, image in enumerate(images)}
    assert copy_groups(verify(in_memory(content, content=content).pictures)[0]) == list(range(len(images)))


def test_without_classes_copies_go_to_one_side_and_none_is_lost():
    catalogue = with_copies(paths(DOMAINS, "all", count=10), classes=False)
    split = draw_split(catalogue, SplitSettings(forget="sketch"))
    assert not originals(split.train) & originals(split.test)
    assert (len(split.train), len(split.test), split.skipped) == (48, 32, ())


@pytest.mark.parametrize("seed", [0, 1])
def test_with_classes_a_copy_of_an_earlier_role_is_left_out_and_named(seed):
    catalogue = with_copies(paths(DOMAINS, ("cat", "dog"), count=8))
    split = draw_split(catalogue, SplitSettings(forget="sketch", shots=2, seed=seed))
    roles = [originals(role) for role in (split.train, split.validation, split.test)]
    assert sum(map(len, roles)) == len(set.union(*roles))
    assert all(each.reason.startswith("a near copy of") for each in split.skipped)
    assert len(split.pictures) + len(split.skipped) == 4 * (2 + 4 + 20)
