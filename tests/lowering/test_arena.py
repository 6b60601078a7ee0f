import itertools
import random

import pytest

from qforge.lowering.arena import peak_live_bytes, plan_arena


def random_buffers(rng, count):
    firsts = [rng.randrange(count) for _ in range(count)]
    return {
        f"t{index}": (rng.randrange(5000), first, first + rng.choice([0, 1, 1, 2, 9]))
        for index, first in enumerate(firsts)
    }


def network_buffers(rng, steps):
    """A chain whose tensors shrink with depth, with expansions and skip connections."""
    buffers = {}
    for step in range(steps):
        size = (1 << 20 >> (5 * step // steps)) * rng.choice([1, 1, 2, 4, 6])
        buffers[step] = (size, step, step + rng.choice([1, 1, 1, 3, 4]))
    return buffers


@pytest.mark.parametrize("seed", range(30))
def test_buffers_alive_together_never_overlap(seed):
    rng = random.Random(seed)
    buffers, alignment = random_buffers(rng, rng.randrange(1, 40)), rng.choice([1, 8, 64])
    offsets, total = plan_arena(buffers, alignment)

    assert total >= peak_live_bytes(buffers, alignment)
    for name, (size, _, _) in buffers.items():
        assert offsets[name] % alignment == 0
        assert 0 <= offsets[name] <= total - size
    for a, b in itertools.combinations(buffers, 2):
        (a_size, a_first, a_last), (b_size, b_first, b_last) = buffers[a], buffers[b]
        if a_first <= b_last and b_first <= a_last and a_size and b_size:
            assert offsets[a] + a_size <= offsets[b] or offsets[b] + b_size <= offsets[a]


@pytest.mark.parametrize("seed", range(10))
def test_the_arena_of_a_network_is_near_the_peak_of_live_bytes(seed):
    buffers = network_buffers(random.Random(seed), 80)
    assert plan_arena(buffers, 64)[1] <= 1.1 * peak_live_bytes(buffers)


def test_the_last_use_is_inclusive():
    assert plan_arena({"a": (10, 0, 1), "b": (10, 1, 2)}, 16)[1] == 32
    assert plan_arena({"a": (10, 0, 1), "b": (10, 2, 3)}, 16) == ({"a": 0, "b": 0}, 16)
    assert peak_live_bytes({"a": (10, 0, 1), "b": (7, 1, 2), "c": (12, 2, 2)}) == 19


def test_no_buffers_need_no_memory():
    assert plan_arena({}, 64) == ({}, 0)
