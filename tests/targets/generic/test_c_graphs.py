"""The graphs that the lowering is tested on, and the processors, through C."""

import re

import numpy as np
import pytest

from qforge.core.graph import TensorSpec
from qforge.core.plan import QuantPlan
from qforge.frontend import canonicalize
from qforge.lowering import lower, lowering_methods
from qforge.runtime import processors as steps
from qforge.runtime.program import Port, Program, Tensor
from tests.backend_cases import cases_for
from tests.lowering.plans import S4, S8, S16, U4, U8, U16, plan_for, sample_for
from tests.lowering.test_agreement import LAYERS, OTHERS
from tests.lowering.test_backend_cases import EXCEPTIONS, FUSED, REWRITTEN, UNCHECKED
from tests.lowering.test_processors import LIMITED_RGB
from tests.targets.generic.compiled import FASTEST, SANITIZED, STRICT, assert_same_as_simulator

USUAL = [*STRICT, "-O2"]
slow = pytest.mark.slow


def lowered(graphs, types):
    cases = {}
    for name, make in graphs.items():
        model = make()
        plan = plan_for(model, sample_for(model), *types) if types else QuantPlan()
        cases[name] = (lower(model, plan), sample_for(model, 1))
    return cases


@pytest.mark.parametrize(
    ("types", "flags"),
    [
        pytest.param((U8, S8), SANITIZED, id="8-bit-sanitized"),
        pytest.param((U16, S16), USUAL, id="16-bit"),
        pytest.param((), FASTEST, id="float-fastest"),
        pytest.param((S8, U8), FASTEST, id="signed-fastest", marks=slow),
        pytest.param((U4, S4), SANITIZED, id="4-bit-sanitized", marks=slow),
        pytest.param((S16, S8), SANITIZED, id="16-bit-sanitized", marks=slow),
    ],
)
def test_every_kind_of_layer(types, flags, tmp_path):
    assert_same_as_simulator(lowered(LAYERS | OTHERS, types), tmp_path, flags)


@slow
@pytest.mark.parametrize("flags", [SANITIZED, FASTEST], ids=["sanitized", "fastest"])
def test_onnx_backend_cases(flags, tmp_path):
    cases = {
        case.name: (lower(canonicalize(case.model(), UNCHECKED), QuantPlan()), case.feed)
        for op_type in sorted({*lowering_methods(), *REWRITTEN} - FUSED)
        for case in cases_for(op_type)
        if not any(re.fullmatch(pattern, case.name) for pattern in EXCEPTIONS)
    }
    assert_same_as_simulator(cases, tmp_path, flags)


def through(array, chain_steps, at_input):
    """A program that is nothing but one processor."""
    result = steps.Chain(None, tuple(chain_steps)).apply(array)
    given, inner = TensorSpec("x", array.shape, array.dtype), result if at_input else array
    chain = steps.Chain(
        given if at_input else TensorSpec("y", result.shape, result.dtype), tuple(chain_steps)
    )
    inputs = [Port(TensorSpec("x", inner.shape, inner.dtype), "x", chain if at_input else None)]
    outputs = [Port(TensorSpec("y", inner.shape, inner.dtype), "x", None if at_input else chain)]
    return Program(inputs, outputs, {"x": Tensor(inner.shape, inner.dtype)}, {}, [], []), {"x": array}


@pytest.mark.parametrize("flags", [SANITIZED, FASTEST], ids=["sanitized", "fastest"])
def test_every_processor(flags, tmp_path):
    rng = np.random.default_rng(0)

    def pixels(*shape):
        return rng.integers(0, 256, shape, np.uint8)

    floats = np.float32([*rng.normal(size=50) * 200, 0.5, 1.5, -2.5, 1e10, -1e10, 1e30, np.inf, np.nan])
    to_model = [steps.Transpose((0, 3, 1, 2)), steps.Normalize((120.3, 110, 99.9), (58.4, 57.1, 57.4), 1)]
    chains = {
        "nv12": (pixels(2, 36, 32, 1), [steps.YuvToColor("YUV420SP", LIMITED_RGB)]),
        "nv21": (pixels(2, 9, 8, 1), [steps.YuvToColor("YVU420SP", LIMITED_RGB), *to_model]),
        "yuyv": (pixels(2, 5, 8, 2), [steps.YuvToColor("YUYV422", LIMITED_RGB), steps.Cast("uint8")]),
        "uyvy": (pixels(1, 5, 8, 2), [steps.YuvToColor("UYVY422", LIMITED_RGB[:4])]),
        "raw": (pixels(2, 6, 8, 1), [steps.Demosaic(bgr=False), *to_model]),
        "raw_16": (pixels(1, 5, 7, 1) * np.uint16(257), [steps.Demosaic(bgr=True)]),
        "frame": (
            pixels(1, 6, 8, 3),
            [steps.Trim((0, 0, 1, 2, 0, 3, 0, 0)), steps.Pad((0, 0, 2, 0, 1, 1, 0, 1), 114)],
        ),
        "codes": (pixels(40), [steps.Dequantize(0.037, 101), steps.Cast("float16")]),
        "to_codes": (floats, [steps.Quantize(1.7, 3), steps.Cast("int8")]),
        "narrower": (np.int32([-70000, -1, 0, 255, 256]), [steps.Cast("uint8")]),
        "from_bool": (np.array([True, False]), [steps.Cast("int16")]),
    } | {dtype: (floats, [steps.Cast(dtype)]) for dtype in ("uint8", "int32", "int64", "uint64", "bool")}
    assert {type(step) for _, chain in chains.values() for step in chain} == set(steps.Step.__args__)
    cases = {
        f"{name}_{at_input}": through(*chain, at_input)
        for name, chain in chains.items()
        for at_input in (True, False)
    }
    assert_same_as_simulator(cases, tmp_path, flags)
