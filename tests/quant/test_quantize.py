"""The methods together: their order, their cost, and that each of their settings is heeded."""

from collections import Counter
from functools import cache

import numpy as np
import pytest
import torch

from qforge.core.errors import UserError
from qforge.engine import network as engine
from qforge.engine.network import Network
from qforge.export.qdq import to_qdq
from qforge.quant.graph_pass import equalize
from qforge.quant.quantize import quantize
from tests.config.test_every_setting import EFFECTS
from tests.graphs import (
    CPU,
    GENERIC,
    calibrated,
    contents,
    parse,
    quant_config,
    random_samples,
    run_onnx_runtime,
    sqnr_db,
)
from tests.quant.models import assert_sound, every_layer, residual, transformer, two_ways

FEW_STEPS = {"finetune_epochs": 8, "finetune_batch_size": 4}


def planned(model, samples, seed=0, batch_size=None, work_folder=None, **settings):
    config = quant_config(**settings)
    network = equalize(Network(model, CPU), samples, config)
    network.batch_size = batch_size or network.batch_size
    return quantize(network, samples, config, GENERIC, seed, work_folder)


@pytest.mark.parametrize(
    ("method", "widths"),
    [
        ({"calibration_method": "MSE"}, {"activation_bits": 4}),
        ({"calibration_method": "KL"}, {"activation_bits": 4}),
        ({"calibration_method": "Percentile", "observer": {"percentile": 99.8}}, {"activation_bits": 4}),
        ({"enable_bias_correction": True}, {"weight_bits": 3}),
        ({"enable_easy_quant": True}, {"weight_bits": 3}),
        ({"enable_easy_quant": True}, {"activation_bits": 4}),
        ({"enable_solver": True}, {"weight_bits": 3}),
        ({"enable_solver": True}, {"activation_bits": 4}),
    ],
    ids=str,
)
def test_each_method_beats_min_max_with_nearest_rounding_on_new_samples(method, widths):
    model, samples = residual(), random_samples(residual(), 96)
    plain, better = (calibrated(model, samples[:64], **widths, **extra) for extra in ({}, method))
    assert sqnr_db(model, better, samples[64:]) > sqnr_db(model, plain, samples[64:]) + 0.2


@pytest.mark.parametrize("model", [residual, every_layer, transformer, two_ways])
def test_every_method_at_once_beats_none_in_onnx_runtime(model):
    switches = (
        "equalization",
        "smooth_quant",
        "balancing",
        "easy_quant",
        "solver",
        "bias_correction",
        "qdrop",
        "lsq",
    )
    config = quant_config(
        weight_bits=3, calibration_method="MSE", **FEW_STEPS, **{f"enable_{s}": True for s in switches}
    )
    samples = random_samples(model(), 32)
    network = equalize(Network(model(), CPU), samples, config)
    plan = quantize(network, samples, config, GENERIC)
    assert_sound(plan)
    plain = to_qdq(model(), calibrated(model(), samples, weight_bits=3))
    exact, worse, better = (
        run_onnx_runtime(m, samples)["y"] for m in (model(), plain, to_qdq(network.model, plan))
    )
    assert np.linalg.norm(better - exact) < 0.8 * np.linalg.norm(worse - exact)


