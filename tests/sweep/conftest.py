from pathlib import Path

import pytest

from qforge.cli import main
from qforge.sweep import worker
from tests.sweep import stand_in


@pytest.fixture(autouse=True)
def empty_folder(monkeypatch, tmp_path):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))


@pytest.fixture
def sweep(monkeypatch):
    """Runs `qforge -m` into `out`, with the stand-in for a build."""
    monkeypatch.setattr("qforge.cli.sweep.start_build", stand_in.build)
    return lambda *arguments: main(["-m", "output_dir=out", *arguments])


@pytest.fixture
def no_worker(monkeypatch):
    monkeypatch.setattr(worker, "run", lambda task, environment, cwd: task())
