"""Schemes that compute in FP16, dictate their types, or snap their scales."""

import numpy as np
import onnx_ir as ir
import pytest
import torch

from qforge.core.plan import Datapath, Edge, Grid, IntType, QuantPlan, round_to_half
from qforge.core.scheme import Integers, Scheme
from qforge.export.qdq import to_qdq
from qforge.lowering import lower
from qforge.quant.fake_quantized import through_half
from qforge.quant.plan_file import load_plan, save_plan
from qforge.quant.sizes import weight_sizes
from qforge.quant.weights import snap_scale
from qforge.runtime import simulator
from tests.graphs import calibrated, layer_config, parse, random_samples, run_onnx_runtime, run_torch, sqnr_db
from tests.targets.generic.compiled import STRICT, assert_same_as_simulator

LAYERS = ("Conv", "ConvTranspose", "FullyConnected")
S16, U8 = IntType(16, signed=True), IntType(8, signed=False)
INPUTS_ONLY = Scheme(
    "inputs only", (8,), (8,), integers=Integers.LAYER_INPUTS,
    datapath=Datapath(accumulator_mantissa=10, per_tensor_ops=("FullyConnected",)),
)  # fmt: skip
HALF = Scheme(
    "half", integers=Integers.NOWHERE, datapath=Datapath(per_tensor_ops=LAYERS),
    weight_type=lambda node: U8 if node.op_type == "FullyConnected" else None,
)  # fmt: skip
POWERS = Scheme(
    "powers", (8, 16), (16,), activation_type=S16, datapath=Datapath(0, 0, LAYERS, integer_bias=False),
    weight_type=lambda node: IntType(16 if node.op_type == "Conv" else 8, signed=True),
)  # fmt: skip
SCHEMES = pytest.mark.parametrize("scheme", [INPUTS_ONLY, HALF, POWERS], ids=lambda scheme: scheme.name)
LEARNS = {"finetune_epochs": 20, "finetune_batch_size": 4}


@pytest.fixture(scope="module")
def model():
    text = """g (float[1,3,6,6] x) => (float[1,5] y) {
        [conv] c = Conv<pads=[1,1,1,1]>(x, w, b)
        r = Relu(c)
        t = Tanh(r)
        [scale] m = Mul(t, k)
        [sum] s = Add(m, r)
        f = Flatten(s)
        [dense] y = Gemm<transB=1>(f, v, d)
    }"""
    return parse(text, w=(4, 3, 3, 3), b=(4,), k=(1, 4, 6, 6), v=(5, 144), d=(5,))


@pytest.fixture(scope="module")
def samples(model):
    return random_samples(model, 64)


def accumulator_scales(plan):
    return np.concatenate(
        [layer.bias_scale(plan.edge_grid(Edge(name, 0)).scale) for name, layer in plan.weights.items()]
    )


def test_only_the_inputs_of_layers_get_a_grid(model, samples):
    plan = calibrated(model, samples, INPUTS_ONLY)
    assert set(plan.edges) == {Edge("conv", 0), Edge("dense", 0)} and not plan.tensors
    assert plan.half_tensors == set("xcrtmsfy") and plan.half_edges == {Edge("scale", 1)}
    assert [len(plan.weights[name].scale) for name in ("conv", "dense")] == [4, 1]
    assert all(layer.integer_bias for layer in plan.weights.values())


def test_a_layer_that_is_asked_for_fp32_runs_in_fp16(model, samples):
    entry = layer_config(layer_name="conv", data_type="FP32")
    plan = calibrated(model, samples, INPUTS_ONLY, layer_configs=[entry])
    assert set(plan.weights) == {"dense"} and {Edge("conv", 1), Edge("conv", 2)} <= plan.half_edges


def test_a_half_scheme_compresses_the_weights_that_it_names(model, samples):
    plan = calibrated(model, samples, HALF, enable_solver=True)
    [(name, layer)] = plan.weights.items()
    assert (name, layer.dtype, layer.scale.size, plan.groups) == ("dense", U8, 1, {})
    assert np.array_equal(layer.bias, layer.bias.astype(np.float16))
    assert weight_sizes(model, plan)["weight_bytes"] == 2 * (108 + 4 + 144 + 5) + 720 + 4


