import os
from pathlib import Path

import pytest

from qforge.core import events


@pytest.fixture
def heard():
    """The notes, warnings and curves that the code under test emits."""
    recorder = events.Recorder()
    with events.listening(recorder):
        yield recorder


@pytest.fixture
def test_data():
    """The folder of third-party files (`corpus/`, `spec/`, `data/`) that cannot be shipped with us."""
    folder = os.environ.get("QFORGE_TEST_DATA")
    if not folder:
        pytest.skip("set QFORGE_TEST_DATA to the folder of vendor files and ImageNet samples")
    return Path(folder)


@pytest.fixture(autouse=True, scope="session")
def session_cache(tmp_path_factory):
    """For fixtures that outlive a test. The user's own cache is never touched."""
    os.environ["QFORGE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """Every test starts cold, so that a stage which it has patched does run."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("QFORGE_CACHE", str(folder))
    return folder


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
