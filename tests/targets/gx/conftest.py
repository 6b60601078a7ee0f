import pytest

from qforge.config.gx import GxConfig
from qforge.targets.gx.compiler import find_compiler

_COMPILER = find_compiler(GxConfig())  # now, before the tests get a cache of their own


@pytest.fixture(scope="session")
def gxnpuc():
    if _COMPILER is None:
        pytest.skip("gxnpuc is not installed; run `make gx-toolchain`")
    return _COMPILER.program
