import pytest

from qforge.config.rockchip import RockchipConfig
from qforge.targets.rockchip.toolkit import find_toolkit

_TOOLKIT = find_toolkit(RockchipConfig())  # now, before the tests get a cache of their own


@pytest.fixture(scope="session")
def toolkit_python():
    if _TOOLKIT is None:
        pytest.skip("rknn-toolkit2 is not installed; run `make test-rockchip`")
    return _TOOLKIT.program
