import json
from collections import Counter

import numpy as np
import pytest

from qforge.core.errors import CheckFailed
from qforge.core.graph import constant_of
from qforge.core.op_traits import ROW_NORMS
from qforge.engine.network import Network
from qforge.methods import bases
from qforge.quant import graph_pass
from qforge.quant.auto.costs import macs
from qforge.quant.equalize.added_nodes import is_added
from qforge.quant.equalize.heads import find_heads
from qforge.quant.equalize.streams import find_streams
from qforge.quant.graph_pass import equalize
from tests.analysis.builds import project
from tests.graphs import (
    CPU,
    GENERIC,
    calibrated,
    parse,
    quant_config,
    random_samples,
    run_onnx_runtime,
    sqnr_db,
)
from tests.methods.transformers import FAMILIES, exported, samples_for, transformer

ALL = {"enable_rotation": True, "enable_splitting": True, "enable_balancing": True}


def rewritten(family, keeps_shapes_free=False, **switches):
    settings = quant_config(**{"protect": True} | switches)
    return equalize(
        Network(transformer(family), CPU), samples_for(family), settings, GENERIC, keeps_shapes_free
    ).model


def added(model):
    return Counter(node.op_type for node in model.graph if is_added(node))


def assert_same_outputs(before, after, samples):
    expected, actual = (run_onnx_runtime(model, samples)["y"] for model in (before, after))
    np.testing.assert_allclose(actual, expected, atol=2e-4 * np.abs(expected).max())


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_keeps_the_outputs_of_its_export(family):
    result = rewritten(family, **ALL)
    assert added(result)["Add"] == 2
    assert_same_outputs(exported(family), result, samples_for(family, 3, seed=7))


@pytest.mark.parametrize(
    ("family", "new_layers"),
    [("vit", 0), ("vit_in_batches", 0), ("gpt", 0), ("llama", 0),
     ("dinov2", 1), ("svtr", 1), ("whisper", 2), ("tied_llama", 2)],
)  # fmt: skip
def test_norms_stay_the_same_ops_and_lose_their_gains(family, new_layers):
    model, result = transformer(family), rewritten(family, enable_rotation=True)
    assert added(result) == Counter(FullyConnected=new_layers)
    assert [n.op_type for n in result.graph if not is_added(n)] == [n.op_type for n in model.graph]
    assert all((constant_of(n.inputs[1]) == 1).all() for n in result.graph if n.op_type in ROW_NORMS)


def test_a_stream_that_norms_write_is_balanced_where_it_is_narrowed():
    assert added(rewritten("bert", enable_rotation=True, enable_balancing=True)) == Counter(Mul=4)
    assert not added(rewritten("bert", enable_balancing=True, protect=False))


@pytest.mark.parametrize("family", FAMILIES)
def test_heads_are_found_unless_a_rotary_embedding_is_in_the_way(family):
    found = list(find_heads(Network(transformer(family), CPU)))
    assert [(scores is None, context is None) for scores, context in found] == [
        ("llama" in family, False)
    ] * 2
    assert all(pair.may_shift for pairs in found for pair in pairs if pair)


def test_keys_and_values_lose_their_means():
    result = rewritten("bert", enable_rotation=True)
    names = [pair.first.layer.outputs[0].name for pairs in find_heads(Network(result, CPU)) for pair in pairs]
    for values in run_onnx_runtime(result, samples_for("bert"), names).values():
        assert np.abs(values.mean((0, 1, 2))).max() < 1e-3 * values.std()


@pytest.mark.parametrize(
    ("family", "switch", "others"),
    [
        ("vit", "enable_rotation", {"enable_splitting": True}),
        ("llama", "enable_rotation", {"enable_splitting": True}),
        ("vit", "enable_splitting", {"enable_rotation": True}),
        ("llama", "enable_splitting", {"enable_rotation": True}),
        ("bert", "enable_balancing", {"enable_splitting": True}),
    ],
)
def test_each_pass_helps_where_it_is_meant_to(family, switch, others):
    before, after = (
        sqnr_db(model, calibrated(model, samples_for(family, 32), protect=True), samples_for(family, seed=7))
        for model in (rewritten(family, **others), rewritten(family, **others, **{switch: True}))
    )
    assert after > before + 2


def test_splitting_adds_no_macs_and_only_goes_where_its_sum_is_wide():
    model = transformer("vit")
    assert sum(map(macs, rewritten("vit", enable_splitting=True).graph)) == sum(map(macs, model.graph))
    assert rewritten("vit", enable_splitting=True, protect=False) is model
    assert rewritten("vit", enable_splitting=True, activation_bits=16) is model


