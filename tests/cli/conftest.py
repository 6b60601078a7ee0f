import sys
from types import SimpleNamespace

import pytest

import qforge.pipeline


@pytest.fixture
def pipeline(monkeypatch, tmp_path):
    """Stands in for the pipeline and keeps the configs that reach it, in an empty working directory."""
    built, checked = [], []
    stand_in = SimpleNamespace(
        built=built,
        checked=checked,
        build=lambda config, warnings: built.append(config),
        check=checked.append,
    )
    monkeypatch.setitem(sys.modules, "qforge.pipeline.stages", stand_in)
    monkeypatch.setattr(qforge.pipeline, "stages", stand_in, raising=False)
    monkeypatch.chdir(tmp_path)
    return stand_in
