import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovdu.config import SplitSettings
from ovdu.data.split import draw_split, draw_test
from ovdu.errors import OvduError
from tests.data.trees import DOMAINS, in_memory, paths, picture_bytes

LETTERS = tuple("abcdefg")
quick = settings(max_examples=25, derandomize=True, deadline=None, database=None)
seeds = st.integers(0, 1000)


def draw(catalogue, **values):
    return draw_split(
        catalogue, SplitSettings(**{"forget": "sketch", "shots": 2, "test_per_cell": 3, **values})
    )


def names(samples, prefix=""):
    return [sample.name for sample in samples if sample.name.startswith(prefix)]


def sizes(split, prefix=""):
    return tuple(len(names(role, prefix)) for role in (split.train, split.validation, split.test))


def shuffled(items, seed):
    items = list(items)
    random.Random(seed).shuffle(items)
    return items


def test_the_draw_is_the_documented_one():
    split = draw(in_memory(paths(DOMAINS, LETTERS, count=12)), seed=5, forget="SKETCH")
    assert (split.forget, split.seen) == (("sketch",), tuple(sorted(shuffled(LETTERS, "5/classes")[:4])))
    cell = f"photo/{split.seen[0]}"
    order = shuffled(paths(cell, count=12), f"5/{cell}")
    assert names(split.train, cell) == order[:2]
    assert names(split.validation, cell) == order[2:6]
    assert names(split.test, cell) == order[::-1][:3]


@pytest.mark.parametrize(
    ("classes", "fraction", "seen"),
    [(7, 0.25, 2), (7, 0.5, 4), (7, 0.75, 5), (7, 1, 7), (5, 0.5, 3), (25, 0.58, 15), (2, None, 2)],
)
def test_the_seen_count_rounds_half_up(classes, fraction, seen):
    catalogue = in_memory(paths(DOMAINS, [f"c{index}" for index in range(classes)]))
    assert len(draw(catalogue, shots=1, seen_fraction=fraction).seen) == seen


@quick
@given(seeds, st.integers(3, 10), st.sampled_from([3, "all"]))
def test_a_larger_fraction_adds_classes_and_keeps_the_test(seed, count, per_cell):
    catalogue = in_memory(paths(DOMAINS, LETTERS[:4], count=count))
    small, large = (draw(catalogue, seed=seed, seen_fraction=f, test_per_cell=per_cell) for f in (0.5, 1))
    assert set(small.train) < set(large.train)
    assert small.test == large.test