@SCHEMES
def test_torch_onnx_runtime_and_the_simulator_agree(model, samples, scheme):
    plan, few = calibrated(model, samples, scheme), samples[:4]
    expected = run_onnx_runtime(to_qdq(model, plan), few, ["s", "y"])
    program = lower(model, plan)
    simulated = {name: np.stack([simulator.run(program, x, [name])[name] for x in few]) for name in "sy"}
    exact = run_torch(model, few, None, ["s"])["s"]
    for found in (run_torch(model, few, plan, ["s", "y"]), simulated):
        assert np.mean(found["s"] != expected["s"]) < 0.1 * np.mean(exact != expected["s"])
        np.testing.assert_allclose(found["y"], expected["y"], atol=3e-3)
    if scheme.computes_in_half:
        assert np.array_equal(expected["y"], expected["y"].astype(np.float16))


def test_the_c_source_rounds_to_fp16_as_the_simulator_does(model, samples, tmp_path):
    cases = {
        scheme.name: (lower(model, calibrated(model, samples, scheme)), samples[0])
        for scheme in (INPUTS_ONLY, HALF)
    }
    assert_same_as_simulator(cases, tmp_path, STRICT)


@SCHEMES
def test_the_plan_file_keeps_it_all(model, samples, scheme, tmp_path):
    plan = calibrated(model, samples, scheme)
    save_plan(plan, tmp_path / "plan")
    loaded = load_plan(tmp_path / "plan")
    for part in ("half_tensors", "half_edges", "datapath"):
        assert getattr(loaded, part) == getattr(plan, part)


@pytest.mark.parametrize(
    "method",
    [
        {},
        {"enable_solver": True},
        {"enable_easy_quant": True},
        {"enable_lsq": True, **LEARNS},
        {"enable_brecq": True, **LEARNS},
    ],
    ids=["nearest", "solve", "easyquant", "lsq", "brecq"],
)
def test_every_method_leaves_scales_that_the_hardware_has(model, samples, method):
    plan = calibrated(model, samples, POWERS, **method)
    scales = [*(grid.scale for grid in plan.groups.values()), *accumulator_scales(plan)]
    assert set(np.frexp(scales)[0]) == {0.5} and {grid.dtype for grid in plan.groups.values()} == {S16}
    assert sqnr_db(model, plan, samples) > sqnr_db(model, calibrated(model, samples, POWERS), samples) - 0.5

    plan = calibrated(model, samples, INPUTS_ONLY, **method)
    assert (accumulator_scales(plan).view(np.uint32) & 0x1FFF).max() <= 2


def test_snapping_never_lowers_a_scale_and_settles_at_once():
    rng, node = np.random.default_rng(0), ir.node("Conv", [], name="n")
    for step in np.exp(rng.uniform(-12, 3, 20)).astype(np.float32):
        plan = QuantPlan(
            {"g": Grid(U8, float(step))}, edges={Edge("n", 0): "g"}, datapath=INPUTS_ONLY.datapath
        )
        scale = np.exp(rng.uniform(-15, 2, 500)).astype(np.float32)
        snapped = snap_scale(node, scale, plan)
        assert (snapped / scale > 1 - 2e-6).all() and (snapped / scale < 1 + 2**-10 + 1e-6).all()
        assert ((snapped * step).view(np.uint32) & 0x1FFF).max() <= 2
        assert np.array_equal(snap_scale(node, snapped, plan), snapped)


def test_fp16_saturates_and_lets_small_gradients_through():
    x = torch.tensor([1 + 2**-11, 1 + 3 * 2**-11, 1e-8, -1e9], requires_grad=True)
    y = through_half(x)
    assert y.tolist() == round_to_half(x.detach().numpy()).tolist() == [1, 1 + 2**-9, 0, -65504]
    y.backward(torch.full_like(y, 2.0**-40))
    assert x.grad.tolist() == [2.0**-40] * 3 + [0]


@pytest.mark.parametrize(
    ("scheme", "settings", "named"),
    [
        (HALF, {"activation_bits": 4}, "quant.activation_bits"),
        (POWERS, {"weight_bits": 4}, "quant.weight_bits"),
        (POWERS, {"layer_configs": [layer_config(op_type="Tanh", data_type="U8")]}, "quant.layer_configs"),
        (
            INPUTS_ONLY,
            {"layer_configs": [layer_config(op_type="Tanh", data_type="S8")]},
            "quant.layer_configs",
        ),
        (INPUTS_ONLY, {"highest_mix_precision": True}, "quant.highest_mix_precision"),
    ],
)
def test_a_setting_that_the_hardware_overrules_is_named(model, samples, scheme, settings, named, heard):
    calibrated(model, samples[:2], scheme)
    assert not heard.warnings
    calibrated(model, samples[:2], scheme, **settings)
    assert named in heard.warnings[0]
