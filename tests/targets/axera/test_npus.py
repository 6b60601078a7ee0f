import pytest

from qforge.config.schema import BuildConfig, NPUMode
from qforge.config.validation import NPU_MODES
from qforge.core.errors import UserError
from qforge.lowering.hardware import NOMINAL
from qforge.targets import select_target
from qforge.targets.axera.chips import CHIPS
from qforge.targets.axera.npus import NPUS


def hardware(chip, mode="NPU1"):
    return select_target(BuildConfig(target_hardware=chip, npu_mode=NPUMode(mode))).hardware


def test_each_chip_has_the_modes_that_a_config_may_name():
    assert {name: tuple(NPUS[name].modes) for name in CHIPS} == {name: NPU_MODES[name] for name in CHIPS}


def test_npu_mode_sets_the_cores_or_the_share_of_one():
    assert [hardware("AX650", mode).cores for mode in ("NPU1", "NPU2", "NPU3")] == [1, 2, 3]
    half, full = hardware("AX620E"), hardware("AX620E", "NPU2")
    assert (half.cores, 2 * half.memory_bytes, 2 * half.mac_rate) == (
        full.cores,
        full.memory_bytes,
        full.mac_rate,
    )


def test_a_mode_that_the_chip_lacks_is_refused():
    with pytest.raises(UserError, match="M57 has no NPU3"):
        hardware("M57", "NPU3")


def test_the_generic_target_is_nominal():
    assert hardware("GENERIC") is NOMINAL
