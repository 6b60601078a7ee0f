import numpy as np
import pytest

from qforge.core.graph import has_weights
from qforge.quant.blocks import find_blocks
from tests.graphs import parse
from tests.quant.models import residual, transformer

TENSOR = "float[1,2,2]"


def blocks_of(model, most_layers):
    return find_blocks(list(model.graph), [value.name for value in model.graph.outputs], most_layers)


def layer_names(model, most_layers):
    return [[n.name for n in block.layers] for block in blocks_of(model, most_layers) if block.layers]


def model_of(lines, inputs, outputs):
    ends = (", ".join(f"{TENSOR} {name}" for name in names) for names in (inputs, outputs))
    weights = {f"w{n}": (2, 2, 1) for n in range(len(lines))}
    lines = [line.replace("W", f"w{n}") for n, line in enumerate(lines)]
    return parse("g ({}) => ({}) {{ {} }}".format(*ends, "  ".join(lines)), **weights)


def random_graph(rng):
    tensors, lines, read = ["a", "b"], [], set()
    for n in range(16):
        x, y = (tensors[-min(rng.geometric(0.5), len(tensors))] for _ in range(2))
        op = rng.choice([f"Conv({x}, W)", f"Conv({x}, W)", f"Tanh({x})", f"Max({x}, {y})"])
        lines.append(f"t{n} = {op}")
        read |= {x, y} if "Max" in op else {x}
        tensors.append(f"t{n}")
    return model_of(lines, ["a", "b"], [name for name in tensors[2:] if name not in read or name == "t5"])


@pytest.mark.parametrize(
    ("most_layers", "expected"),
    [
        (1, [["stem"], ["first"], ["second"], ["head"]]),
        (2, [["stem"], ["first", "second"], ["head"]]),
        (3, [["stem", "first", "second"], ["head"]]),
        (4, [["stem", "first", "second", "head"]]),
    ],
)
def test_blocks_of_a_residual_network(most_layers, expected):
    assert layer_names(residual(), most_layers) == expected


@pytest.mark.parametrize(("last", "layers"), [("Tanh(c)", [1, 1]), ("Mul(c, a)", [2])])
def test_a_block_ends_at_a_classifiers_pooling_but_not_at_a_squeeze_and_excitations(last, layers):
    model = parse(
        f"g ({TENSOR} x) => (float[1,2,n] y)"
        f" {{ a = Conv(x, w)  b = GlobalAveragePool(a)  c = Conv(b, v)  y = {last} }}",
        w=(2, 2, 1), v=(2, 2, 1),
    )  # fmt: skip
    assert [len(names) for names in layer_names(model, 4)] == layers


def test_attention_stays_whole():
    assert layer_names(transformer(), 4) == [["query", "key", "value", "project"], ["expand", "shrink"]]


@pytest.mark.parametrize("seed", range(8))
def test_a_residual_unit_that_fits_stays_whole_with_its_last_relu(seed):
    rng, lines, units, x = np.random.default_rng(seed), [], [], "x"
    for u in range(5):
        branch, first = x, len(lines)
        for n in range(rng.integers(1, 4)):
            lines += [f"c{u}_{n} = Conv({branch}, W)", f"r{u}_{n} = Tanh(c{u}_{n})"]
            branch = f"r{u}_{n}"
        if rng.random() < 0.5:
            lines.append(f"p{u} = Conv({x}, W)")
            x = f"p{u}"
        lines += [f"s{u} = Add({branch}, {x})", f"y{u} = Relu(s{u})"]
        units.append({line.split()[0] for line in lines[first:]})
        x = f"y{u}"
    model = model_of(lines, ["x"], [x])
    for most_layers in (4, 5, 7):
        blocks = blocks_of(model, most_layers)
        assert all(any(unit <= set(block.written) for block in blocks) for unit in units)


@pytest.mark.parametrize("seed", range(12))
def test_blocks_of_any_graph_can_be_run_in_turn(seed):
    model = random_graph(np.random.default_rng(seed))
    nodes, outputs = list(model.graph), {value.name for value in model.graph.outputs}
    for most_layers in (1, 2, 4):
        blocks = blocks_of(model, most_layers)
        assert max(len(block.layers) for block in blocks) <= most_layers
        pieces = [piece for block in blocks for piece in block.by_layer()]
        assert not any(has_weights(node) for piece in pieces for node in piece.nodes[1:])
        for parts in (blocks, pieces):
            assert [node for part in parts for node in part.nodes] == nodes
            held, done = {"a", "b"}, 0
            for part in parts:
                assert set(part.inputs) <= held
                held, done = (held & part.needed_later) | set(part.outputs), done + len(part.nodes)
                assert held <= outputs | {value.name for node in nodes[done:] for value in node.inputs}
            assert held == outputs
