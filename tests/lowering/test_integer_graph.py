"""Hand-computed results, and how layers are put together."""

import numpy as np
import onnx_ir as ir
import pytest

from qforge.config.schema import BuildConfig, DataType, InputProcessor, Layout, OutputProcessor
from qforge.core.errors import UserError
from qforge.core.plan import Grid, LayerWeights, QuantPlan
from qforge.export.qdq import to_qdq
from qforge.frontend import canonicalize
from qforge.frontend.reference import ReferenceSession
from qforge.lowering import lower, why_unsupported
from qforge.lowering.qdq import for_nominal_npu
from qforge.runtime.program_file import save_executable
from qforge.runtime.simulator import compute, run, run_layer, run_with_processors
from tests.layer_agreement import assert_layers_agree
from tests.lowering.plans import S8, S16, U8, U16, model_of, plan_for, proto_of, sample_for
from tests.programs import load_program


def plan_of(weights=None, **grids):
    return QuantPlan(grids, {name: name for name in grids}, {}, weights or {})


def layer(codes, scale, bias, dtype=S8):
    scale = np.float32(scale)
    codes = np.asarray(codes, dtype.storage)
    return LayerWeights(dtype, codes, scale, np.zeros(scale.shape, int), 0, np.float32(bias), False)


def kinds(program):
    return [op.kind for op in program.ops if op.node]


def test_tiny_weights_do_not_clip_the_bias():
    model = model_of("g (float[1,1,1,2] x) => (float[] y) { y = Conv(x, w, b) }", w=(2, 1, 1, 1), b=(2,))
    weights = layer(np.full((2, 1, 1, 1), 127), [1e-7 / 127] * 2, [5, -4.5])
    assert np.abs(weights.bias_codes(0.5)).min() > 2**31
    program = lower(model, plan_of({"Conv_0": weights}, x=Grid(U8, 0.5), y=Grid(S8, 0.0625)))
    assert kinds(program) == ["conv", "requantize"]
    assert run(program, {"x": np.float32([[[[0, 127]]]])})["y"].ravel().tolist() == [5, 5, -4.5, -4.5]


@pytest.mark.parametrize(
    ("inputs", "weights", "depth", "accumulator"),
    [
        (U8, S8, 64, np.int32),
        (U8, S8, 66_311, np.int32),
        (U8, S8, 66_312, np.int64),
        (U16, S16, 999, np.int64),
    ],
)
def test_largest_inputs_and_weights_accumulate_exactly_on_any_cpu(inputs, weights, depth, accumulator):
    model = model_of(f"g (float[1,{depth},1] x) => (float[] y) {{ y = Conv(x, w) }}", w=(1, depth, 1))
    planned = layer(np.full((1, depth, 1), weights.qmax), [1], [0], weights)
    program = lower(model, plan_of({"Conv_0": planned}, x=Grid(inputs)))
    (conv,) = [op for op in program.ops if op.kind == "conv"]
    codes = np.full((1, depth, 1), inputs.qmax, inputs.storage)
    total = compute(program, [conv.output], {"x": codes})[conv.output]
    assert (total.item(), total.dtype) == (depth * inputs.qmax * weights.qmax, accumulator)


@pytest.mark.parametrize("activation", ["Relu(c)", "Clip(c, low, high)"])
def test_a_merged_clamp_stays_on_a_symmetric_grid(activation):
    body = f"c = Conv(x, w)  r = {activation}  y = Conv(r, v)"
    model = model_of(
        f"g (float[1,4,99] x) => (float[] y) {{ {body} }}", w=(4, 4, 1), v=(4, 4, 1), low=0.0, high=0.5
    )
    sample = sample_for(model)
    plan = plan_for(model, sample, S8, floats=["c"])
    plan.groups["r"] = Grid(S8, 0.0625)
    program = lower(model, plan)
    assert kinds(program) == ["conv", "requantize"] * 2
    clamped = run(program, sample, keep=["r"])["r"]
    assert clamped.min() == 0 and (clamped.max() == 0.5) == activation.startswith("Clip")
    assert_layers_agree(model, plan, [sample])


def test_an_accumulator_with_a_second_reader_is_not_clamped_for_it():
    model = model_of("g (float[64] x) => (float[] y, float[] s) { s = Add(x, x)  y = Relu(s) }")
    sample = sample_for(model)
    results = run(lower(model, plan_for(model, sample, floats=["s"])), sample)
    assert results["s"].min() < -1 and results["y"].min() == 0


