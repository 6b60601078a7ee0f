import pytest

from qforge.core.errors import UserError
from qforge.core.plan import Edge
from qforge.export.qdq import to_qdq
from qforge.quant.annotate import annotate
from tests.graphs import (
    GENERIC,
    calibrated,
    layer_config,
    parse,
    quant_config,
    random_samples,
    run_onnx_runtime,
)
from tests.quant.models import every_layer, residual


def placed(model, **settings):
    return annotate(model.graph, quant_config(**settings), GENERIC).plan


def sharing(plan):
    groups = [{name for name, its in plan.tensors.items() if its == group} for group in plan.groups]
    return sorted(sorted(members) for members in groups if len(members) > 1)


def test_the_tensor_before_a_fused_relu_has_no_grid():
    plan = placed(residual())
    assert set(plan.tensors) == {"x", "r0", "r1", "c2", "r2", "y"}
    assert plan.edges == {
        ("stem", 0): "x", ("first", 0): "r0", ("second", 0): "r1", ("add", 0): "c2", ("add", 1): "r0",
        ("head", 0): "r2",
    }  # fmt: skip


def test_disable_quant_optimization_rounds_before_the_relu_too():
    plan = placed(residual(), disable_quant_optimization=True)
    assert set(plan.tensors) - set(placed(residual()).tensors) == {"c0", "c1", "s"}


@pytest.mark.parametrize("rest", ["z = Add(c, r)", "z = Identity(c)"])
def test_a_second_reader_keeps_a_layer_apart_from_its_relu(rest):
    model = parse(
        f"""g (float[1,2,2] x) => (float[1,2,2] r, float[1,2,2] z) {{
            [conv] c = Conv(x, w)  r = Relu(c)  {rest}
        }}""",
        w=(2, 2, 1),
    )
    assert model.graph.node("conv").outputs[0].name in placed(model).tensors


def test_tensors_that_only_move_share_a_grid():
    assert sharing(placed(every_layer())) == [["c1", "joined", "r0"], ["pooled", "rows", "silu"]]


@pytest.mark.parametrize("join", ["Add", "Concat <axis = 1>"])
@pytest.mark.parametrize("operands", ["a, up", "up, a"])
def test_a_cycle_of_sharing_ends_and_does_not_depend_on_order(join, operands):
    model = parse(
        f"""g (float[1,2,4,4] x) => (float[1,C,4,4] y) {{
            a = Conv(x, w)  b = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (a)
            up = Resize(b, "", twice)  y = {join} ({operands})
        }}""",
        w=(2, 2, 1, 1),
        twice=[1.0, 1, 2, 2],
    )
    assert sharing(placed(model)) == [["a", "b", "up"] + ["y"] * (join != "Add")]


def test_integers_and_settings_get_no_grid():
    model = parse(
        """g (int64[1,3] ids) => (float[1,3,4] y, int64[1,3,1] best) {
            [look_up] e = Gather(table, ids)  [clip] y = Clip(e, "", most)  best = ArgMax <axis = 2> (y)
        }""",
        table=(5, 4),
        most=0.5,
    )
    plan = placed(model)
    assert set(plan.tensors) == {"e", "y"}
    assert [edge for edge in plan.edges if edge.node in ("look_up", "clip")] == [("look_up", 0), ("clip", 0)]


def test_a_tensor_is_written_for_its_widest_reader_and_the_other_requantizes():
    plan = placed(residual(), layer_configs=[layer_config(layer_name="add", data_type="U16")])
    assert str(plan.tensor_grid("r0").dtype) == "U16"
    assert not plan.requantizes(Edge("add", 1), "r0")
    assert plan.requantizes(Edge("first", 0), "r0")
    assert str(plan.edge_grid(Edge("first", 0)).dtype) == "U8"


def test_a_relu_still_clips_when_activations_are_symmetric():
    model = parse(
        "g (float[1,4] x) => (float[1,4] y) { h = Gemm(x, w)  r = Relu(h)  y = Gemm(r, ones) }",
        w=(4, 4),
        ones=[[1.0] * 4] * 4,
    )
    samples = random_samples(model)
    qdq = to_qdq(model, calibrated(model, samples, symmetric_activations=True))
    assert run_onnx_runtime(qdq, samples)["y"].min() >= 0


def stateful():
    return parse(
        """g (float[1,2] x, float[1,2] h) => (float[1,2] next, float[1,1] y) {
            next = Add(x, h)  y = Gemm(next, w)
        }""",
        w=(2, 1),
    )


def test_a_state_pair_shares_a_grid():
    assert sharing(placed(stateful())) == []
    assert sharing(placed(stateful(), state_pairs={"next": "h"})) == [["h", "next"]]


@pytest.mark.parametrize(
    ("pairs", "message"),
    [({"nxt": "h"}, "no output 'nxt'.*'next'"), ({"next": "y"}, "no input 'y'"), ({"y": "h"}, r"\[1, 1\]")],
)
def test_a_wrong_state_pair_is_named(pairs, message):
    with pytest.raises(UserError, match=f"quant.state_pairs.*{message}"):
        placed(stateful(), state_pairs=pairs)