@quick
@given(seeds, st.sampled_from([3, "all"]))
def test_copies_never_reach_two_roles_and_unseen_classes_never_change_training(seed, per_cell):
    seen, unseen = paths(DOMAINS, ("a", "b"), count=12), paths(DOMAINS, ("c", "d"), count=12)
    generator = random.Random(seed)

    def spoil(some):
        pool = [b"", *map(picture_bytes, seen)]
        return {name: generator.choice(pool) for name in generator.sample(some, len(some) // 3)}

    content = spoil(seen)
    first, second = (
        draw(in_memory(seen + rest, content=content | spoil(rest)), seen="a,b", test_per_cell=per_cell)
        for rest in (unseen, unseen[5:])
    )
    assert (first.train, first.validation) == (second.train, second.validation)
    hashes = [sample.sha256 for sample in first.train + first.validation + first.test]
    assert len(hashes) == len(set(hashes))
    assert {sample.label for sample in first.train + first.validation} == {"a", "b"}


def test_only_drawn_pictures_are_read_and_a_bad_one_is_replaced_by_the_next(warned):
    order = shuffled(paths("photo/a", count=30), "0/photo/a")
    catalogue = in_memory(paths(DOMAINS, LETTERS[:3], count=30), content={order[0]: b"broken"})
    split = draw(catalogue, seen="a,b")
    assert names(split.train, "photo/a") == order[1:3]
    assert [entry.path for entry in split.skipped] == order[:1]
    assert order[0] in warned[0]
    assert sum(picture.file.reads > 0 for picture in catalogue.pictures) == sum(sizes(split)) + 1


@pytest.mark.parametrize(
    ("count", "per_cell", "expected"),
    [(1, 3, (1, 0, 0)), (4, 3, (2, 0, 2)), (6, 3, (2, 1, 3)), (20, "all", (2, 4, 14)), (5, "all", (2, 1, 2))],
)
def test_a_cell_serves_shots_then_test_then_validation(count, per_cell, expected):
    catalogue = in_memory(paths(DOMAINS, "a", count=9) + paths(DOMAINS, "b", count=count))
    assert sizes(draw(catalogue, test_per_cell=per_cell), "photo/b") == expected


def test_gaps_and_small_cells_are_reported_and_do_not_stop_the_run(warned):
    draw(in_memory(paths(DOMAINS, ("a", "b"), count=9) + paths("photo", "c", count=4)), seen="a,b")
    assert warned == [
        "Classes absent from a domain (1): sketch/c.",
        "Cells with fewer than 3 test pictures (1): photo/c has 2.",
    ]


@pytest.mark.parametrize(
    ("present", "expected"),
    [
        (("train", "validation", "test"), ("train", "validation", "test")),
        (("train", "test"), ("train", "train", "test")),
        (("train", "validation"), ("train", "train", "validation")),
        (("train",), ("train", "train", "train")),
    ],
)
def test_official_sides_decide_the_roles(present, expected):
    split = draw(in_memory(paths(DOMAINS, ("a", "b"), present, count=9)))
    for role, side in zip((split.train, split.validation, split.test), expected, strict=True):
        assert {sample.picture.side for sample in role} == {side}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"forget": "skech"}, "Did you mean 'sketch'"),
        ({"forget": ""}, "--forget. The data has: photo, sketch"),
        ({"forget": "photo,sketch"}, "every domain"),
        ({"seen": "a,zebra"}, "Unknown class 'zebra'"),
        ({"seen": "a,A"}, "Name more with --seen"),
        ({"seen_fraction": 0.1}, "Raise --seen-fraction"),
        ({"seen": "a,b", "seen_fraction": 0.5}, "only one"),
        ({"shots": 4}, "lower --shots"),
    ],
)
def test_an_impossible_split_gets_the_remedy(values, message):
    with pytest.raises(OvduError, match=message):
        draw(in_memory(paths(DOMAINS, LETTERS, count=4)), **values)


def test_a_forget_domain_without_the_seen_classes_is_refused():
    with pytest.raises(OvduError, match="sketch has none to train on"):
        draw(in_memory(paths("photo", LETTERS, count=4) + paths("sketch", "c", count=4)), seen="a,b")


def test_without_classes_a_domain_is_capped_and_spread_across_its_folders():
    photos = paths("photo", "large", count=90) + paths("photo", ("small", "tiny"), count=5)
    split = draw(in_memory(photos + paths("sketch", "all", count=10), classes=False), max_per_domain=20)
    assert (sizes(split, "photo"), sizes(split, "sketch"), split.seen) == ((12, 0, 8), (6, 0, 4), ())
    assert len(names(split.train + split.test, "photo/large")) == 10


def test_without_classes_official_sides_hold():
    split = draw(in_memory(paths(DOMAINS, "x", ("train", "test"), count=9), classes=False), max_per_domain=10)
    assert [sample.picture.side for sample in split.train + split.test] == ["train"] * 12 + ["test"] * 8


def test_a_test_alone_is_a_runs_test():
    catalogue = in_memory(paths(DOMAINS, LETTERS[:3], ("train", "test"), count=5))
    assert draw_test(catalogue, per_cell=3, seed=2) == (list(draw(catalogue, seed=2).test), [])


def test_a_limit_is_spread_evenly_across_cells():
    catalogue = in_memory(paths("photo", ("a", "b"), count=20) + paths("photo", "c", count=2))
    samples, _ = draw_test(catalogue, per_cell="all", limit=13)
    assert sorted(Counter(sample.label for sample in samples).values()) == [2, 5, 6]
