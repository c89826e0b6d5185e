import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import ovdu
from ovdu.cache import Cache, content_key, shared_cache
from tests.forking import CONTEXT

ENTRY_BYTES = 4000


def entry(number):
    return {"values": torch.full((ENTRY_BYTES // 4,), float(number))}


def test_an_entry_is_computed_once_and_comes_back_as_it_was(tmp_path):
    stored = {"turned": torch.arange(6.0).view(2, 3).T, "row": torch.eye(3)[1]}
    Cache(tmp_path, 10**6).remember(content_key("a"), lambda: stored)
    found = Cache(tmp_path, 10**6).remember(content_key("a"), lambda: pytest.fail("computed twice"))
    torch.testing.assert_close(found, stored, rtol=0, atol=0)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"\x01", lambda data: data + b"\0"],
    ids=["empty", "truncated", "changed", "longer"],
)
def test_a_damaged_entry_is_recomputed(tmp_path, damage):
    cache, key = Cache(tmp_path, 10**6), content_key("a")
    cache.put(key, entry(1))
    (file,) = tmp_path.glob("*/*")
    file.write_bytes(damage(file.read_bytes()))
    assert cache.remember(key, lambda: entry(2))["values"][0] == 2
    assert cache.get(key)["values"][0] == 2


def test_an_entry_under_another_key_is_not_believed(tmp_path):
    cache = Cache(tmp_path, 10**6)
    for number in range(2):
        cache.put(content_key(number), entry(number))
    first, second = tmp_path.glob("*/*")
    second.write_bytes(first.read_bytes())
    assert cache.get(second.stem) is None


def test_the_folder_stays_within_its_bound_and_loses_the_least_recently_used_first(tmp_path):
    cache = Cache(tmp_path, 10 * ENTRY_BYTES)
    for number in range(30):
        cache.put(content_key(number), entry(number))
        os.utime(next(tmp_path.glob(f"*/{content_key(number)}*")), (number, number))
        assert cache.get(content_key(0))
        assert cache.usage().bytes <= 10 * ENTRY_BYTES
    assert cache.get(content_key(29))
    assert cache.get(content_key(1)) is None


def test_an_entry_over_the_bound_evicts_nothing(tmp_path):
    cache = Cache(tmp_path, 2 * ENTRY_BYTES)
    cache.put(content_key("small"), entry(1))
    cache.put(content_key("large"), {"values": torch.zeros(ENTRY_BYTES)})
    assert cache.get(content_key("small"))
    assert cache.get(content_key("large")) is None


def test_clearing_spares_other_files(empty_cache):
    shared_cache().put(content_key("a"), entry(1))
    own = next(empty_cache.iterdir()) / "notes.txt"
    own.write_text("mine")
    assert ovdu.cache_usage().entries == 1
    assert ovdu.cache_usage(clear=True).entries == 0
    assert own.exists()


def test_a_cache_that_is_off_keeps_nothing(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OVDU_CACHE", "Off")
    shared_cache().put(content_key("a"), entry(1))
    assert shared_cache().get(content_key("a")) is None
    assert ovdu.cache_usage().folder is None
    assert not list(tmp_path.iterdir())


def test_a_cache_that_cannot_be_written_warns_and_stops_nothing(tmp_path, warned):
    (tmp_path / "file").touch()
    cache = Cache(tmp_path / "file", 10**6)
    assert cache.remember(content_key("a"), lambda: entry(1))["values"][0] == 1
    assert "OVDU_CACHE" in warned[0]


@pytest.mark.parametrize("gigabytes", ["0", "-1", "ten", "nan", "inf"])
def test_a_bound_that_is_no_positive_number_is_refused(monkeypatch, gigabytes):
    monkeypatch.setenv("OVDU_CACHE_GB", gigabytes)
    with pytest.raises(ovdu.OvduError, match="OVDU_CACHE_GB"):
        shared_cache()


def _count_wrong_entries(folder):
    cache = Cache(folder, 8 * ENTRY_BYTES)
    numbers = [step % 5 if step % 2 else step for step in range(200)]
    found = (cache.remember(content_key(n), lambda n=n: entry(n))["values"] for n in numbers)
    return sum(not values.equal(entry(n)["values"]) for n, values in zip(numbers, found, strict=True))


def test_processes_that_write_and_evict_at_once_read_only_right_entries(tmp_path):
    with ProcessPoolExecutor(2, CONTEXT) as pool:
        assert list(pool.map(_count_wrong_entries, [tmp_path] * 4)) == [0] * 4
    assert 0 < Cache(tmp_path, 0).usage().bytes <= 9 * ENTRY_BYTES
