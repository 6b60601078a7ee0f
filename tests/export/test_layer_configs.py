import pytest

from qforge.config.schema import DataType, LayerConfig
from qforge.export.layer_configs import layer_configs
from qforge.frontend import canonicalize
from tests.export.models import as_written, classifier, detector, plan_for

U16, FP32 = DataType.U16, DataType.FP32


def types_in(plan):
    places = {**plan.tensors, **plan.edges}
    return {place: plan.groups[group].dtype for place, group in places.items()}, plan.weights.keys()


def test_a_plan_of_defaults_needs_no_entry():
    model = canonicalize(classifier())
    assert layer_configs(model, plan_for(model)) == []
    assert layer_configs(model, plan_for(model, weight_bits=4, activation_bits=4)) == []


def test_a_whole_op_type_goes_by_type_one_node_by_name_and_a_fused_node_by_its_tensors():
    model = canonicalize(
        as_written(
            """g (float[1,4] x) => (y) {
                [first] a = MatMul(x, w)  [inner] b = Tanh(a)  c = Abs(b)  d = Tanh(c)  y = MatMul(d, w)
            }""",
            w=(4, 4),
        )
    )
    asked = [LayerConfig(layer_names=["first", "inner", "n_c"], data_type=U16)]
    assert layer_configs(model, plan_for(model, layer_configs=asked)) == [
        LayerConfig(op_types=["Abs"], data_type=U16),
        LayerConfig(layer_names=["inner"], data_type=U16),
        LayerConfig(start_tensor_names=["x"], end_tensor_names=["a"], data_type=U16),
    ]


def test_attention_is_repeated_as_axeras_recipes_do():
    model = canonicalize(detector())
    said = {
        selected: (entry.data_type, entry.output_data_type)
        for entry in layer_configs(model, plan_for(model, protect=False))
        for selected in (*entry.layer_names, *entry.op_types)
    }
    assert said["n_qkv"] == (None, "S8") and said["n_mixed"] == ("S8", None)
    assert {said[name] for name in ("n_heads", "n_q", "n_logits", "n_weights")} == {("S8", "S8")}
    assert "n_p" not in said and "Softmax" not in said  # the Softmax of the boxes


@pytest.mark.parametrize("build", [classifier, detector])
@pytest.mark.parametrize(
    "asked",
    [
        LayerConfig(start_tensor_names=["DEFAULT"], end_tensor_names=["DEFAULT"], data_type=U16),
        LayerConfig(layer_name="n_c2", data_type=U16),
        LayerConfig(op_type="Conv", data_type=U16),
        LayerConfig(op_type="Add", data_type=FP32),
        LayerConfig(layer_name="n_c1", weight_data_type=FP32, output_data_type=DataType.S16),
    ],
    ids=["all", "one", "type", "island", "weights and output"],
)
def test_reading_the_entries_back_gives_the_same_types(build, asked):
    model = canonicalize(build())
    plan = plan_for(model, layer_configs=[asked])
    assert types_in(plan) != types_in(plan_for(model))
    assert types_in(plan_for(model, layer_configs=layer_configs(model, plan))) == types_in(plan)
