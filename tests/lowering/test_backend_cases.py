"""ONNX's own node cases, through the float islands and the primitives that they share with integer layers."""

import pytest

from qforge.core.graph import name_of
from qforge.core.plan import QuantPlan
from qforge.frontend import ModelSettings, canonicalize
from qforge.lowering import lower, lowering_methods
from qforge.runtime.simulator import run
from tests.backend_cases import check_each

FUSED = {"FullyConnected", "Silu"}  # ONNX has no cases for them; Gemm and Swish become them
REWRITTEN = {"BatchNormalization", "GRU", "Gemm", "LSTM", "RNN", "RotaryEmbedding", "Swish"}
EXCEPTIONS = {
    r"test_cast_.*(BFLOAT16|FLOAT8|FLOAT4|INT4|INT2).*|.*bfloat16.*": "NumPy and C have no such type",
    r"test_equal_string.*|test_identity_(sequence|opt)": "strings, sequences and optionals are refused",
    r"test_batchnorm_.*_training_mode": "training is refused",
    r"test_maxpool_with_argmax_.*": "MaxPool's Indices output is refused",
    r"test_reduce_.*_empty_set.*": "reducing a tensor with no elements is refused",
    r"test_scatter(_elements|nd)_mean.*|test_mod_float.*_fmod_0.*": "opset 21 cannot express them",
    r"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "the case counts cells beyond the padding; ONNX's other ceil_mode cases and ONNX Runtime do not"
    ),
}
UNCHECKED = ModelSettings()  # the cases bring their own expected values
UNCHECKED.onnx_opt.disable_transformation_check = True


@pytest.mark.parametrize("op_type", sorted({*lowering_methods(), *REWRITTEN} - FUSED))
def test_backend_cases(op_type):
    def check(case):
        model = canonicalize(case.model(), UNCHECKED)
        results = run(lower(model, QuantPlan()), case.feed)
        case.assert_matches([results[name_of(value)] for value in model.graph.outputs])

    check_each(op_type, check, EXCEPTIONS)
