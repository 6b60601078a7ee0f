import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import qforge
from qforge.engine.network import Network
from qforge.quant.learning.training import Training
from qforge.quant.quantize import quantize
from tests.engine import blocks
from tests.graphs import CPU, GENERIC, calibrated, contents, parse, random_samples, sqnr_db
from tests.quant.models import assert_sound, every_layer, linear, residual, transformer, two_ways

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

METHODS = {
    "AdaRound": "enable_adaround",
    "BRECQ": "enable_brecq",
    "QDrop": "enable_qdrop",
    "LSQ": "enable_lsq",
}
each_method = pytest.mark.parametrize("method", METHODS)
ONLY_ROUNDING = {"weight_scale_rate": 0, "bias_rate": 0}
COARSE = {"weight_bits": 3, "activation_bits": 6}


@cache
def training_and_new_samples():
    samples = random_samples(residual(), 64)
    return samples[:48], samples[48:]


def learned(method, model, samples, steps=10, **settings):
    settings = {"init": "nearest", "finetune_batch_size": 8, "finetune_block_size": 4, **COARSE, **settings}
    return calibrated(model, samples, finetune_epochs=steps, **{METHODS[method]: True}, **settings)


@each_method
def test_each_method_beats_nearest_rounding_on_new_samples(method, heard):
    samples, new = training_and_new_samples()
    plan = learned(method, residual(), samples, steps=80)
    assert_sound(plan)
    assert (
        sqnr_db(residual(), plan, new)
        > sqnr_db(residual(), calibrated(residual(), samples, **COARSE), new) + 2
    )
    assert re.match(rf"{method} stem: kept, \+\d+\.\d\d dB on held-out samples", heard.notes[0])


def test_adaround_earns_a_wide_margin_by_choosing_between_neighbouring_codes_alone():
    model, (samples, new) = residual(), training_and_new_samples()
    nearest = calibrated(model, samples, weight_bits=4)
    plan = learned("AdaRound", model, samples, 150, finetune=ONLY_ROUNDING, weight_bits=4, activation_bits=8)
    assert sqnr_db(model, plan, new) > sqnr_db(model, nearest, new) + 3
    assert plan.groups == nearest.groups
    for name, layer in plan.weights.items():
        np.testing.assert_array_equal(layer.scale, nearest.weights[name].scale)
        in_steps = model.graph.node(name).inputs[1].const_value.numpy() / layer.scale[:, None, None, None]
        assert np.abs(layer.codes - in_steps).max() < 1.001


def test_lsq_improves_on_the_solver_only_when_its_weights_are_pulled_onto_their_codes():
    samples, new = training_and_new_samples()
    solved = calibrated(residual(), samples, enable_solver=True, **COARSE)
    pulled, free = (
        learned(
            "LSQ", residual(), samples, 200, init="solve", finetune={"holdout": 0, "regularization": strength}
        )
        for strength in (1.5, 0)
    )
    assert (
        sqnr_db(residual(), pulled, new)
        > max(sqnr_db(residual(), plan, new) for plan in (solved, free)) + 0.1
    )


def test_the_regularisers_curve_is_the_papers_sum(heard):
    """With nothing trained, the one weight off the grid stays a quarter of the way between two codes."""
    model = linear(np.array([[3.0, 1.25]]), np.zeros(1))
    constants = {"relative_regularization": False, "regularization": 0.5, "regularization_growth": 1}
    constants |= {"beta_start": 2, "rounding_rate": 0}
    learned("AdaRound", model, random_samples(model, 4), 1, finetune=constants)
    on_a_code = 1 - 0.98**2  # it starts at 0.99, to have a gradient
    assert heard.scalars["AdaRound/layer/regularizer"] == pytest.approx([0.5 * (0.75 + on_a_code)], rel=1e-4)


