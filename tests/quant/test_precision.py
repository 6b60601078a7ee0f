from dataclasses import replace

import numpy as np
import pytest

from qforge.core.errors import UserError
from qforge.core.plan import Edge
from qforge.core.scheme import Scheme
from qforge.quant.annotate import annotate
from tests.graphs import GENERIC, layer_config, parse, quant_config
from tests.quant.models import residual, transformer

CHIP = Scheme(
    "Chip", weight_bits=(4, 8), activation_bits=(8, 16), narrow_weights=True, asymmetric_weights=False,
    signed_matmul=True, float_ops=frozenset({"Softmax"}),
)  # fmt: skip
LAYERS = ("stem", "first", "second", "head")


class Types:
    """The types that an annotation gives, as text."""

    def __init__(self, model, *entries, scheme=GENERIC, **settings):
        config = quant_config(layer_configs=[layer_config(**entry) for entry in entries], **settings)
        annotation = annotate(model.graph, config, scheme)
        self._plan = annotation.plan
        self._weights = {node.name: dtype for node, dtype in annotation.weight_types.items()}

    def read_by(self, *nodes):
        return self._spelt(self._plan.edge_grid(Edge(node, 0)) for node in nodes)

    def written(self, *tensors):
        return self._spelt(map(self._plan.tensor_grid, tensors))

    def weights(self, *nodes):
        return " ".join(str(self._weights.get(node, "FP32")) for node in nodes)

    def _spelt(self, grids):
        return " ".join(str(grid.dtype) if grid else "FP32" for grid in grids)


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ({"layer_name": "first"}, "U8 U16 U8 U8 U8"),
        ({"layer_names": ["stem", "add"]}, "U16 U8 U8 U8 U16"),
        ({"op_type": "Add"}, "U8 U8 U8 U8 U16"),
        ({"op_types": ["Conv", "Add"]}, "U16 U16 U16 U16 U16"),
        ({"start_tensor_names": ["r0"], "end_tensor_names": ["c2"]}, "U8 U16 U16 U8 U8"),
        ({"start_tensor_names": ["r1"], "end_tensor_names": ["DEFAULT"]}, "U8 U8 U16 U16 U16"),
        ({"start_tensor_names": ["DEFAULT"], "end_tensor_names": ["r1"]}, "U16 U16 U8 U8 U8"),
    ],
)
def test_each_selector_picks_its_layers(selector, expected):
    assert Types(residual(), {**selector, "data_type": "U16"}).read_by(*LAYERS, "add") == expected


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_name_beats_op_type_beats_subgraph_in_any_order(order):
    entries = [
        {"layer_name": "first", "data_type": "S8"},
        {"op_type": "Conv", "data_type": "S16"},
        {"start_tensor_names": ["DEFAULT"], "end_tensor_names": ["DEFAULT"], "data_type": "U16"},
    ]
    assert Types(residual(), *(entries[n] for n in order)).read_by("first", "head", "add") == "S8 S16 U16"


def test_of_equal_entries_the_last_wins_field_by_field():
    first = {"layer_name": "head", "data_type": "U16", "weight_data_type": "S4"}
    types = Types(residual(), first, {"layer_name": "head", "data_type": "S8"})
    assert (types.read_by("head"), types.weights("head")) == ("S8", "S4")


@pytest.mark.parametrize(
    "selector",
    [{"layer_name": "bn"}, {"layer_name": "conv"}, {"op_type": "BatchNormalization"}, {"op_type": "Conv"}],
)
def test_a_folded_node_is_found_by_its_original_name_or_type(selector):
    model = parse(
        """g (float[1,2,3] x) => (float[1,2,3] y) {
            [conv] c = Conv(x, w)  [bn] n = BatchNormalization(c, v, b, b, v)  [tanh] y = Tanh(n)
        }""",
        w=(2, 2, 1), v=np.array([1.0, 2]), b=(2,),
    )  # fmt: skip
    assert Types(model, {**selector, "data_type": "U16"}).written("x", "y") == "U16 U8"


@pytest.mark.parametrize(
    "selector", [{"op_type": "Silu"}, {"op_type": "Swish"}, {"op_type": "Sigmoid"}, {"layer_name": "gate"}]
)
def test_a_fused_op_is_found_by_its_new_type_or_its_parts(selector):
    model = parse("g (float[1,2] x) => (float[1,2] y) { t = Tanh(x)  [gate] g = Sigmoid(t)  y = Mul(t, g) }")
    assert Types(model, {**selector, "data_type": "S16"}).written("x", "t") == "U8 S16"


@pytest.mark.parametrize("dtype", ["U8", "S8", "U16", "S16", "FP32"])
def test_data_type_sets_the_input_and_output_data_type_the_output(dtype):
    entry = {"layer_name": "second", "data_type": dtype}
    types = Types(residual(), entry, activation_bits=6)
    assert (types.read_by("second", "add"), types.written("r1", "c2")) == (f"{dtype} U6", f"{dtype} U6")
    types = Types(residual(), {"layer_name": "second", "output_data_type": dtype}, activation_bits=6)
    assert (types.read_by("second", "add"), types.written("r1", "c2")) == ("U6 U6", f"U6 {dtype}")


def test_a_layers_output_type_passes_through_its_fused_relu():
    assert Types(residual(), {"layer_name": "first", "output_data_type": "U16"}).written("r1") == "U16"


