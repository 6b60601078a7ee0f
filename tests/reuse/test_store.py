import os
import random
from dataclasses import dataclass

import numpy as np
import pytest

from qforge.reuse.fingerprint import fingerprint
from qforge.reuse.store import Cache, Entry, FolderStore


@dataclass
class Pair:
    first: object
    second: object


def test_values_that_differ_have_different_fingerprints():
    zeros = np.zeros(4, np.int32)
    values = [
        *(None, "None", 0, 0.0, -0.0, False, "0", b"0", "", b"", "\udcff", [], {}, [[]], [[], []], [[[]]]),
        *(["ab", "c"], ["a", "bc"], [[1], 2], [[1, 2]], {1: 2}, {2: 1}, Pair(1, 2), Pair(2, 1), {1, 2}),
        *(zeros, zeros.view(np.float32), zeros.reshape(2, 2), zeros[:0], zeros[0, ...], zeros + 1),
        *(np.arange(4).reshape(2, 2), np.arange(4).reshape(2, 2).T),
    ]
    assert len(set(map(fingerprint, values))) == len(values)


def test_equal_values_have_equal_fingerprints():
    array = np.arange(6).reshape(2, 3)
    assert fingerprint(array, {8, 0}) == fingerprint(np.asfortranarray(array), {0, 8})
    with pytest.raises(TypeError):
        fingerprint(object())


def test_an_entry_comes_back_whole_or_not_at_all(tmp_path):
    store, chance = FolderStore(tmp_path), random.Random(0)
    arrays = {
        "__metadata__": np.arange(6.0).reshape(2, 3).T,
        "模型/json": np.array(True),
        "": np.zeros((0, 2)),
    }
    store.save("key", Entry({"scale": 0.1 + 0.2}, arrays))
    found = store.load("key")
    assert fingerprint(found) == fingerprint(Entry({"scale": 0.1 + 0.2}, arrays))
    [file] = tmp_path.iterdir()
    whole = file.read_bytes()
    for place, byte in enumerate(whole):
        flipped = bytes([byte ^ 1 << chance.randrange(8)])
        for damaged in (whole[:place], whole[:place] + flipped + whole[place + 1 :]):
            file.write_bytes(damaged)
            assert store.load("key") is None
    file.with_stem("other").write_bytes(whole)
    assert store.load("other") is None


def test_trimming_drops_the_longest_unused_and_only_its_own(tmp_path):
    a, b, c, d, e = (letter * 64 for letter in "abcde")
    for age, key in enumerate((a, b, c, d)):
        Cache(tmp_path, 2500).save(key, Entry(arrays={"x": np.zeros(1000, np.uint8)}))
        os.utime(tmp_path / f"{key}.entry", (100 + age, 100 + age))
    for name in ("notes.entry", f".{e}.entry.77.partial"):
        (tmp_path / name).write_bytes(bytes(500))
        os.utime(tmp_path / name, (1, 1))
    cache = Cache(tmp_path, 2500)
    cache.load(a)
    cache.trim()
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"{a}.entry", f"{d}.entry", "notes.entry"]