def test_no_node_is_added_for_a_build_with_other_shapes():
    result = rewritten("bert", keeps_shapes_free=True, **ALL)
    assert result is not transformer("bert") and not added(result)


STREAM = """g (float[1,16,16] x) => (float[] y) {{
    a = MatMul(x, w)  {}  n = LayerNormalization(s, gain, gain)  y = MatMul(n, w)
}}"""
INTO_A_NORM = {
    "constant_row": ("s = Add(a, k)", (16,), True),
    "constant_column": ("s = Sub(k, a)", (16, 1), True),
    "row_mask": ("m = Mul(a, k)  s = Add(m, a)", (16, 1), True),
    "channel_factors": ("m = Mul(a, k)  s = Add(m, a)", (16,), False),
    "divided_by_it": ("m = Div(k, a)  s = Add(m, a)", (1,), False),
    "some_tokens": ("s = Gather <axis = 1> (a, k)", [3, 1], True),
    "shuffled_channels": ("g = Gather <axis = 2> (a, k)  s = Add(g, a)", list(range(16))[::-1], False),
    "transposed": ("t = Transpose <perm = [0, 2, 1]> (a)  s = Add(t, a)", (1,), False),
    "mean_of_tokens": ("m = ReduceMean(a, k)  s = Add(m, a)", [1], True),
    "mean_of_channels": ("m = ReduceMean(a, k)  s = Add(m, a)", [2], False),
    "activation_reads_it": ("r = Relu(a)  b = MatMul(r, w)  s = Add(a, b)", (1,), False),
}


@pytest.mark.parametrize("case", INTO_A_NORM)
def test_a_stream_is_rotated_only_through_what_commutes(case):
    nodes, constant, commutes = INTO_A_NORM[case]
    model = parse(STREAM.format(nodes), w=(16, 16), gain=(16,), k=constant)
    assert any(not stream.entries for stream in find_streams(model.graph)) == commutes
    result = equalize(Network(model, CPU), random_samples(model, 2), quant_config(enable_rotation=True)).model
    assert_same_outputs(model, result, random_samples(model, 2, seed=7))


@pytest.mark.parametrize("size", [2, 3, 16, 45])
def test_the_rotation_keeps_lengths_and_means(size):
    rotation = bases.rotation_about_ones(size)
    np.testing.assert_allclose(rotation @ rotation.T, np.eye(size), atol=1e-12)
    np.testing.assert_allclose(rotation.sum(0), 1)


def test_a_tie_that_the_last_bits_break_is_no_fault_of_a_pass(monkeypatch):
    model = parse(
        """g (float[1,4] x) => (float[] y) {
            s = MatMul(x, w)  values, places = TopK(s, one)  y = GatherElements <axis = 1> (x, places)
        }""",
        w=np.ones((4, 4)), one=[1],
    )  # fmt: skip

    class Nudge(graph_pass.GraphPass):
        def rewrite(self, problem):
            problem.bias(problem.network.nodes[0])[2] += nudge
            return problem.result()

    monkeypatch.setattr(graph_pass, "chosen_methods", lambda *_: [Nudge])
    nudge, given = 1e-5, (Network(model, CPU), random_samples(model, 2), quant_config())
    assert equalize(*given).model is not model
    nudge = 1
    with pytest.raises(CheckFailed):
        equalize(*given)


def test_the_layer_configs_of_a_build_may_name_added_nodes(tmp_path):
    made = project(tmp_path, exported("bert"), samples_for("bert"))
    settings = {f"quant__{key}": True for key in ALL} | {"target_hardware": "AX650"}
    first = made.build("first", **settings, quant__enable_auto=True, quant__auto__max_wide_macs=0.5).metrics
    text = (tmp_path / "first/quant/layer_configs.json").read_text()
    assert '"qforge/' in text
    entries = json.loads(text)["layer_configs"]
    again = made.build("again", **settings, quant__layer_configs=entries).metrics
    assert (again["latency_ms"], again["outputs"]) == (first["latency_ms"], first["outputs"])
    uniform = made.build("uniform", target_hardware="AX650", quant__protect=False).metrics
    assert first["protection"]["unprotected_latency_ms"] == pytest.approx(uniform["latency_ms"], rel=0.01)
    simulated, exact = made.run(tmp_path / "first/compiled.qfx")["y"], made.run()["y"]
    assert np.linalg.norm(simulated - exact) < 0.05 * np.linalg.norm(exact)
