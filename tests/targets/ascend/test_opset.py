"""The deploy model against the ops that Huawei's parser registers, and against ONNX Runtime."""

import numpy as np
import onnx_ir as ir
import pytest

from qforge.config.ascend import AscendConfig
from qforge.config.schema import BuildConfig
from qforge.core.fused_ops import FUSED_OPS
from qforge.core.inference import schema_of
from qforge.core.plan import QuantPlan
from qforge.frontend import canonicalize
from qforge.lowering import lowering_methods
from qforge.targets import select_target
from qforge.targets.ascend.deploy import to_deploy
from qforge.targets.older_opset import OLDER_OPSET
from tests.export.models import as_written, feed_for, op_types, run

# How far each op was seen to be registered, in hicann/ops-nn, ops-math and ops-cv (August 2026).
UP_TO_18 = """Abs Acos Add And ArgMax ArgMin Asin Atan AveragePool Cast Ceil Clip Concat Conv ConvTranspose
    Cos Cosh CumSum Div Equal Erf Exp Expand Floor Gather GatherElements GatherND Gemm GlobalAveragePool
    GlobalMaxPool Greater GreaterOrEqual HardSigmoid HardSwish Identity IsNaN Less LessOrEqual Log MatMul
    MaxPool Mean Min Mod Mul Neg Not Or Pad Pow PRelu Reciprocal ReduceLogSum ReduceLogSumExp ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSumSquare Relu Resize Round ScatterND Selu Sigmoid Sign Sin Sinh
    Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Sub Sum Tan Tanh Tile Transpose Where"""
AT_LEAST_17 = """Celu DepthToSpace Einsum Elu InstanceNormalization LayerNormalization LeakyRelu LogSoftmax
    LpNormalization LRN Max ReduceL1 ReduceL2 Reshape RoiAlign Shrink Squeeze ThresholdedRelu TopK Trilu
    Unsqueeze Xor"""
NEWEST = dict.fromkeys(UP_TO_18.split(), 18) | dict.fromkeys(AT_LEAST_17.split(), 17)
NOT_FOUND = {"Flatten", "GridSample", "IsInf", "ReduceSum", "ScatterElements"}

CONSTANTS = {
    "axes": [1, -1], "four": (4,), "six": (6,), "two": 2.0, "last": [-1], "twice": [2.0, 1.5],
    "sizes": [7, 9], "pads": [0, 0, 1, 0, 0, 0, 0, 2], "grid": (1, 3, 3, 2), "places": [[0]],
}  # fmt: skip
RMS = "s = Pow(x, two) m = ReduceMean(s, last) e = Add(m, two) r = Sqrt(e) u = Div(x, r) y = Mul(u, six)"
RESPELLED = [
    "y = Gelu(x)",
    'y = Gelu <approximate = "tanh"> (x)',
    "y = Mish(x)",
    "g = Sigmoid(x) y = Mul(x, g)",
    RMS,
    "y = LayerNormalization(x, six, six)",
    "y = GroupNormalization <num_groups = 2> (x, four, four)",
    *(
        f"y = Reduce{kind} <keepdims = 0> (x, axes)"
        for kind in ("L1", "L2", "Max", "Mean", "Sum", "SumSquare")
    ),
    "y = ReduceMin(x)",
    "y = AveragePool <kernel_shape = [2, 2]> (x)",
    "a = Cast <to = 6> (x) y = Cast <to = 1> (a)",
    "a, b = Split <axis = 2, num_outputs = 2> (x) y = Concat <axis = 2> (b, a)",
    'y = Pad <mode = "wrap"> (x, pads)',
    'y = Resize <axes = [3, 2], mode = "linear"> (x, "", twice)',
    'y = Resize <axes = [2, 3]> (x, "", "", sizes)',
    "y = GridSample(x, grid)",
    'y = GridSample <mode = "cubic"> (x, grid)',
]


def model_of(body):
    model = as_written(f"g (float[1,4,5,6] x) => (y) {{ {body} }}", **CONSTANTS)
    if "GroupNormalization" in body:  # for which ONNX infers nothing
        model.graph.outputs[0].type, model.graph.outputs[0].shape = (
            model.graph.inputs[0].type,
            model.graph.inputs[0].shape,
        )
    return model


def target(**settings):
    return select_target(BuildConfig(target_hardware="ASCEND310P", ascend=AscendConfig(**settings)))


def test_every_op_that_we_can_write_is_registered_for_our_opset():
    expanded = {*FUSED_OPS, "Gelu", "GroupNormalization", "Mish"}
    for op_type in {*lowering_methods(), "Gemm"} - expanded:
        assert schema_of(op_type, OLDER_OPSET) is not None, op_type
        assert op_type in NOT_FOUND or NEWEST[op_type] >= OLDER_OPSET, op_type


@pytest.mark.parametrize("body", RESPELLED)
def test_the_older_form_is_valid_onnx_and_computes_the_same(body):
    source = model_of(body)
    model = target().adapt(canonicalize(source))
    assert target().unsupported(model) == {}
    deploy, feed = to_deploy(model, QuantPlan()), feed_for(source)
    assert dict(deploy.opset_imports) == {"": 17} and set(op_types(deploy)) <= {*NEWEST, *NOT_FOUND}
    np.testing.assert_allclose(run(deploy, feed)[0], run(source, feed)[0], rtol=1e-5, atol=1e-5)
    assert ir.to_proto(deploy).ir_version == 8


@pytest.mark.parametrize(
    "body",
    [
        "y = AveragePool <kernel_shape = [2, 2], dilations = [2, 2], count_include_pad = 1> (x)",
        'y = Resize <axes = [2, 3], mode = "linear", antialias = 1> (x, "", twice)',
        'y = ScatterND <reduction = "max"> (x, places, x)',
    ],
)
def test_a_form_that_the_opset_lacks_is_refused_unless_it_is_the_users_kernel(body):
    model = canonicalize(model_of(body))
    (reason,) = target().unsupported(target().adapt(model)).values()
    assert reason.endswith("[opset]")
    own = target(missing_ops=op_types(model))
    assert own.unsupported(own.adapt(model)) == {}