@pytest.mark.parametrize("start", [[], ["quant.init=nearest", "quant.finetune_epochs=200"]])
def test_the_documented_schedules_decide_nearly_every_rounding(start, heard):
    """Whatever still lies between two codes at the end is rounded blindly."""
    samples, _ = training_and_new_samples()
    preset = qforge.load_config(["quant=adaround", *start]).quant
    settings = replace(preset, weight_bits=4, finetune_block_size=4, finetune_batch_size=2)
    quantize(Network(residual(), CPU), samples, settings, GENERIC)
    undecided = heard.scalars["AdaRound/stem/undecided"]
    assert undecided[-1] < 0.1 < 0.5 < undecided[0]


def test_the_logged_gain_is_the_one_on_the_held_out_samples(heard):
    samples, _ = training_and_new_samples()
    plan = learned("BRECQ", residual(), samples, 30, finetune={"holdout": 0.25, "pooled_weight": 0})
    before, after = (
        sqnr_db(residual(), p, samples[36:]) for p in (calibrated(residual(), samples, **COARSE), plan)
    )
    assert float(re.search(r"(\S+) dB", heard.notes[0])[1]) == pytest.approx(after - before, abs=0.02)


@each_method
def test_only_the_methods_that_learn_steps_move_grids_and_never_at_the_ends(method):
    samples, _ = training_and_new_samples()
    before = calibrated(residual(), samples, **COARSE).groups
    after = learned(method, residual(), samples, finetune={"holdout": 0}).groups
    moved = {name for name in before if after[name] != before[name]}
    assert moved == (set() if method == "AdaRound" else {"r0", "r1", "c2", "r2"})
    assert method == "LSQ" or all(after[name].zero_point == before[name].zero_point for name in before)


@each_method
@pytest.mark.parametrize("bits", [2, 16])
@pytest.mark.parametrize("symmetric", [True, False])
def test_learning_starts_exactly_where_the_solver_ended(method, bits, symmetric):
    model, samples = every_layer(), random_samples(every_layer(), 4)
    settings = {"weight_bits": bits, "symmetric_weights": symmetric, "activation_bits": 8}
    solved = calibrated(model, samples, enable_solver=True, **settings)
    plan = learned(
        method, model, samples, 1, init="solve", finetune_lr=1e-12, finetune={"holdout": 0}, **settings
    )
    assert contents(plan) == contents(solved)


@pytest.mark.parametrize("method", ["LSQ", "QDrop"])
@pytest.mark.parametrize("rate", [1, 1e3, 1e30])
def test_a_diverged_block_with_two_inputs_is_restored_and_reported(method, rate, heard):
    samples = random_samples(two_ways(), 16)
    plan = learned(method, two_ways(), samples, finetune_lr=rate, weight_bits=8, finetune={"holdout": 0.25})
    assert contents(plan) == contents(calibrated(two_ways(), samples, activation_bits=6))
    *by_block, summary = heard.notes
    assert all(re.match(rf"{method} \w+: (rolled back|stopped halfway), ", note) for note in by_block)
    assert by_block and summary == f"{method} improved 0 of 1 block. See details.log."
    assert heard.warnings == []


@pytest.mark.parametrize("method", ["LSQ", "BRECQ"])
@pytest.mark.parametrize("rate", [1, 15, 100, 1e30])
@pytest.mark.parametrize("steps", [1, 4])
def test_without_roll_back_scales_still_stay_positive_and_finite(method, rate, steps):
    samples, _ = training_and_new_samples()
    assert_sound(learned(method, residual(), samples[:4], steps, finetune_lr=rate, finetune={"holdout": 0}))


def test_without_held_out_samples_a_worse_result_is_kept(heard):
    samples, _ = training_and_new_samples()
    learned("LSQ", residual(), samples, finetune_lr=0.3, weight_bits=8, finetune={"holdout": 0})
    assert re.match(r"LSQ stem: kept, -.* on training samples", heard.notes[0])


