"""The benchmarks are too slow to run here, but a renamed function must not break them unnoticed."""

import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAMS = sorted(
    path.relative_to(ROOT)
    for pattern in ("experiments/*.py", "experiments/*/__main__.py", "scripts/*.py")
    for path in ROOT.glob(pattern)
    if '__name__ == "__main__"' in path.read_text(encoding="utf-8")
)


@pytest.mark.parametrize("program", PROGRAMS, ids=str)
def test_a_program_finds_all_that_it_imports(program):
    assert any(map(callable, runpy.run_path(str(ROOT / program)).values()))
