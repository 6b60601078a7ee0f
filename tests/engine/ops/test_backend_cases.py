"""ONNX's own cases for every op that has a kernel, or that the frontend turns into ops that do."""

import numpy as np
import onnx
import pytest
import torch

from qforge.engine.ops import supported_ops
from qforge.frontend import canonicalize
from tests.backend_cases import check_each
from tests.engine.ops.backend_exceptions import EXCEPTIONS
from tests.engine.ops.kernel_rules import as_tuple, check_rules
from tests.engine.ops.running import calls_of

REWRITTEN = [
    "BatchNormalization",
    "Constant",
    "Dropout",
    "Expm1",
    "GRU",
    "GeGLU",
    "Gemm",
    "LSTM",
    "Log1p",
    "RMSNormalization",
    "RNN",
    "RotaryEmbedding",
    "Scatter",
    "SwiGLU",
    "Swish",
    "Upsample",
]
WITH_KERNELS = [op_type for op_type in supported_ops() if "::" not in op_type]


@pytest.mark.parametrize("op_type", WITH_KERNELS + list(filter(onnx.defs.has, REWRITTEN)))
def test_results_batching_and_gradients(op_type):
    def check(case):
        outputs, calls = calls_of(canonicalize(case.model()), case.feed)
        case.assert_matches(outputs)
        for call in calls:
            check_rules(*call)

    check_each(op_type, check, EXCEPTIONS)


@pytest.mark.parametrize("op_type", ["ConstantOfShape", "EyeLike", "Identity", "Range", "Shape", "Size"])
def test_kernels_of_ops_that_the_frontend_folds_away(op_type):
    def check(case):
        outputs, (call,) = calls_of(case.model(), case.feed)
        case.assert_matches(outputs)
        check_rules(*call)

    check_each(op_type, check, EXCEPTIONS)


@pytest.mark.cuda
@pytest.mark.parametrize("op_type", WITH_KERNELS)
def test_kernels_can_be_captured_in_a_cuda_graph(op_type):
    def check(case):
        outputs, calls = calls_of(canonicalize(case.model()), case.feed)
        case.assert_matches(outputs)
        for _, kernel, arguments in calls:
            on_gpu = [None if x is None else x.cuda() for x in arguments]
            kernel(*on_gpu)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                captured = as_tuple(kernel(*on_gpu))
            graph.replay()
            for y, expected in zip(captured, as_tuple(kernel(*arguments)), strict=True):
                np.testing.assert_allclose(y.cpu().double(), expected.double(), rtol=1e-2, atol=1e-2)  # TF32

    check_each(op_type, check, EXCEPTIONS)
