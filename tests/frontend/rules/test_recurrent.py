import numpy as np
import pytest

from qforge.core.errors import UserError
from qforge.core.graph import constant_of, has_weights
from qforge.frontend import original_names
from tests.frontend.models import build, canonical, equivalent, ops, random_feed

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
STEPS, BATCH, FEATURES, WIDTH = 3, 2, 5, 4


def recurrent(op_type, settings="", direction="forward", operands="b", inputs="", steps=STEPS):
    count, rows = 2 if direction == "bidirectional" else 1, GATES[op_type] * WIDTH
    state = (count, BATCH, WIDTH)
    outputs = "y, h, c" if op_type == "LSTM" else "y, h"
    inputs = inputs.replace("STATE", f"float{list(state)}")
    attributes = f'hidden_size={WIDTH}, direction="{direction}" {settings}'
    text = f"""g (float[{steps},{BATCH},{FEATURES}] x {inputs}) => ({outputs}) {{
        [cell] {outputs} = {op_type}<{attributes}>(x, w, r, {operands})
    }}"""
    shapes = {"w": (count, rows, FEATURES), "r": (count, rows, WIDTH), "b": (count, 2 * rows)}
    return build(text, 14, **shapes, learned=state, peep=(count, 3 * WIDTH), short=np.int32([3, 1]))


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op_type", "settings", "operands", "inputs"),
    [
        ("RNN", "", "b", ""),
        ("GRU", "", "b", ""),
        ("GRU", ", linear_before_reset=1", "b", ""),
        ("GRU", "", '"", "", h0', ", STATE h0"),
        ("GRU", ", linear_before_reset=1", "b, short, learned", ""),
        ("GRU", ", clip=0.5", "b", ""),
        ("LSTM", "", "b", ""),
        ("LSTM", "", 'b, "", h0, c0', ", STATE h0, STATE c0"),
        ("LSTM", "", "b, short, learned, learned, peep", ""),
        ("LSTM", ", clip=0.5", "b", ""),
        ("LSTM", ", input_forget=1", "b", ""),
    ],
)
def test_recurrent_ops_unroll_exactly(op_type, settings, operands, inputs, direction):
    model = equivalent(recurrent(op_type, settings, direction, operands, inputs), tolerance=1e-4)
    assert op_type not in ops(model)
    assert all(original_names(node) == ["cell"] for node in model.graph)
    assert all(any(v and constant_of(v) is None for v in node.inputs) for node in model.graph)


def test_custom_activations_and_lengths_given_at_run_time():
    activations = (
        ', activations=["HardSigmoid", "LeakyRelu"], activation_alpha=[0.3, 0.1], activation_beta=[0.4]'
    )
    proto = recurrent("GRU", activations, operands="b, lengths", inputs=", int32[2] lengths")
    feed = {**random_feed(canonical(proto)), "lengths": np.int32([2, 3])}
    assert {"HardSigmoid", "LeakyRelu"} <= set(ops(equivalent(proto, feed, tolerance=1e-4)))


def test_the_input_is_projected_once_and_the_steps_share_their_weights():
    layers = [node for node in canonical(recurrent("LSTM", steps=6)).graph if has_weights(node)]
    assert [node.inputs[1].name for node in layers] == ["w"] + ["r"] * 5


def test_an_activation_that_is_no_onnx_op_leaves_the_node_to_be_listed():
    settings = ', activations=["ScaledTanh"], activation_alpha=[1.0], activation_beta=[2.0]'
    assert ops(canonical(recurrent("RNN", settings))) == ["RNN"]


def test_too_many_steps_are_refused():
    with pytest.raises(UserError, match=r"'cell'.*5000 steps"):
        canonical(recurrent("RNN", steps=5000))
