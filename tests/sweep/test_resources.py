import threading

import pytest

from qforge.core import events
from qforge.sweep import resources
from qforge.sweep.resources import VISIBLE_GPUS, Share, share_among


@pytest.fixture(autouse=True)
def eight_cores_and_two_gpus(monkeypatch):
    monkeypatch.setattr(resources, "count_cores", lambda: 8)
    monkeypatch.setattr(resources, "count_gpus", lambda: 2)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv(VISIBLE_GPUS, raising=False)


def test_the_cores_are_divided_unless_the_user_chose(monkeypatch):
    assert [share_among(workers).threads for workers in (1, 2, 3, 20)] == [None, 4, 2, 1]
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert share_among(2).threads == 3


@pytest.mark.parametrize(("visible", "gpus"), [(None, ["0", "1"]), ("5, GPU-a/1,-1,7", ["5", "GPU-a/1"])])
def test_trials_get_different_visible_gpus(monkeypatch, visible, gpus):
    if visible:
        monkeypatch.setenv(VISIBLE_GPUS, visible)
    share = share_among(2)
    with share.environment("cuda") as first, share.environment("cuda") as second:
        assert [first[VISIBLE_GPUS], second[VISIBLE_GPUS]] == gpus
        with share.environment("cuda:1") as chosen:
            assert chosen[VISIBLE_GPUS] == ",".join(gpus)


def test_a_trial_waits_for_a_gpu():
    share, waiting, got = share_among(3), threading.Event(), []
    sink = events.Sink()
    sink.note = lambda message: waiting.set()

    def third():
        with events.listening(sink), share.environment("cuda") as environment:
            got.append(environment[VISIBLE_GPUS])

    thread = threading.Thread(target=third)
    with share.environment("cuda"):
        with share.environment("cuda"):
            thread.start()
            assert waiting.wait(60)
            assert got == []
        thread.join(60)
    assert got == ["1"]


def test_no_gpu_is_named_on_the_cpu_or_under_a_scheduler():
    with share_among(1).environment("cpu") as on_cpu, Share().environment("cuda") as scheduled:
        assert on_cpu == scheduled == {}
