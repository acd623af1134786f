import os
import stat

import numpy as np
import pytest

from meshattn.matching import cache
from meshattn.matching.cache import cache_folder, cached


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHATTN_CACHE", str(tmp_path))


def fetch(key, value):
    return cached(key, lambda: {"x": np.full(1000, value)})["x"][0]


def test_a_key_is_computed_once():
    assert [fetch("a/../b", 1), fetch("a/../b", 2), fetch("c", 3)] == [1, 1, 3]


def test_the_folder_is_private():
    fetch("a", 1)
    assert stat.S_IMODE(cache_folder().stat().st_mode) == 0o700


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda data: data[:-30], lambda data: data[:4000] + b"\xff" + data[4001:]]
)
def test_a_damaged_entry_is_rebuilt(damage):
    fetch("a", 1)
    (entry,) = cache_folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [fetch("a", 2), fetch("a", 3)] == [2, 2]


def test_an_unwritable_cache_only_warns():
    cache_folder().touch()
    with pytest.warns(UserWarning, match="set MESHATTN_CACHE"):
        assert fetch("a", 1) == 1


def test_the_least_recently_used_entry_goes_first(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "SIZE_LIMIT", 20_000)
    (tmp_path / "mine.npz").write_bytes(bytes(30_000))
    for key in "ab":
        fetch(key, 1)
        for entry in cache_folder().iterdir():
            os.utime(entry, (0, entry.stat().st_mtime - 10))
    fetch("a", 2)
    fetch("c", 1)
    assert [fetch(key, 2) for key in "acb"] == [1, 1, 2]
    assert (tmp_path / "mine.npz").exists()
