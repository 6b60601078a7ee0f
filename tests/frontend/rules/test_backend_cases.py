"""ONNX's own cases for the ops that the frontend replaces, some of which ONNX Runtime cannot run."""

import pytest

from qforge.frontend import canonicalize
from tests.backend_cases import check_each
from tests.frontend.models import ops, run

REPLACED = ["GRU", "Gemm", "LSTM", "RMSNormalization", "RNN", "RotaryEmbedding", "Swish", "SwiGLU"]
EXCEPTIONS = {
    r"test_attention.*_bf16": "ONNX Runtime cannot be fed BF16 from NumPy",
    r"test_attention.*(robustness|structural_empty|fullymasked.*|mode3_softmax_precision|gqa_rank4_mask)": (
        "with finite masks, a row that is masked throughout is not zero"
    ),
    r"test_attention.*qk_matmul_bias_.d_mask_causal": "the masked logits are an output, and ours are finite",
}


@pytest.mark.parametrize("op_type", [*REPLACED, pytest.param("Attention", marks=pytest.mark.slow)])
def test_replacements_match_the_standard(op_type):
    def check(case):
        model = canonicalize(case.model())
        assert op_type not in [node.op_type for node in model.graph if node.domain == ""], ops(model)
        case.assert_matches(run(model, case.feed))

    check_each(op_type, check, EXCEPTIONS)