AWKWARD = {
    "integer_input": (
        "(int64[1,3] x) => (float[1,3,4] y) { e = Gather(w, x)  h = MatMul(e, w)  y = Add(h, e) }"
    ),
    "no_batch_axis": "(float[4] x) => (float[4] y) { h = MatMul(x, w)  r = Relu(h)  y = MatMul(r, w) }",
    "scalar_output": "(float[2,4] x) => (float y) { h = MatMul(x, w)  y = ReduceMax <keepdims = 0> (h) }",
    "no_layer": "(float[2,4] x) => (float[2,4] y) { y = Tanh(x) }",
    "unread_input": "(float[2,4] x, float[3] spare) => (float[2,4] y) { y = MatMul(x, w) }",
    "input_and_constant_as_outputs": (
        "(float[2,4] x) => (float[2,4] s, float[4,4] c, float[2,4] y)"
        " { s = Identity(x)  c = Identity(w)  y = MatMul(x, w) }"
    ),
    "boolean_gate": (
        "(float[4,4] x) => (float[4,4] y)"
        " { h = MatMul(x, w)  above = Greater(h, x)  g = Where(above, x, w)  y = MatMul(g, w) }"
    ),
    "gate_only": (
        "(float[4,4] x) => (float[4,4] y, bool[4,4] above)"
        " { h = MatMul(x, w)  above = Greater(h, x)  y = Tanh(x) }"
    ),
    "constant_times_input": "(float[4,4] x) => (float[4,4] y) { h = MatMul(w, x)  y = MatMul(h, w) }",
    "split": (
        "(float[2,4] x) => (float[1,4] y, float[1,4] b)"
        " { h = MatMul(x, w)  a, b = Split <num_outputs = 2> (h)  y = MatMul(a, w) }"
    ),
    "cpu_tail": (
        "(float[2,4] x) => (float[2,4] y, int64[2,?] z)"
        " { h = MatMul(x, w)  y = MatMul(h, w)  z = NonZero(h) }"
    ),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_every_method_copes_with_an_awkward_graph(case):
    model = parse(f"g {AWKWARD[case]}", w=(4, 4))
    samples = random_samples(model, 8)
    switches = {f"enable_{name}": True for name in ("easy_quant", "solver", "qdrop", "lsq")}
    plan = calibrated(model, samples, finetune_epochs=2, finetune={"fisher": True}, **switches)
    assert_sound(plan)
    exact, rounded = (run_onnx_runtime(m, samples, ["y"])["y"] for m in (model, to_qdq(model, plan)))
    assert np.median(np.abs(rounded - exact)) < 0.03 * np.abs(exact).max()


def test_a_model_exported_at_batch_one_is_batched_and_keeps_its_shapes():
    model = parse(
        "g (float[1,2,31] x) => (float[1,3] y) { c = Conv(x, w)  f = Reshape(c, shape)  y = Gemm(f, v) }",
        w=(4, 2, 1), shape=[1, 124], v=(124, 3),
    )  # fmt: skip
    samples = random_samples(model, 32)
    batched, single = (planned(model, samples, batch_size=size, enable_solver=True) for size in (32, 1))
    for name, grid in single.groups.items():
        assert batched.groups[name].scale == pytest.approx(grid.scale, rel=1e-5)
    assert sqnr_db(model, batched, samples) == pytest.approx(sqnr_db(model, single, samples), abs=1.5)
    assert run_onnx_runtime(to_qdq(model, batched), samples)["y"].shape == (32, 1, 3)


@pytest.mark.parametrize("batch_size", [1, 5])
def test_the_solver_sees_the_same_patches_at_any_batch_size(batch_size):
    samples = random_samples(residual(), 12)
    settings = {"enable_solver": True, "weight_bits": 4, "solver": {"columns": 1, "min_columns_per_input": 4}}
    expected, actual = (planned(residual(), samples, batch_size=n, **settings) for n in (12, batch_size))
    assert np.mean(actual.weights["stem"].codes == expected.weights["stem"].codes) > 0.95


def test_the_seed_alone_decides_the_result_and_the_callers_random_state_is_kept():
    samples = random_samples(residual(), 12)
    settings = {"enable_qdrop": True, "enable_easy_quant": True, "easy_quant": {"columns": 20}, **FEW_STEPS}
    settings["finetune"] = {"holdout": 0, "fisher": True}
    first = contents(planned(residual(), samples, seed=1, **settings))
    state = torch.manual_seed(99).get_state()
    assert contents(planned(residual(), samples, seed=1, **settings)) == first
    assert torch.equal(torch.get_rng_state(), state)
    assert contents(planned(residual(), samples, seed=2, **settings)) != first


@pytest.mark.parametrize("model", [every_layer, transformer])
@pytest.mark.parametrize("bits", [8, 16])
def test_spilling_to_disk_gives_the_same_plan_and_leaves_no_file(model, bits, tmp_path):
    samples, folder = random_samples(model(), 10), tmp_path / "work"
    settings = {"enable_qdrop": True, "activation_bits": bits, "finetune_block_size": 2, **FEW_STEPS}
    settings |= {"finetune": {"holdout": 0}, "batch_size": 3, "work_folder": folder}
    in_memory = planned(model(), samples, **settings)
    assert not folder.exists()
    assert contents(planned(model(), samples, memory_budget_gb=0, **settings)) == contents(in_memory)
    assert list(folder.iterdir()) == []


def chain(depth):
    units = "  ".join(
        f"a{n} = Conv(t{n}, w)  r{n} = Relu(a{n})  b{n} = Conv(r{n}, w)  t{n + 1} = Add(b{n}, t{n})"
        for n in range(depth)
    )
    return parse(f"g (float[1,3,8] t0) => (float[1,3,8] t{depth}) {{ {units} }}", w=(3, 3, 1))


@pytest.fixture
def evaluations(monkeypatch):
    """How often each node's kernel has been called."""
    counts, kernel_for = Counter(), engine.kernel_for

    def counting(node):
        kernel = kernel_for(node)
        return lambda *inputs: counts.update([node]) or kernel(*inputs)

    monkeypatch.setattr(engine, "kernel_for", counting)
    return counts


@pytest.mark.parametrize("method", ["enable_solver", "enable_easy_quant", "enable_brecq", "enable_balancing"])
def test_no_node_runs_more_often_in_a_deeper_network(method, evaluations):
    most = []
    for depth in (4, 10):
        evaluations.clear()
        model = chain(depth)
        planned(
            model, random_samples(model, 4), finetune_epochs=2, finetune={"fisher": True}, **{method: True}
        )
        most.append(max(evaluations.values()))
    assert most[0] == most[1]


def test_calibration_alone_is_one_pass(evaluations):
    planned(residual(), random_samples(residual(), 4), calibration_method="MSE")
    assert set(evaluations.values()) == {1}


def given(**settings):
    """Settings under which a key matters, flattened to dotted names."""
    flat = {"weight_bits": 4, "activation_bits": 4}
    for key, value in settings.items():
        flat |= {f"{key}.{name}": v for name, v in value.items()} if isinstance(value, dict) else {key: value}
    return flat


SAMPLING = given(
    enable_solver=True, solver={"columns": 200, "min_columns_per_input": 1, "max_columns_per_input": 512}
)
WIDE = given(enable_solver=True, solver={"search_inputs": 0, "quick_search_inputs": 0})
QUICK = given(enable_solver=True, solver={"quick_bits": 3})
SOLVING = given(
    enable_solver=True, solver={"search_inputs": 200, "correct_shortcut": True, "pooled_weight": 0}
)
EASY = given(enable_easy_quant=True)
LEARNING = given(
    init="nearest", finetune_block_size=4, **FEW_STEPS,
    finetune={"holdout": 0, "fisher": False, "relative_regularization": True, "bias_rate": 1},
)  # fmt: skip
BRECQ, LSQ = (LEARNING | {f"enable_{name}": True} for name in ("brecq", "lsq"))
MSE = given(calibration_method="MSE")

CHANGES = {
    "solver.restore_gain": (SOLVING, 1.5),
    "finetune.regularization_growth": (BRECQ, 1),
    "finetune.leaning": (BRECQ | {"init": "solve"}, 1),
    "finetune.pooled_weight": (BRECQ, 0),
    "observer.candidates": (MSE, 3),
    "observer.bins": (given(calibration_method="KL"), 256),
    "equalization.sweeps": (given(enable_equalization=True), 1),
    "equalization.balance_strength": (given(enable_balancing=True), 0.05),
    "solver.min_columns_per_input": (SAMPLING, 7),
    "solver.max_columns_per_input": (SAMPLING, 2),
    "solver.scarcity_damping": (SOLVING, 50),
    "solver.smallest_scale": (SOLVING, 0.99),
    "solver.largest_scale": (SOLVING, 3),
    "solver.search_inputs": (SOLVING, 0),
    "solver.error_power": (WIDE, 7),
    "solver.quick_inputs": (QUICK, 10),
    "solver.quick_columns": (QUICK, 50),
    "solver.quick_search_inputs": (QUICK, 0),
    "finetune.step_positions": (BRECQ, 1),
    "solver.pooled_weight": (SOLVING, 30),
    "easy_quant.candidates": (EASY, 3),
    "easy_quant.largest_scale": (EASY, 3),
    "easy_quant.columns": (EASY, 1),
    "finetune.offset_rate": (LSQ, 170),
    "finetune.relative_regularization": (BRECQ, False),
    "finetune.beta_start": (BRECQ, 2.5),
    "finetune.beta_end": (BRECQ, 17),
    "finetune.fisher": (BRECQ | {"finetune_block_size": 2}, True),
}


@cache
def result_of(flat_settings):
    settings = {}
    for key, value in flat_settings:
        section, _, name = key.rpartition(".")
        (settings.setdefault(section, {}) if section else settings)[name] = value
    return contents(planned(residual(), random_samples(residual(), 12), **settings))


@pytest.mark.parametrize("key", CHANGES)
def test_each_setting_changes_the_plan(key):
    settings, value = CHANGES[key]
    assert result_of(tuple((settings | {key: value}).items())) != result_of(tuple(settings.items()))


def test_that_covers_every_setting_that_is_said_to_be_tested_so():
    here = "quant/test_quantize.py::test_each_setting_changes_the_plan"
    assert {key for key, test in EFFECTS.items() if test == here} == {f"quant.{key}" for key in CHANGES}


@pytest.mark.parametrize("method", ["enable_solver", "enable_easy_quant", "enable_bias_correction"])
def test_values_too_large_to_square_are_refused_by_the_layers_name(method):
    samples = [{"x": sample["x"] * 1e25} for sample in random_samples(residual(), 4)]
    with pytest.raises(UserError, match="node 'stem' are too large"):
        planned(residual(), samples, **{method: True})