@pytest.mark.parametrize(
    ("op", "value", "corner"),
    [
        ("Conv<pads=[1,1,1,1]>(x, w)", 2.25, 9),
        ("AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)", 2.25, 1),
        ("AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", 2.25, 2.25),
        ("MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", -0.75, -0.75),
        ("Pad(x, pads)", 2.25, 0),
    ],
)
def test_padding_is_the_zero_point_or_for_max_pool_the_lowest_code(op, value, corner):
    text = f"g (float[1,1,4,4] x) => (float[] y) {{ y = {op} }}"
    model = model_of(text, w=(1, 1, 3, 3), pads=[0, 0, 1, 1, 0, 0, 1, 1])
    weights = {"Conv_0": layer(np.ones((1, 1, 3, 3)), [1], [0])}
    program = lower(model, plan_of(weights, x=Grid(U8, 1 / 64, 64), y=Grid(U8, 0.25, 10)))
    y = run(program, {"x": np.full((1, 1, 4, 4), value, np.float32)})["y"]
    assert y[0, 0, 0, 0] == y[0, 0, -1, -1] == corner


def test_add_rounds_ties_to_even_before_the_zero_point():
    model = model_of("g (float[6] x, float[6] z) => (float[] y) { y = Add(x, z) }")
    program = lower(model, plan_of(x=Grid(S8, 0.375), z=Grid(S8, 0.375), y=Grid(U8, 0.75, 11)))
    codes = run_layer(program, "y", {"x": np.int8([-5, -3, -1, 1, 3, 5]), "z": np.zeros(6, np.int8)})
    assert (codes.astype(int) - 11).tolist() == [-2, -2, 0, 0, 2, 2]


@pytest.mark.parametrize("op", ["AveragePool<kernel_shape=[6]>", "GlobalAveragePool"])
def test_averages_round_ties_to_even_though_a_sixth_is_not_binary(op):
    model = model_of(f"g (float[1,4,6] x) => (float[] y) {{ y = {op}(x) }}")
    grid = Grid(U8, float(np.float32(0.1)), 3)
    codes = np.full((1, 4, 6), 3, np.uint8)
    codes[0, :, 0] += np.uint8([3, 9, 15, 21])
    assert run_layer(lower(model, plan_of(x=grid, y=grid)), "y", {"x": codes}).ravel().tolist() == [
        3,
        5,
        5,
        7,
    ]


def test_scales_too_far_apart_for_fixed_point_still_give_the_right_codes():
    model = model_of("g (float[3] x, float[3] z) => (float[] y) { y = Add(x, z) }")
    program = lower(model, plan_of(x=Grid(S8, 1.0), z=Grid(U8, 1e36, 255), y=Grid(S8, 1.0)))
    codes = run_layer(program, "y", {"x": np.int8([7, -9, 7]), "z": np.uint8([255, 255, 0])})
    assert codes.tolist() == [7, -9, -128]


@pytest.mark.parametrize("masking", ["Add(x, mask)", "Where(keep, x, lowest)"])
def test_softmax_of_a_masked_float_tensor(masking):
    keep = np.arange(16) < 10
    model = model_of(
        f"g (float[40,16] x) => (float[] y) {{ m = {masking}  y = Softmax(m) }}",
        mask=np.where(keep, 0, -np.inf),
        keep=keep,
        lowest=-3.4e38,
    )
    sample = sample_for(model)
    plan = plan_for(model, sample, floats=["m", "mask", "lowest"])
    assert_layers_agree(model, plan, [sample])
    assert not run(lower(model, plan), sample)["y"][:, 10:].any()


def test_layer_norm_of_a_constant_row_is_its_bias():
    text = "g (float[1,4] x) => (float[] y) { y = LayerNormalization<epsilon=1e-12>(x, s, b) }"
    model = model_of(text, s=(4,), b=[0.5, -1, 0, 2])
    program = lower(model, plan_of(x=Grid(U16, 0.5), y=Grid(S8, 0.25)))
    assert run(program, {"x": np.full((1, 4), 3e4, np.float32)})["y"].tolist() == [[0.5, -1, 0, 2]]