@pytest.mark.parametrize("model", [every_layer, transformer, two_ways])
@pytest.mark.parametrize("count", [1, 3])
def test_any_graph_learns_from_few_samples_with_fisher_weights(model, count, heard):
    samples = random_samples(model(), count)
    assert_sound(learned("QDrop", model(), samples, 3, finetune={"fisher": True}, finetune_block_size=2))
    assert (by_block := heard.notes[:-1])
    assert all("dB on" in note or "stopped halfway" in note for note in by_block)


@pytest.mark.parametrize("fisher", [False, True])
def test_a_layer_that_reaches_no_float_output_is_no_obstacle(fisher):
    model = parse(
        """g (float[1,4] x) => (int64[1,1] best, float[1,4] t) {
            scores = Gemm(x, w)  t = Tanh(x)  best = ArgMax <axis = 1> (scores)
        }""",
        w=(4, 4),
    )
    assert_sound(learned("BRECQ", model, random_samples(model, 8), 2, finetune={"fisher": fisher}))


def test_nothing_is_learned_at_rate_zero(heard):
    samples, _ = training_and_new_samples()
    plan = learned("BRECQ", residual(), samples, finetune_lr=0)
    assert contents(plan) == contents(calibrated(residual(), samples, **COARSE))
    assert heard.notes == ["BRECQ stem: nothing to learn.", "BRECQ improved 0 of 1 block. See details.log."]


def test_the_fullest_rounding_method_runs_and_then_lsq(heard):
    samples, _ = training_and_new_samples()
    learned("LSQ", residual(), samples, 2, enable_adaround=True, enable_brecq=True)
    assert heard.notes[0] == "AdaRound is part of BRECQ, so it does not run by itself."
    assert [note.split(":")[0] for note in heard.notes[1:3]] == ["BRECQ stem", "LSQ stem"]


def test_an_activation_that_qdrop_always_leaves_in_float_teaches_its_grid_nothing():
    samples, _ = training_and_new_samples()
    plan = learned("QDrop", residual(), samples, finetune={"drop_probability": 1, "holdout": 0})
    assert plan.groups == calibrated(residual(), samples, **COARSE).groups


@pytest.mark.parametrize(("holdout", "steps"), [(0.25, blocks.STEPS // 2), (0, blocks.STEPS)])
def test_a_block_that_is_losing_on_held_out_samples_stops_halfway(holdout, steps, heard, monkeypatch):
    taken, step = [], Training.step
    monkeypatch.setattr(Training, "step", lambda self: (taken.append(self), step(self)))
    blocks.plan_for(blocks.settings_for("adaround", holdout=holdout, bias_rate=1e4))
    assert taken.count(taken[0]) == steps
    assert any("stopped halfway" in note for note in heard.notes) == bool(holdout)


def test_a_block_that_ends_before_a_flat_activation_keeps_its_range():
    """Clipping the far negative inputs of the Sigmoid is no error, so there is nothing to win back."""
    model = parse(
        "g (float[8,6] x) => (float[8,6] y, float[8,6] z)"
        " { h = MatMul(x, w)  a = MatMul(x, v)  y = Sigmoid(h)  z = Abs(a) }",
        w=20 * np.eye(6), v=(6, 6),
    )  # fmt: skip
    samples = random_samples(model, 32)
    settings = {"finetune_block_size": 1, "finetune": {"holdout": 0, "step_rate": 20}}
    before, after = (learned("BRECQ", model, samples, count, **settings) for count in (0, 60))
    assert after.tensor_grid("h").scale < 1.3 * before.tensor_grid("h").scale


@pytest.mark.parametrize(("weight_bits", "trains"), [(3, True), (12, False)])
def test_adaround_skips_a_block_whose_error_is_not_the_weights(weight_bits, trains, monkeypatch):
    iterations = []
    monkeypatch.setattr(Training, "load", lambda self, number: iterations.append(number))
    model = residual()
    settings = {"weight_bits": weight_bits, "activation_bits": 6, "finetune_epochs": 2}
    calibrated(model, random_samples(model, 16), enable_adaround=True, **settings)
    assert bool(iterations) == trains
