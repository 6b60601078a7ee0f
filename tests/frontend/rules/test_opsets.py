import numpy as np
import pytest

from qforge.core.errors import UserError
from qforge.core.graph import FUSED_DOMAIN, attribute, on_cpu
from qforge.frontend import original_op_types
from tests.frontend.models import build, canonical, equivalent, ops, random_feed, run


def test_opset_drift_changes_nothing():
    text = """g (float[1,2,4,4] x) => (float[1,3] y) {{
        c = Conv(x, w) t = Transpose<perm=[0,2,3,1]>(c) r = Reshape(t, shape) y = {mean}
    }}"""
    results = []
    for opset in (11, 13, 18, 21, 23):
        mean = "ReduceMean<axes=[1], keepdims=0>(r)" if opset < 18 else "ReduceMean<keepdims=0>(r, axes)"
        model = equivalent(build(text.format(mean=mean), opset, w=(3, 2, 1, 1), shape=[1, 16, 3], axes=[1]))
        assert ops(model) == ["Conv", "Transpose", "Reshape", "ReduceMean"]
        results.append(run(model, random_feed(model))[0])
    assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, 'y = Upsample<mode="nearest", scales=[1.0,1.0,2.0,3.0]>(x)'),
        (7, "y = BatchNormalization<spatial=1>(x, four, four, four, positive)"),
        (9, 'y = Upsample<mode="linear">(x, scales)'),
        (9, "y = Slice<starts=[1], ends=[3], axes=[2]>(x)"),
        (9, "y, i = TopK<k=2>(x)"),
        (9, "y = Scatter<axis=1>(x, index, updates)"),
        (10, 'y = Resize<mode="nearest">(x, scales)'),
        (10, "y = Clip<max=0.5>(x)"),
        (10, "y = Pad<pads=[0,0,1,0,0,0,2,1], value=1.5>(x)"),
        (10, "d, mask = Dropout<ratio=0.3>(x) y = Relu(d)"),
        (11, "y = Softmax(x)"),
        (11, "y = LogSoftmax<axis=2>(x)"),
        (11, "u = Unsqueeze<axes=[1,-1]>(x) r = Relu(u) y = Squeeze<axes=[0]>(r)"),
        (11, "a, y = Split<axis=1, split=[1,3]>(x)"),
        (11, "y = ReduceSum<axes=[1,2], keepdims=0>(x)"),
        (11, 'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor">'
             "(x, nothing, scales)"),
        (12, "y = RoiAlign<output_height=2, output_width=2, sampling_ratio=2>(x, rois, first)"),
        (13, "a, y = Split<axis=1>(x)"),
        (13, "y = ReduceL2(x)"),
        (16, 'y = GridSample<mode="bicubic">(x, grid)'),
        (17, "t = Reshape(x, signal) y = DFT(t)"),
        (18, "y = GroupNormalization<num_groups=2>(x, two, two)"),
    ],
)  # fmt: skip
def test_older_ops_keep_their_meaning(opset, body):
    constants = {
        "four": (4,), "positive": [1.0, 2.0, 3.0, 4.0], "two": (2,), "scales": [1, 1, 1.5, 2.0],
        "index": [[[[2]]]], "updates": [[[[7.0]]]], "nothing": np.zeros(0, np.float32),
        "rois": [[0.5, 0.5, 3.0, 3.0]], "first": [0], "grid": (1, 3, 3, 2), "signal": [1, 8, 12, 1],
    }  # fmt: skip
    model = equivalent(build(f"g (float[1,4,4,6] x) => (y) {{ {body} }}", opset, **constants), tolerance=1e-4)
    assert not any(map(on_cpu, model.graph))


@pytest.mark.parametrize(("shape", "axis"), [("2,3,4", 2), ("2,5,1,1", 1)])
def test_an_old_softmax_over_one_axis_stays_one_node(shape, axis):
    model = equivalent(build(f"g (float[{shape}] x) => (y) {{ [s] y = Softmax<axis={axis}>(x) }}", 11))
    assert [(n.name, attribute(n, "axis"), original_op_types(n)) for n in model.graph] == [
        ("s", axis, ["Softmax"])
    ]


def test_ancient_opsets_are_upgraded_or_refused():
    model = canonical(build("g (float[2] x) => (float[2] y) { y = Relu(x) }", 6))
    assert run(model, {"x": np.float32([-1, 2])})[0].tolist() == [0, 2]
    with pytest.raises(UserError, match="opset 1 and could not be upgraded"):
        canonical(build("g (float[2] x) => (float[2] y) { y = Affine(x) }", 1))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Swish(x)", ["Silu"]),
        ("y = Swish<alpha=1.7>(x)", ["Mul", "Sigmoid", "Mul"]),
        ("y = RMSNormalization<epsilon=0.1>(x, row)", ["RMSNormalization"]),
        ("y = RMSNormalization<axis=1>(x, plane)", ["Reshape", "RMSNormalization", "Reshape", "Mul"]),
    ],
)
def test_newer_ops_map_to_ours(body, expected):
    model = equivalent(build(f"g (float[2,3,4] x) => (y) {{ {body} }}", 24, row=(4,), plane=(3, 4)))
    assert ops(model) == expected
    assert all(node.domain == FUSED_DOMAIN for node in model.graph if node.op_type == "RMSNormalization")


def test_newest_features_are_rewritten_or_refused_by_name():
    model = canonical(
        build("g (float[3] x, int32[1,1] i) => (y) { g = GatherND(x, i) l = Log1p(g) y = Expm1(l) }", 29)
    )
    assert run(model, {"x": np.float32([1, 2, 3]), "i": np.int32([[2]])})[0] == pytest.approx([3])
    with pytest.raises(UserError, match=r"'mod'.*feature of opset 28"):
        canonical(build("g (float[3] x) => (y) { [mod] y = Mod(x, x) }", 28))
