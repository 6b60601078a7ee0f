from dataclasses import replace

import numpy as np
import pytest

from qforge.config.schema import DataType, LayerConfig
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.plan import Edge
from qforge.quant.auto.costs import macs
from qforge.quant.sizes import weight_sizes
from tests.graphs import GENERIC, calibrated, parse, random_samples
from tests.quant.auto.mixes import (
    AX650,
    attention_block,
    auto,
    input_type,
    outlier_chain,
    runtime_sqnr_db,
    token_samples,
)

LAYERS = ("first", "second", "third", "fourth")


@pytest.fixture(scope="module")
def chain():
    model = outlier_chain()
    return model, random_samples(model, 32)


@pytest.fixture
def heard():
    with events.listening(recorder := events.Recorder()):
        yield recorder


def wide_layers(result):
    return [name for name in LAYERS if input_type(result.plan, name) == "U16"]


def test_an_sqnr_goal_widens_only_the_layer_that_needs_it(chain):
    model, samples = chain
    fresh = random_samples(model, 16, seed=7)
    result = auto(model, samples, sqnr_db=24)
    assert wide_layers(result) == ["third"]
    assert result.report["met"] and result.report["wide_macs"] == 0.25
    assert next(iter(result.report["most_sensitive"])) == "third"
    assert runtime_sqnr_db(model, result.plan, fresh) > 24
    assert runtime_sqnr_db(model, calibrated(model, samples, AX650), fresh) < 15


def test_a_margin_buys_less_noise_with_what_is_nearly_free(chain):
    bare, safer = (auto(*chain, sqnr_db=24, margin=margin).report for margin in (0, 0.1))
    assert bare["relative_cost"] < safer["relative_cost"] <= 1.1 * bare["relative_cost"]
    assert safer["final"]["sqnr_db"] > bare["final"]["sqnr_db"]


def test_a_goal_that_is_met_already_costs_nothing(chain):
    result = auto(*chain, sqnr_db=0)
    assert result.layer_configs == [] and result.report["relative_cost"] == 1


def test_a_higher_cosine_costs_more(chain):
    loose, tight = (auto(*chain, cosine=cosine).report for cosine in (0.5, 0.999))
    assert loose["relative_cost"] < tight["relative_cost"]
    assert loose["final"]["cosine"] < 0.999 <= tight["final"]["cosine"]


def test_the_users_metric_decides(chain):
    model, samples = chain
    result = auto(
        model, samples, judge=lambda plan: runtime_sqnr_db(model, plan, samples[:4]) / 100, metric=0.24
    )
    assert wide_layers(result) == ["third"] and result.report["final"]["metric"] >= 0.24


def test_a_plan_that_falls_short_of_its_draft_is_widened_again(chain):
    """The first drafts have float weights, so only the real plan shows what 4 bits lose."""
    result = auto(*chain, quant={"weight_bits": 4}, sqnr_db=24)
    assert result.report["met"] and {layer.dtype.bits for layer in result.plan.weights.values()} == {8}


def test_an_unreachable_goal_is_reported_with_a_mix_near_the_best(chain, heard):
    near, far = (auto(*chain, sqnr_db=90, slack_db=slack).report for slack in (0.5, 15))
    assert not near["met"] and "cannot reach SQNR 90.0 dB" in heard.warnings[0]
    assert far["final"]["sqnr_db"] < near["final"]["sqnr_db"] and far["relative_cost"] < near["relative_cost"]


def test_the_default_goal_is_a_good_verdict(chain):
    usual = auto(*chain)
    assert (
        usual.report["goal"] == {"headroom_db": 0} and usual.report["met"] and wide_layers(usual) == ["third"]
    )
    assert auto(*chain, default_sqnr_db=37).report["final"]["sqnr_db"] > 37 > usual.report["final"]["sqnr_db"]


def test_a_budget_is_blamed_only_if_wider_types_would_reach_the_goal(chain, heard):
    strict = auto(*chain, default_sqnr_db=37, default_wide_macs=0.2)
    assert wide_layers(strict) == [] and "max_wide_macs=0.2" in heard.warnings[-1]
    auto(*chain, sqnr_db=90, max_wide_macs=0.25)
    assert "cannot reach" in heard.warnings[-1] and "budget" not in heard.warnings[-1]


def test_the_default_budget_gives_way_to_the_users_own_types(chain):
    entry = LayerConfig(op_type="FullyConnected", data_type=DataType.U16)
    assert auto(*chain, quant={"layer_configs": [entry]}, default_wide_macs=0.5).report["wide_macs"] == 1


@pytest.mark.parametrize(("share", "count"), [(0, 0), (0.3, 1), (1, 4)])
def test_a_budget_alone_buys_the_least_noise(chain, share, count):
    layers = wide_layers(auto(*chain, max_wide_macs=share))
    assert len(layers) == count and ("third" in layers or not count)


def test_a_size_budget_chooses_among_weight_widths(chain):
    model, samples = chain
    narrow = calibrated(model, samples, AX650, weight_bits=4)
    budget = weight_sizes(model, narrow)["weight_bytes"] + 300  # each layer at 8 bits takes 128 more
    result = auto(model, samples, quant={"weight_bits": 4}, max_size_mb=budget / 1e6)
    assert sorted(layer.dtype.bits for layer in result.plan.weights.values()) == [4, 4, 8, 8]
    assert weight_sizes(model, result.plan)["weight_bytes"] <= budget
    assert {entry.weight_data_type for entry in result.layer_configs} == {None, "S8"}


