"""Schedules against the untiled integer graph, and what else they promise."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from qforge.config.schema import ScheduleStrategy
from qforge.core import events
from qforge.core.errors import UserError
from qforge.lowering.hardware import CostConstants
from qforge.lowering.schedule import schedule
from qforge.lowering.schedule.boxes import covering_box, extents, viewed_part
from qforge.lowering.schedule.directives import Bundle, Directives, Section
from qforge.lowering.timeline import Timeline, estimate_latency
from qforge.runtime.instructions import Memory, Region
from qforge.runtime.kernels import KERNELS
from tests.lowering.plans import S4, S8, U8, U16, model_of
from tests.lowering.scheduling import assert_exact, chain, lowered, npu, random_model
from tests.lowering.test_agreement import LAYERS, OTHERS

MODELS = LAYERS | OTHERS


def traffic(scheduled):
    return sum(each.ddr_bytes for each in scheduled.work)


@pytest.mark.parametrize("name", MODELS)
def test_every_layer_is_exact_in_small_memories(name):
    program, inputs = lowered(MODELS[name]())
    # Room for a part of the layer only, however wide its steps are.
    computed = sum(np.prod(program.tensors[op.output].shape) for op in program.ops)
    assert_exact(program, inputs, npu(max(1000, int(computed)), cores=1 + len(name) % 3))


def test_those_layers_use_every_primitive():
    assert {op.kind for make in MODELS.values() for op in lowered(make())[0].ops} == set(KERNELS)


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs_are_exact(seed):
    rng = np.random.default_rng(seed)
    model = random_model(rng)
    floats = [value.name for node in model.graph for value in node.outputs if rng.random() < 0.15]
    program, inputs = lowered(model, [U8, S8, U16][seed % 3], floats=floats)
    strategy = list(ScheduleStrategy)[seed // 4 % 2]
    directives = [
        Directives(),
        Directives(Section(fusions=(strategy,))),
        Directives(bundles={node.name: Bundle(0, strategy) for node in model.graph}),
        Directives(bundles={node.name: Bundle(i // 3, strategy) for i, node in enumerate(model.graph)}),
    ][seed % 4]
    hardware = npu(int(rng.integers(2500, 12_000)), cores=int(rng.integers(1, 4)))
    assert_exact(program, inputs, hardware, directives, laggards=None)


@pytest.mark.parametrize("seed", range(50))
def test_a_box_of_a_view_is_found_in_its_covering_box(seed):
    rng = np.random.default_rng(seed)
    factors = rng.choice([1, 2, 3], 5)

    def shape():
        return tuple(
            int(np.prod(part)) for part in np.split(rng.permutation(factors), sorted(rng.integers(0, 6, 2)))
        )

    seen, real = shape(), shape()
    box = tuple(range(*sorted(rng.choice(size + 1, 2, replace=False))) for size in seen)
    data = np.arange(np.prod(factors), dtype=np.uint8)
    held = covering_box(box, seen, real)
    tile = data.reshape(real)[np.ix_(*held)].copy()
    region = viewed_part(Region.dense(Memory.CHIP, 0, extents(held), data.dtype), held, box, seen, real)
    found = np.ndarray(region.shape, region.dtype, tile, region.address, region.strides)
    np.testing.assert_array_equal(found, data.reshape(seen)[np.ix_(*box)])


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("y = Identity(x)  z = Identity(c)", "float[] y, float[] z"),
        ("e = Slice(x, zero, zero)  y = Concat<axis=0>(e, x)", "float[] e, float[] y"),
        ("y = Reshape(x, flat)  z = Neg(y)", "float[] y, float[] z"),
    ],
    ids=["inputs and constants", "empty tensors", "views"],
)
def test_outputs_that_need_no_instruction(body, outputs):
    model = model_of(
        f"g (float[3,4] x, float unused) => ({outputs}) {{ {body} }}", c=(2,), zero=[0], flat=[12]
    )
    assert_exact(*lowered(model, floats=["x", "y", "z", "e"]), npu(256))


@pytest.mark.parametrize("name", ["conv", "depthwise", "fully_connected", "matmul", "mul", "average_pool"])
def test_an_accumulator_never_reaches_ddr(name):
    program, inputs = lowered(MODELS[name]())
    scheduled = assert_exact(program, inputs, npu(2000))
    sums = {op.inputs[2] for op in program.ops if op.kind == "requantize"}
    assert sums and not sums & scheduled.homes.keys()


def test_an_accumulator_stays_on_the_chip_even_if_nothing_else_fits():
    program, inputs = lowered(
        model_of("g (float[1,4,3,3] x) => (float[] y) { y = Conv(x, w) }", w=(4, 4, 3, 3))
    )
    scheduled = assert_exact(program, inputs, npu(40))
    convs = [each for each in scheduled.work if each.kind == "conv"]
    assert {(each.reads[2].memory, each.write.memory) for each in convs} == {(Memory.WEIGHTS, Memory.CHIP)}


def test_an_accumulator_with_two_readers_is_computed_for_each():
    text = "g (float[1,2,6,6] x) => (float[] y, float[] z) { a = Conv(x, w)  y = Relu(a)  z = Clip(a, low) }"
    program, inputs = lowered(model_of(text, w=(2, 2, 3, 3), low=0.5), floats=["a"])
    scheduled = assert_exact(program, inputs, npu(2000))
    assert all(home.dtype != np.int32 for home in scheduled.homes.values() if home.memory != Memory.WEIGHTS)


def test_what_cannot_be_cut_small_enough_works_in_ddr_and_is_named():
    program, inputs = lowered(MODELS["scatter"]())
    with events.listening(heard := events.Recorder()):
        assert_exact(program, inputs, npu(2000))
    assert len(heard.warnings) == 1 and "'ScatterElements_0'" in heard.warnings[0]


def test_a_memory_too_small_for_one_sum_is_refused_by_the_nodes_name():
    with pytest.raises(UserError, match="'Conv_0' does not fit Tiny"):
        schedule(lowered(chain(size=2))[0], npu(3))


def test_tensors_stay_on_the_chip_while_they_fit():
    program, _ = lowered(chain())
    roomy, tight = (schedule(program, npu(size)) for size in (1 << 20, 4000))
    assert [roomy.homes[name].memory for name in ("t1", "t2")] == [Memory.CHIP] * 2
    assert [tight.homes[name].memory for name in ("t1", "t2")] == [Memory.ARENA] * 2
    vectors = sum(data.nbytes for data in program.constants.values() if data.size > 1)
    assert traffic(roomy) == 2 * 4 * 24 * 24 * 4 + vectors < traffic(tight)


def test_the_arena_reuses_the_room_of_dead_tensors():
    scheduled = schedule(lowered(chain(layers=6))[0], npu(4000))
    assert scheduled.sizes[Memory.ARENA] == scheduled.peak_live_bytes == 4 * 24 * 24 * (4 + 1)


def test_transfers_overlap_with_computing():
    hardware = npu(8000, bandwidth=1e8)
    scheduled = schedule(lowered(chain(channels=8))[0], hardware)
    starts, ends = Timeline(scheduled, hardware).spans(hardware)
    spans = {"transfer": [], "matrix": [], "vector": []}
    for instruction, start, end in zip(scheduled.work, starts, ends, strict=True):
        spans[instruction.unit].append((start, end))
    pairs = itertools.product(spans["transfer"], spans["matrix"])
    together = sum(max(0, min(a[1], b[1]) - max(a[0], b[0])) for a, b in pairs)
    assert together > 0.5 * min(
        sum(end - start for start, end in spans[unit]) for unit in ("transfer", "matrix")
    )


def test_cores_share_the_work():
    program, _ = lowered(chain(channels=16))
    one, three = (npu(1 << 20, cores, bandwidth=1e10) for cores in (1, 3))
    shared = schedule(program, three)
    assert {each.engine for each in shared.work if each.kind == "conv"} == {"matrix0", "matrix1", "matrix2"}
    assert estimate_latency(shared, three) < estimate_latency(schedule(program, one), one) / 2


@pytest.mark.parametrize("memory_bytes", range(40_000, 90_000, 4000))
def test_a_layer_that_only_just_fits_is_still_shared(memory_bytes):
    scheduled = schedule(lowered(chain(channels=16, size=14))[0], npu(memory_bytes, 3, bandwidth=1e10))
    assert min(Counter(each.op for each in scheduled.work if each.kind == "conv").values()) >= 3


def test_4_bit_weights_travel_two_to_a_byte():
    narrow, wide = (schedule(lowered(chain(), weights=dtype)[0], npu(1 << 20)) for dtype in (S4, S8))
    assert traffic(wide) - traffic(narrow) == 3 * 4 * 4 * 9 // 2


def test_the_fitted_constants_change_the_time_and_not_the_schedule():
    program, _ = lowered(chain())
    hardware = npu(8000, cores=2)
    slower = replace(hardware, constants=CostConstants(call_us=CostConstants().call_us + 1000))
    scheduled = schedule(program, hardware)
    assert schedule(program, slower) == scheduled
    assert estimate_latency(scheduled, slower) == pytest.approx(estimate_latency(scheduled, hardware) + 1)
