"""ONNX's own node test cases, in the form a deployed model has: weights and shapes are initializers.

ONNX makes its cases when their modules are imported, which takes seconds for all of them. So
parametrize a test over op types, and ask for one op's cases inside it:

    @pytest.mark.parametrize("op_type", ["Add", "Conv"])
    def test_backend_cases(op_type):
        check_each(op_type, lambda case: case.assert_matches(run(canonicalize(case.model()), case.feed)))
"""

import importlib
import pkgutil
import re
import warnings
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
from onnx.backend.test.case import node as onnx_cases

# Ops whose first input is data, and whose other inputs are weights or decide a shape.
_ONE_DATA_INPUT = set(
    """AffineGrid BatchNormalization Clip Conv ConvTranspose CumSum Dropout Expand GRU Gemm
    GroupNormalization InstanceNormalization LSTM LayerNormalization OneHot PRelu Pad RMSNormalization RNN
    Reshape Resize Slice Split Squeeze Tile TopK Trilu Unsqueeze Upsample""".split()  # noqa: SIM905
)
_NO_DATA_INPUT = {"ConstantOfShape", "Range"}


@dataclass(frozen=True)
class Case:
    name: str
    proto: onnx.ModelProto
    feed: dict[str, np.ndarray]
    expected: list[np.ndarray]
    rtol: float
    atol: float

    def model(self) -> ir.Model:
        """A fresh copy, at the case's own opset."""
        return ir.from_proto(onnx.ModelProto.FromString(self.proto.SerializeToString()))

    def assert_matches(self, outputs):
        """Checks float results, given in the model's output order, to ONNX's own tolerance."""
        for actual, expected in zip(outputs, self.expected, strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            if expected.dtype.kind in "biu":
                np.testing.assert_array_equal(actual, expected)
            else:
                # Under ONNX's atol of 1e-7, a sum that cancels to about 0 would depend on its order.
                actual, expected = actual.astype(np.float64), expected.astype(np.float64)
                np.testing.assert_allclose(actual, expected, self.rtol, max(self.atol, 1e-6))


@cache
def cases_for(op_type: str) -> list[Case]:
    """The op's cases, less those that replace it by its function body."""
    module_names = {op_type.lower(), f"{op_type.lower()}op"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some cases overflow or divide by zero on purpose
        for module in pkgutil.iter_modules(onnx_cases.__path__):
            if module.name.replace("_", "") in module_names:
                importlib.import_module(f"{onnx_cases.__name__}.{module.name}")
    return [
        _deployed(case, op_type)
        for case in onnx_cases._NodeTestCases
        if "_expanded" not in case.name and [node.op_type for node in case.model.graph.node] == [op_type]
    ]


def check_each(op_type, check, exceptions=None):
    """Calls `check` on each of the op's cases, and reports all the failures together.

    `exceptions` maps a regular expression over whole case names to the reason why those cases fail.
    They must really fail, so that the list cannot go stale.
    """
    cases = cases_for(op_type)
    assert cases, f"ONNX has no cases for {op_type}"
    problems = []
    for case in cases:
        excused = any(re.fullmatch(pattern, case.name) for pattern in exceptions or {})
        try:
            check(case)
        except Exception as error:
            if not excused:
                problems.append(f"{case.name}: {type(error).__name__}: {str(error).strip()[:400]}")
        else:
            if excused:
                problems.append(f"{case.name}: passes, but is listed as an exception")
    assert not problems, "\n".join(problems)


def _deployed(case, op_type):
    proto = onnx.ModelProto()
    proto.CopyFrom(case.model)
    ((inputs, outputs),) = case.data_sets
    feed = {info.name: _as_array(value) for info, value in zip(proto.graph.input, inputs, strict=True)}

    data_inputs = len(feed)
    if op_type in _ONE_DATA_INPUT or op_type.startswith("Reduce"):
        data_inputs = 1
    elif op_type in _NO_DATA_INPUT:
        data_inputs = 0
    for info in proto.graph.input[data_inputs:]:
        proto.graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(info.name), info.name))
    del proto.graph.input[data_inputs:]
    proto.ir_version = max(proto.ir_version, 4)  # before that, initializers had to be inputs too
    return Case(case.name, proto, feed, [_as_array(value) for value in outputs], case.rtol, case.atol)


def _as_array(value):
    """Sequences and absent optionals stay as they are."""
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value if value is None or isinstance(value, list) else np.asarray(value)
