"""Tiny NPUs, random graphs, and the comparison of a schedule with the untiled reference."""

import numpy as np

from qforge.lowering import lower
from qforge.lowering.hardware import CostConstants, Hardware
from qforge.lowering.schedule import schedule
from qforge.runtime.machine import Machine
from qforge.runtime.simulator import compute, stored_inputs
from tests.lowering.plans import U8, model_of, plan_for, sample_for


def npu(memory_bytes, cores=1, bandwidth=1e7):
    """So slow that even tiny layers are worth tiling and sharing out."""
    return Hardware(
        "Tiny", cores, memory_bytes, bandwidth, 1e9, 1e8, channel_block=2, constants=CostConstants()
    )


def lowered(model, dtype=U8, **placement):
    """The program and its inputs."""
    sample = sample_for(model)
    program = lower(model, plan_for(model, sample, dtype, **placement))
    return program, stored_inputs(program, sample)


def computes_the_reference(program, scheduled, inputs, laggard="transfer"):
    actual = Machine(program, scheduled).compute(program.ends, inputs, laggard=laggard)
    expected = compute(program, program.ends, inputs)
    return all(
        (actual[name].shape, actual[name].tobytes()) == (expected[name].shape, expected[name].tobytes())
        for name in program.ends
    )


def assert_exact(program, inputs, hardware, directives=None, laggards=("transfer",)):
    """With `laggards=None` each engine lags in turn, which leaves no missing sync hidden."""
    scheduled = schedule(program, hardware, directives)
    assert scheduled.sizes["chip"] <= hardware.memory_bytes
    for laggard in laggards or {each.engine for each in scheduled.instructions} | {"transfer"}:
        assert computes_the_reference(program, scheduled, inputs, laggard), laggard
    return scheduled


def chain(channels=4, size=24, layers=3):
    """Convolutions that keep the shape, from t0 to t<layers>."""
    body = "  ".join(f"t{i + 1} = Conv<pads=[1,1,1,1]>(t{i}, w{i})" for i in range(layers))
    weights = {f"w{i}": (channels, channels, 3, 3) for i in range(layers)}
    return model_of(
        f"g (float[1,{channels},{size},{size}] t0) => (float[] t{layers}) {{ {body} }}", **weights
    )


def random_model(rng):
    """A few layers of any geometry, with branches; every tensor that nothing reads is an output."""
    shapes = {"t0": (int(rng.integers(1, 3)), int(rng.choice([2, 4, 6])), *rng.integers(4, 11, 2).tolist())}
    lines, constants, unread = [], {}, set()
    for step in range(1, int(rng.integers(4, 9))):
        x = list(shapes)[-1] if rng.random() < 0.8 else str(rng.choice(list(shapes)))
        layer = _RANDOM_LAYERS[rng.integers(len(_RANDOM_LAYERS))]
        call, shape, constant = layer(rng, x, shapes, f"c{step}")
        lines.append(f"t{step} = {call}")
        shapes[f"t{step}"] = shape
        constants |= {} if constant is None else {f"c{step}": constant}
        unread = unread - {x} | {f"t{step}"}
    outputs = ", ".join(f"float[] {name}" for name in sorted(unread))
    return model_of(f"g (float{list(shapes['t0'])} t0) => ({outputs}) {{ {'  '.join(lines)} }}", **constants)


def _conv(rng, x, shapes, constant):
    batch, channels, *image = shapes[x]
    groups = int(rng.choice([g for g in (1, 1, 2, channels) if channels % g == 0]))
    kernel, strides, dilations = rng.integers(1, 4, 2), rng.integers(1, 3, 2), rng.integers(1, 3, 2)
    spans = (kernel - 1) * dilations + 1
    pads = rng.integers(0, 4, (2, 2))
    pads[1] += np.maximum(spans - image - pads.sum(0), 0)
    outputs = groups * int(rng.integers(1, 4))
    geometry = f"strides={strides.tolist()}, dilations={dilations.tolist()}, pads={pads.ravel().tolist()}"
    shape = (batch, outputs, *((image + pads.sum(0) - spans) // strides + 1).tolist())
    return (
        f"Conv<group={groups}, {geometry}>({x}, {constant})",
        shape,
        (outputs, channels // groups, *kernel.tolist()),
    )


def _conv_transpose(rng, x, shapes, constant):
    batch, channels, *image = shapes[x]
    kernel, strides = rng.integers(1, 4, 2), rng.integers(1, 4 if max(image) < 8 else 2, 2)
    shape = (batch, 2, *((np.array(image) - 1) * strides + kernel).tolist())
    return (
        f"ConvTranspose<strides={strides.tolist()}>({x}, {constant})",
        shape,
        (channels, 2, *kernel.tolist()),
    )


def _pool(rng, x, shapes, constant):
    stride, op_type = int(rng.integers(1, 3)), rng.choice(["MaxPool", "AveragePool"])
    shape = (*shapes[x][:2], *((size - 1) // stride + 1 for size in shapes[x][2:]))
    return f"{op_type}<kernel_shape=[3,3], pads=[1,1,1,1], strides=[{stride},{stride}]>({x})", shape, None


def _join(rng, x, shapes, constant):
    other, axis = rng.choice([name for name in shapes if shapes[name] == shapes[x]]), int(rng.integers(4))
    if rng.random() < 0.7:
        return f"{rng.choice(['Add', 'Mul'])}({x}, {other})", shapes[x], None
    shape = tuple(size * (1 + (each == axis)) for each, size in enumerate(shapes[x]))
    return f"Concat<axis={axis}>({x}, {other})", shape, None


def _rearrange(rng, x, shapes, constant):
    order = [0, *(1 + rng.permutation(3)).tolist()]
    shape = tuple(shapes[x][axis] for axis in order)
    if rng.random() < 0.5:
        return f"Transpose<perm={order}>({x})", shape, None
    return f"Reshape({x}, {constant})", shape, list(shape)


def _row_wise(rng, x, shapes, constant):
    return [
        (f"Softmax<axis={rng.integers(1, 4)}>({x})", shapes[x], None),
        (f"Sigmoid({x})", shapes[x], None),
        (f"LayerNormalization({x}, {constant})", shapes[x], shapes[x][-1:]),
        (f"MatMul({x}, {constant})", (*shapes[x][:3], 5), (shapes[x][3], 5)),
        (f"GlobalAveragePool({x})", (*shapes[x][:2], 1, 1), None),
    ][rng.integers(5)]


_RANDOM_LAYERS = [_conv, _conv, _conv, _conv_transpose, _pool, _join, _join, _rearrange, _row_wise]