def test_a_size_budget_counts_an_embedding_table():
    result = auto(attention_block(), token_samples(), max_size_mb=0.012)
    assert input_type(result.plan, "place") == "U8" and input_type(result.plan, "norm") == "U16"


def test_a_latency_budget_holds_even_where_moving_data_takes_the_time():
    def latency(model, plan):
        slow = {node.name: 100 if node.op_type == "Transpose" else bool(macs(node)) for node in model.graph}
        return sum(ms * plan.edge_grid(Edge(name, 0)).dtype.bits / 8 for name, ms in slow.items() if ms)

    scheme = replace(AX650, latency_ms=latency)
    tight, ample = (auto(attention_block(), token_samples(), scheme, max_latency_ms=ms) for ms in (150, 210))
    assert tight.report["latency_ms"] <= 150 and input_type(tight.plan, "scores") == "S8"
    assert ample.report["latency_ms"] == 210 and input_type(ample.plan, "scores") == "S16"


def test_the_users_layer_configs_stay(chain):
    entry = LayerConfig(start_tensor_names=["d"], end_tensor_names=["e"], data_type=DataType.U8)
    result = auto(*chain, quant={"layer_configs": [entry]}, max_wide_macs=1)
    assert wide_layers(result) == ["first", "second", "fourth"] and result.layer_configs[0] == entry


def test_nothing_to_choose_is_said(chain, heard):
    result = auto(*chain, replace(AX650, activation_bits=(8,)), sqnr_db=60)
    assert "nothing to choose" in heard.warnings[0] and not result.report["met"]


@pytest.mark.parametrize("scheme", [AX650, GENERIC], ids=["ax650", "generic"])
def test_the_layer_configs_give_the_same_plan_again(scheme):
    model, samples = attention_block(), token_samples(200)
    methods = {"enable_solver": True, "calibration_method": "MSE"}
    result = auto(model, samples, scheme, quant=methods, sqnr_db=38)
    again = calibrated(model, samples[:150], scheme, layer_configs=result.layer_configs, **methods)
    assert result.layer_configs
    assert (again.groups, again.tensors, again.edges) == (
        result.plan.groups,
        result.plan.tensors,
        result.plan.edges,
    )
    for name, layer in again.weights.items():
        np.testing.assert_array_equal(layer.dequantize(), result.plan.weights[name].dequantize())


def test_a_fused_layer_is_selected_by_its_tensors(chain):
    entry = LayerConfig(start_tensor_names=["d"], end_tensor_names=["e"], data_type=DataType.U16)
    assert entry in auto(*chain, sqnr_db=24).layer_configs


def test_a_norm_that_the_model_had_written_out_is_not_selected_by_name():
    text = """norms (float[8, 16] x) => (float[8, 16] y) {
        mean = ReduceMean(x, last)  centred = Sub(x, mean)  squares = Pow(centred, two)
        variance = ReduceMean(squares, last)  safe = Add(variance, epsilon)  spread = Sqrt(safe)
        n = Div(centred, spread)  t = Tanh(n)  [kept] y = LayerNormalization(t, gain)
    }"""
    model = parse(text, last=np.array([-1]), two=2.0, epsilon=1e-5, gain=np.ones(16))
    kept = LayerConfig(layer_name="kept", data_type=DataType.U8)
    result = auto(model, random_samples(model), quant={"layer_configs": [kept]}, max_wide_macs=1)
    by_tensors = LayerConfig(start_tensor_names=["x"], end_tensor_names=["n"], data_type=DataType.U16)
    assert by_tensors in result.layer_configs


def test_every_output_must_meet_the_goal_and_integer_ones_do_no_harm():
    text = """head (float[8, 16] x) => (float[8, 16] boxes, float[8, 16] scores, int64[8, 1] best) {
        [big] wide = Mul(x, hundred)  [squash] small = Sigmoid(x)  [join] both = Concat<axis=0>(wide, small)
        boxes, scores = Split<axis=0, num_outputs=2>(both)  best = ArgMax<axis=1>(x)
    }"""
    model = parse(text, hundred=np.float32(100))
    samples = random_samples(model)
    assert runtime_sqnr_db(model, calibrated(model, samples, AX650), samples, "scores") < 5
    assert runtime_sqnr_db(model, auto(model, samples, sqnr_db=25).plan, samples, "scores") > 25


def test_the_search_settings_take_effect(chain):
    usual = auto(*chain, sqnr_db=30).report
    assert auto(*chain, sqnr_db=30).report == usual
    assert len(auto(*chain, sqnr_db=30, tries=1).report["tries"]) < len(usual["tries"])
    assert auto(*chain, sqnr_db=30, probes=96).report["most_sensitive"] != usual["most_sensitive"]


@pytest.mark.parametrize(
    ("goal", "message"),
    [
        ({"metric": 0.9}, "eval.metric"),
        ({"max_latency_ms": 1}, "no latency model for generic"),
        ({"max_size_mb": 1e-6}, "narrowest mix already takes .* quant.weight_bits"),
    ],
)
def test_an_impossible_request_is_refused(chain, goal, message):
    with pytest.raises(UserError, match=message):
        auto(*chain, GENERIC, **goal)
