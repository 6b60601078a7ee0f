from itertools import product

import numpy as np
import pytest
from qforge.quant.auto.holdout import Holdout, split
from qforge.quant.auto.knapsack import pick

from qforge.config.schema import QuantConfig
from qforge.core.plan import Edge, Grid, IntType, QuantPlan
from qforge.engine.network import Network
from qforge.quant.auto.choices import Choices
from qforge.quant.auto.costs import bit_operations, macs
from qforge.quant.auto.drafts import Drafts
from qforge.quant.auto.sensitivity import measure_noise
from qforge.quant.seeds import seeded
from tests.graphs import CPU, GENERIC, calibrated, parse, random_samples
from tests.quant.auto.mixes import AX650, attention_block, outlier_chain, runtime_sqnr_db, token_samples


@pytest.mark.parametrize("seed", range(20))
def test_the_knapsack_agrees_with_trying_everything(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 4, 5).tolist()
    cost, noise = rng.random(sum(counts)), 10 ** rng.uniform(-12, 0, sum(counts))
    allowed = 10 ** rng.uniform(-4, 0)
    runs = np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])
    fitting = [list(mix) for mix in product(*runs) if noise[list(mix)].sum() <= allowed]
    assert pick(counts, cost, [(noise, allowed)]) == min(
        fitting, key=lambda mix: cost[mix].sum(), default=None
    )


def test_predicted_noise_is_what_each_rounding_causes_alone(tmp_path):
    model = outlier_chain()
    network, samples, settings = Network(model, CPU), random_samples(model, 16), QuantConfig()
    choices = Choices(model.graph, settings, GENERIC)
    drafts = Drafts(network, choices, samples, settings, 0, tmp_path)
    with seeded(0, "test"):
        noise = measure_noise(
            network, choices, drafts, samples, Holdout(network, samples, {}).energies, 400, 1e9
        )
    full = drafts.rough(choices.narrowest)
    assert len(noise) == 6 + 4 + 1
    for (node, part, _), predicted in noise.items():
        edge = Edge(node.name, 0)
        alone = {
            "input": QuantPlan(full.groups, edges={edge: full.edges[edge]}),
            "weight": QuantPlan(weights={n: w for n, w in full.weights.items() if n == node.name}),
            "output": QuantPlan(full.groups, tensors={"y": full.tensors["y"]}),
        }[part]
        measured = Holdout(network, samples, {}).fidelity(alone).sqnr_db
        assert -10 * np.log10(predicted) == pytest.approx(measured, abs=2), (node.name, part)


def test_a_draft_has_the_grids_that_calibration_would_give(tmp_path):
    model, samples, settings = attention_block(), token_samples(), QuantConfig()
    choices = Choices(model.graph, settings, AX650)
    drafts = Drafts(Network(model, CPU), choices, samples, settings, 0, tmp_path)
    rng = np.random.default_rng(0)
    for _ in range(5):
        mix = {node: options[rng.integers(len(options))] for node, options in choices.options.items()}
        real = calibrated(model, samples, AX650, layer_configs=choices.settings_for(mix).layer_configs)
        assert drafts.fitted(mix).groups == real.groups
        assert all(real.edge_grid(Edge(node.name, 0)).dtype.bits == mix[node].input for node in mix)


def test_fidelity_is_what_onnx_runtime_measures():
    model, samples = attention_block(), token_samples()
    plan = calibrated(model, samples, AX650)
    ours = Holdout(Network(model, CPU), samples, {}).fidelity(plan)
    assert ours.sqnr_db == pytest.approx(runtime_sqnr_db(model, plan, samples), abs=0.1)


def test_a_stream_is_judged_on_its_own_state():
    model = parse(
        "sum (float[1] x, float[1] h) => (float[1] y, float[1] next) { next = Add(x, h) y = Neg(next) }"
    )
    steps = [
        {"x": np.float32([0.25]), "h": np.float32([0.25 * t])} for length in (3, 8) for t in range(length)
    ]
    holdout = Holdout(Network(model, CPU), steps, {"next": "h"})
    whole_numbers = QuantPlan({"next": Grid(IntType(8, signed=False))}, {"next": "next"})
    assert holdout.fidelity(whole_numbers).sqnr_db == 0  # its sum never leaves zero


@pytest.mark.parametrize(("streaming", "held"), [(False, [3, 7]), (True, [6, 7])])
def test_the_two_sets_of_samples_are_apart(streaming, held):
    choosing, judging = split(range(8), 0.25, streaming)
    assert list(judging) == held and sorted([*choosing, *judging]) == list(range(8))


def test_macs_and_bit_operations():
    text = """costs (float[1, 4, 6, 6] x) => (float[1, 3, 8, 8] y) {
        a = Conv<group=2>(x, w)  b = ConvTranspose<strides=[2, 2]>(a, up)  c = Tanh(b)  y = MatMul(c, b)
    }"""
    conv, transposed, tanh, product_ = parse(text, w=(8, 2, 3, 3), up=(8, 3, 2, 2)).graph
    assert [macs(node) for node in (conv, transposed, tanh, product_)] == [16 * 144, 16 * 96, 0, 3 * 8**3]
    assert bit_operations(conv, 16, 4) == 16 * 144 * 64
    assert bit_operations(product_, 16, 8) == 3 * 8**3 * 256
    assert bit_operations(tanh, 16, 8) == 192 * 128
