from types import SimpleNamespace

import pytest
import torch

from qforge.core.errors import UserError
from qforge.engine.cache import Encoding, Storage
from tests.engine.pretend_gpu import ELSEWHERE, second_device
from tests.graphs import CPU

VALUES = torch.arange(6 * 3 * 4 * 5.0).view(6, 1, 4, 5, 3).movedim(-1, 2)  # channels last
SIZE = VALUES.numel() * 4


def filled(storage, values=VALUES, encoding=None):
    values = values.to(storage.device)
    cache = storage.new_cache(len(values), values[:4], encoding)
    cache[0:4], cache[4:6] = values[:4], values[4:]
    return cache


def place_of(cache):
    if not isinstance(cache._rows, torch.Tensor):
        return "disk"
    return "host" if cache._rows.device == CPU else "device"


@pytest.fixture
def two_tiers(tmp_path):
    """Room for two caches on the device and two on the host."""
    with second_device() as device:
        storage = Storage(device, 2 * SIZE, tmp_path)
        storage._room = {device: 2 * SIZE} | storage._room
        yield storage


@pytest.mark.parametrize(("budget", "place"), [(SIZE, "host"), (SIZE - 1, "disk")])
def test_rows_come_back_as_they_went_in(budget, place, tmp_path):
    cache = filled(Storage(CPU, budget, tmp_path))
    assert place_of(cache) == place
    for rows in (slice(1, 5), torch.tensor([5, 0, 0, 3])):
        assert torch.equal(cache[rows], VALUES[rows])
        assert cache[rows][:, 0].is_contiguous(memory_format=torch.channels_last)
    assert not list(tmp_path.iterdir())  # so even a killed build leaves nothing behind


@pytest.mark.parametrize(("bits", "lowest"), [(4, -3), (8, 0), (8, -255), (16, 0), (16, -32768)])
def test_codes_lose_nothing(bits, lowest, tmp_path):
    values = ((torch.arange(2.0**bits) + lowest) * 0.37).expand(6, -1).contiguous()
    cache = filled(Storage(CPU, 0, tmp_path), values, Encoding(0.37, lowest, bits))
    assert torch.equal(cache[0:6], values)


def test_a_full_disk_is_refused_before_writing(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=SIZE - 1))
    with pytest.raises(UserError, match=r"GB free.*work_dir"):
        filled(Storage(CPU, 0, tmp_path))


def test_caches_fill_the_device_then_the_host_then_the_disk_and_give_their_room_back(two_tiers):
    caches = [filled(two_tiers) for _ in range(5)]
    assert list(map(place_of, caches)) == ["device", "device", "host", "host", "disk"]
    rows = torch.tensor([4, 1], device=ELSEWHERE)
    assert all(torch.equal(cache[rows], VALUES.to(ELSEWHERE)[rows]) for cache in caches)
    del caches[0]
    assert place_of(filled(two_tiers)) == "device"


def test_leaving_the_device_keeps_every_value(two_tiers, heard):
    caches = [filled(two_tiers) for _ in range(3)]
    assert two_tiers.leave_device()
    assert sorted(map(place_of, caches)) == ["disk", "host", "host"]
    assert all(torch.equal(cache[0:6].cpu(), VALUES) for cache in caches)
    del caches
    assert place_of(filled(two_tiers)) == "host"
    assert not two_tiers.leave_device()
    assert len(heard.notes) == 1


def test_a_device_that_is_fuller_than_it_said_is_passed_over(two_tiers, monkeypatch):
    empty = torch.empty

    def only_on_the_host(*shape, device=CPU, **options):
        if device != CPU:
            raise torch.OutOfMemoryError
        return empty(*shape, **options)

    monkeypatch.setattr(torch, "empty", only_on_the_host)
    assert place_of(filled(two_tiers)) == "host"
