from dataclasses import fields, replace

import numpy as np
import pytest

from qforge.config.schema import BuildConfig, QuantConfig
from qforge.lowering import lower
from qforge.lowering.cost import durations, workload_of
from qforge.lowering.hardware import CostConstants, Hardware
from qforge.lowering.schedule import schedule
from qforge.lowering.timeline import estimate_latency
from qforge.runtime.instructions import Instruction, Memory, Region
from qforge.targets import select_target
from scripts.architectures import ARCHITECTURES
from scripts.architectures.builder import Builder, made_up_plan
from scripts.fit_cost_model import FITTED_CHIPS, PRIOR, Timing, fit, left_out_errors, published_timings
from tests.analysis.builds import small_cnn, strict_json

# With one MAC, element or byte a second, a duration is a count.
COUNTING = Hardware(
    "Counting", 1, 1 << 20, 1, 1, 1, channel_block=4, constants=CostConstants(instruction_us=0)
)


def region(*shape, dtype=np.uint8, memory=Memory.CHIP):
    return Region.dense(memory, 0, shape, np.dtype(dtype))


def duration(instruction, **constants):
    hardware = replace(COUNTING, constants=replace(COUNTING.constants, **constants))
    return durations(workload_of([instruction], hardware), hardware).item()


def conv(inputs, outputs, kernel=1, groups=1, dtype=np.uint8):
    x, weight = (
        region(1, inputs, kernel, kernel, dtype=dtype),
        region(outputs, inputs // groups, kernel, kernel),
    )
    result = region(1, outputs, 1, 1, dtype=np.int32)
    return Instruction("matrix0", "conv", (x, region(), weight, region()), result, {"groups": groups}, 0)


def test_channels_are_rounded_up_to_whole_blocks():
    assert duration(conv(8, 8)) == duration(conv(5, 8)) == duration(conv(8, 5)) == pytest.approx(8 * 8)
    assert duration(conv(3, 4, kernel=3)) == pytest.approx(4 * 3 * 12)  # three rows of nine
    assert duration(conv(8, 8, groups=4)) == pytest.approx(4 * 4 * 4)


def test_each_result_costs_extra_and_wide_inputs_take_two_passes():
    assert duration(conv(8, 8), result_macs=2, matrix_efficiency=0.5) == 2 * 8 * (8 + 2)
    assert duration(conv(8, 8, dtype=np.uint16), result_macs=2) == 2 * 8 * (8 + 2)


def test_a_depthwise_layer_has_its_own_rate():
    assert duration(conv(8, 8, 3, groups=8), depthwise_efficiency=0.25, matrix_efficiency=9) == 8 * 9 * 4


@pytest.mark.parametrize(("source", "expected"), [(np.uint8, 6), (np.uint16, 12), (np.float32, 24)])
def test_the_vector_engine_goes_by_its_narrowest_stream(source, expected):
    reads = region(6, dtype=source), region()
    assert duration(Instruction("vector0", "map", reads, region(6, dtype=np.float32), {}, 0)) == expected


def test_only_activations_are_discounted_and_never_beyond_a_bandwidth_limit():
    def load(memory, limit=0.0):
        return Instruction("transfer", "copy", (region(8, memory=memory),), region(8), {}, 0, None, 8, limit)

    assert duration(load(Memory.WEIGHTS), activation_traffic=0.25) == 8
    assert duration(load(Memory.ARENA), activation_traffic=0.25) == 2
    assert duration(load(Memory.ARENA, limit=0.5), activation_traffic=0.25) == 16


def stack(width=64, size=40, kernel=3, group=1, layers=2):
    builder = Builder(size, depth=width)
    x = builder.image
    for _ in range(layers):
        x = builder.conv(x, width, kernel, group=group)
    return builder.model([x])


def latency(model, chip="AX650", mode="NPU1", **quant):
    scheme = select_target(BuildConfig(target_hardware=chip, npu_mode=mode)).scheme
    return scheme.latency_ms(model, made_up_plan(model, scheme, QuantConfig(**quant)))


@pytest.mark.parametrize("chip", ["AX650", "AX620E", "M57", "AX615"])
def test_more_work_takes_longer(chip):
    usual = latency(stack(), chip)
    for larger in (stack(width=96), stack(size=56), stack(kernel=5), stack(layers=3)):
        assert latency(larger, chip) > usual
    assert latency(stack(), chip, activation_bits=16) > usual
    assert latency(stack(256, 20), chip) > latency(stack(256, 20, group=256), chip)


@pytest.mark.parametrize(("chip", "modes"), [("AX650", (1, 2, 3)), ("AX620E", (1, 2))])
def test_more_cores_take_less_time(chip, modes):
    times = [latency(stack(size=96), chip, f"NPU{mode}") for mode in modes]
    assert times == sorted(set(times), reverse=True) and times[-1] > times[0] / len(modes)


def test_a_budget_is_judged_under_the_compiler_settings():
    model, config = stack(), BuildConfig(target_hardware="AX650")
    config.compiler.static_batch_sizes = [4, 8]
    scheme = select_target(config).scheme
    assert 1.5 < scheme.latency_ms(model, made_up_plan(model, scheme)) / latency(model) < 4


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_has_its_published_size(name):
    architecture = ARCHITECTURES[name]
    architecture.layers(builder := Builder(architecture.size))
    assert builder.parameters / 1e6 == pytest.approx(architecture.mega_parameters, rel=0.02)
    assert builder.macs / 1e9 == pytest.approx(architecture.giga_macs, rel=0.01)


@pytest.mark.parametrize("chip", FITTED_CHIPS)
def test_the_stored_constants_match_the_boards(chip):
    """If this fails after a change to the scheduler, run python -m scripts.fit_cost_model."""
    timings = published_timings(chip, ("MobileNetV2", "SqueezeNet 1.0", "ResNet18", "ResNet50"))
    errors = [abs(timing.error(timing.hardware.constants)) for timing in timings]
    assert np.median(errors) < 0.15 and max(errors) < 0.3
    assert len(fields(CostConstants)) <= 8


@pytest.fixture(scope="module")
def invented_timings():
    """Of a chip with known constants."""
    target = select_target(BuildConfig(target_hardware="AX650"))
    truth = replace(PRIOR, matrix_efficiency=0.5, call_us=90)
    hardware, timings = replace(target.hardware, constants=truth), []
    for width in (16, 32, 64, 128, 192, 256):
        model = stack(width)
        program = lower(model, made_up_plan(model, target.scheme))
        board_ms = estimate_latency(schedule(program, hardware), hardware)
        timings.append(Timing.of(str(width), board_ms, program, target.hardware))
    return timings


def test_the_fit_finds_known_constants(invented_timings):
    found = fit(invented_timings)
    assert (found.matrix_efficiency, found.call_us) == pytest.approx((0.5, 90), rel=0.1)


def test_a_left_out_timing_has_no_say_in_its_own_estimate(invented_timings):
    *others, last = invented_timings
    honest, doubled = (left_out_errors([*others, replace(last, board_ms=last.board_ms * n)]) for n in (1, 2))
    assert doubled[-1] + 1 == pytest.approx((honest[-1] + 1) / 2)


def test_trying_a_plan_warns_nobody(heard):
    builder = Builder(1, depth=2_000_000)  # one sum's operands are larger than the chip's memory
    model = builder.model([builder.conv(builder.image, 1)])
    target = select_target(BuildConfig(target_hardware="AX620E"))
    plan = made_up_plan(model, target.scheme)
    estimate = target.scheme.latency_ms(model, plan)
    assert heard.warnings == []
    assert estimate == estimate_latency(schedule(lower(model, plan), target.hardware), target.hardware)
    assert heard.warnings


def test_the_choice_of_precision_budgets_the_latency_that_the_build_reports(tmp_path):
    small_cnn(tmp_path).build(target_hardware="AX650", quant__enable_auto=True, quant__auto__max_latency_ms=1)
    metrics = strict_json(tmp_path / "out/metrics.json")
    assert 0 < metrics["auto"]["latency_ms"] == pytest.approx(metrics["latency_ms"])