def test_tensors_keep_their_names_even_where_a_step_would_take_one():
    text = 'g (float[8] x) => (float[] y) { "Mul_1#1" = Identity(x)  y = Mul("Mul_1#1", x) }'
    model = model_of(text)
    sample = sample_for(model)
    program = lower(model, plan_for(model, sample, shared=["x", "Mul_1#1"]))
    assert program.layer_outputs == ["x", "Mul_1#1", "y"]
    np.testing.assert_allclose(run(program, sample, keep=["Mul_1#1"])["Mul_1#1"], sample["x"], atol=0.01)


def test_an_unused_input_and_a_constant_output():
    model = model_of(
        "g (float[2] x, float[2] idle) => (float[] y, float[] k) { y = Neg(x)  k = Identity(c) }", c=[1.5]
    )
    sample = sample_for(model)
    assert run(lower(model, plan_for(model, sample, floats=["k", "c"])), sample)["k"].tolist() == [1.5]


def test_a_host_tail_runs_in_onnx_runtime_after_saving(tmp_path):
    text = """g (float[12] x, bool flip) => (float[?] y, float[12] r) {
        r = Relu(x)  big = Greater(r, limit)  kept = Compress(r, big)
        y = If(flip) <then_branch = a () => (float[?] p) { p = Neg(kept) },
                      else_branch = b () => (float[?] q) { top = ReduceMax(x)  q = Mul(kept, top) }>
    }"""
    model = canonicalize(ir.from_proto(proto_of(text, limit=1.0)))
    sample = sample_for(model) | {"flip": np.array(False)}
    plan = plan_for(model, sample)
    save_executable(for_nominal_npu(lower(model, plan, BuildConfig())), tmp_path / "model.qfx")
    program = load_program(tmp_path / "model.qfx")
    assert [port.outer.shape for port in program.outputs] == [(-1,), (12,)]
    expected = ReferenceSession(to_qdq(model, plan)).run(sample)
    assert 0 < expected["y"].size < 12
    np.testing.assert_equal(run_with_processors(program, sample), expected)


def test_processors_are_compiled_in_only_with_a_config(tmp_path):
    model = model_of("g (float[1,3,4,5] x) => (float[] y) { y = Conv(x, w) }", w=(2, 3, 1, 1))
    plan = plan_for(model, sample_for(model))
    config = BuildConfig(
        input_processors=[
            InputProcessor("x", src_dtype=DataType.U8, src_layout=Layout.NHWC, mean=[64] * 3, std=[64] * 3)
        ],
        output_processors=[OutputProcessor("y", dst_perm=[0, 2, 3, 1])],
    )
    save_executable(for_nominal_npu(lower(model, plan, config)), tmp_path / "model.qfx")
    pixels = np.random.default_rng(0).integers(0, 256, (1, 4, 5, 3), np.uint8)
    normalized = (pixels.transpose(0, 3, 1, 2).astype(np.float32) - 64) / 64
    plain = run_with_processors(lower(model, plan), {"x": normalized})["y"]
    processed = run_with_processors(load_program(tmp_path / "model.qfx"), {"x": pixels})["y"]
    np.testing.assert_array_equal(processed, plain.transpose(0, 2, 3, 1))


def test_all_unsupported_nodes_are_listed_with_their_reasons():
    model = model_of(
        """g (float[1,1,4,4] x, int64[8] pads) => (float[1,1,4,4] a, float[1,1,4,4] b, int64[] i, float[] r) {
            a = Hardmax(x)  b = Pad(x, pads)  m, i = MaxPool<kernel_shape=[2,2]>(x)  r = Relu(x)
        }"""
    )
    assert why_unsupported(model.graph[3]) is None
    with pytest.raises(
        UserError, match=r"(?s)Hardmax_0.*no Hardmax.*Pad_1.*'pads' must be a constant.*MaxPool_2.*'i'"
    ):
        lower(model, QuantPlan())


def test_an_index_out_of_range_names_the_node():
    model = model_of("g (int64[2] i) => (float[] y) { y = Gather(table, i) }", table=(3, 2))
    with pytest.raises(UserError, match=r"'Gather_0'.*index 3 is outside an axis of 3"):
        run(lower(model, QuantPlan()), {"i": np.array([-3, 3])})


def test_non_finite_inputs_saturate():
    model = model_of("g (float[3] x) => (float[] y) { y = Identity(x) }")
    program = lower(model, plan_of(x=Grid(S8, 0.5)))
    assert run(program, {"x": np.float32([np.inf, -np.inf, np.nan])})["y"].tolist() == [63.5, -64, -64]