def test_a_model_output_is_as_wide_as_its_producers_input():
    assert Types(residual(), {"layer_name": "head", "data_type": "U16"}).written("y") == "U16"


@pytest.mark.parametrize("dtype", ["S4", "U8", "S16", "FP32"])
def test_weight_data_type(dtype):
    types = Types(residual(), {"layer_name": "first", "weight_data_type": dtype}, weight_bits=6)
    assert types.weights(*LAYERS) == f"S6 {dtype} S6 S6"


def test_end_layer_bits_widen_the_first_and_last_layers_and_never_narrow_them():
    types = Types(residual(), weight_bits=3, activation_bits=4, end_layer_bits=8)
    assert types.weights(*LAYERS) == "S8 S3 S3 S8"
    assert (types.read_by(*LAYERS), types.written("y")) == ("U8 U4 U4 U8", "U8")
    types = Types(residual(), end_layer_bits=4)
    assert (types.weights("stem"), types.read_by("stem")) == ("S8", "U8")


def test_end_layer_bits_widen_an_output_that_no_layer_writes():
    model = parse("g (float[1,2] x) => (float[1,2] y) { h = Gemm(x, w)  y = Tanh(h) }", w=(2, 2))
    assert Types(model, activation_bits=4, end_layer_bits=8).written("y") == "U8"


def test_highest_mix_precision_yields_to_layer_configs():
    types = Types(residual(), {"layer_name": "head", "data_type": "U8"}, highest_mix_precision=True)
    assert types.read_by(*LAYERS) == "U16 U16 U16 U8"


@pytest.mark.parametrize(
    ("level", "expected"),
    [(0, "U8 U8 U8 U8 U8 U8"), (1, "U16 U16 U8 U8 U8 U8"), (2, "U16 U16 U16 U16 U16 U8")],
)
def test_transformer_opt_level(level, expected):
    types = Types(transformer(), transformer_opt_level=level)
    assert types.read_by("norm", "softmax", "scores", "context", "sum", "gelu") == expected


def test_a_target_may_need_attention_signed():
    types = Types(transformer(), scheme=CHIP)
    assert types.read_by("scores", "softmax", "context", "gelu") == "S8 S8 S8 U8"
    assert types.written("q", "k", "v", "p") == "S8 S8 S8 S8"


@pytest.mark.parametrize(
    ("entry", "warning", "got"),
    [
        ({"layer_name": "gelu", "data_type": "FP32"}, "no FP32 input for Gelu", "U16 S8 S8"),
        ({"layer_name": "scores", "data_type": "U16"}, "no U16 for MatMul", "U8 S16 S8"),
        ({"layer_name": "expand", "weight_data_type": "S16"}, "no S16 weights", "U8 S8 S8"),
        ({"layer_name": "gelu", "weight_data_type": "S4"}, "none of these layers has weights", "U8 S8 S8"),
    ],
)
def test_a_type_that_cannot_be_had_draws_a_warning(entry, warning, got, heard):
    types = Types(transformer(), entry, scheme=CHIP)
    assert f"{types.read_by('gelu', 'scores')} {types.weights('expand')}" == got
    [message] = heard.warnings
    assert message.startswith("quant.layer_configs[0]")
    assert warning in message


@pytest.mark.parametrize(("asked", "scheme", "got"), [("U8", CHIP, "S8"), ("FP16", GENERIC, "S16")])
def test_a_weight_type_is_never_swapped_in_silence(asked, scheme, got, heard):
    entry = {"layer_name": "head", "weight_data_type": asked}
    assert Types(residual(), entry, scheme=scheme).weights("head") == got
    assert asked in heard.warnings[0]


def test_transformer_opt_level_warns_when_there_is_no_transformer(heard):
    Types(residual(), transformer_opt_level=1)
    assert "transformer_opt_level has no effect" in heard.warnings[0]


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ({"layer_name": "secnd"}, "no layer 'secnd'.*'second'"),
        ({"layer_names": ["head", "tail"]}, "no layer 'tail'"),
        ({"op_type": "conv"}, "no op of type 'conv'.*'Conv'"),
        ({"start_tensor_names": ["r7"]}, "no tensor 'r7'"),
        ({"start_tensor_names": ["r2"], "end_tensor_names": ["r0"]}, "no layer lies between"),
    ],
)
def test_a_selector_that_matches_nothing_is_an_error(selector, message):
    with pytest.raises(UserError, match=rf"layer_configs\[1\].*{message}"):
        Types(residual(), {"op_type": "Conv", "data_type": "U8"}, {**selector, "data_type": "U16"})


@pytest.mark.parametrize(
    "setting",
    [{"weight_bits": 3}, {"activation_bits": 4}, {"end_layer_bits": 16}, {"symmetric_weights": False}],
)
def test_a_width_that_the_target_lacks_is_an_error(setting):
    with pytest.raises(UserError, match=f"quant.{next(iter(setting))}: Chip has no"):
        Types(residual(), scheme=CHIP, **setting)


def test_an_activation_type_that_the_target_lacks_is_not_used(heard):
    entry = {"layer_name": "head", "data_type": "U16", "output_data_type": "S16"}
    types = Types(residual(), entry, scheme=replace(CHIP, activation_bits=(8,)))
    assert (types.read_by("head"), types.written("y")) == ("U8", "S8")
    assert all(asked in " ".join(heard.warnings) for asked in ("U16", "S16"))
