from itertools import pairwise
from operator import le

import numpy as np
import pytest

from qforge.config.auto import AutoSettings
from qforge.config.schema import QuantConfig
from qforge.core.plan import Edge, QuantPlan
from qforge.engine.network import Network
from qforge.quant.auto.choices import Choices, Widths
from qforge.quant.auto.costs import Accountant, bit_operations, macs
from qforge.quant.auto.drafts import Drafts
from qforge.quant.auto.ladder import Ladder, Prices
from qforge.quant.auto.sensitivity import Source, measure_noise
from qforge.quant.probing import Probe
from tests.graphs import CPU, GENERIC, calibrated, parse, random_samples
from tests.quant.auto.mixes import (
    AX650,
    attention_block,
    outlier_chain,
    referee_for,
    runtime_sqnr_db,
    token_samples,
)


@pytest.mark.parametrize("seed", range(10))
def test_each_mix_of_the_ladder_is_wider_than_the_last_and_keeps_to_the_budget(seed):
    rng, model = np.random.default_rng(seed), outlier_chain()
    choices = Choices(model.graph, QuantConfig(enable_auto=True, weight_bits=4), GENERIC)
    accountant = Accountant(model, choices.floor, None)
    noise = {
        Source(node, part, bits): rng.random() / bits**4
        for node in choices.options
        for part in Widths._fields
        for bits in (4, 8)
    }

    def size(mix):
        return sum(accountant.of_option(node, widths)["size_mb"] for node, widths in mix.items())

    prices, room = Prices(choices, accountant, {"bit_operations": 1e6}, None), rng.uniform(0, 1e-3)
    ladder = Ladder(choices, prices, noise, {"size_mb": room})
    mixes = [ladder.mix(height) for height in range(len(ladder.rungs) + 1)]
    assert all(a != b and all(map(le, a[n], b[n])) for a, b in pairwise(mixes) for n in a)
    assert size(mixes[-1]) - size(mixes[0]) <= room
    assert Ladder(choices, prices, noise, {}).mix(1000) == choices.widest


def test_predicted_noise_is_what_each_rounding_causes_alone():
    model = outlier_chain()
    network, samples = Network(model, CPU), random_samples(model, 16)
    settings = QuantConfig(auto=AutoSettings(probes=400))
    choices = Choices(model.graph, settings, GENERIC)
    drafts = Drafts(network, choices, samples, settings)
    noise = measure_noise(Probe(network, samples, settings), choices, drafts, settings)
    full = drafts.rough(choices.narrowest)
    assert len(noise) == 6 + 4 + 1
    for (node, part, _), predicted in noise.items():
        edge = Edge(node.name, 0)
        alone = {
            "input": QuantPlan(full.groups, edges={edge: full.edges[edge]}),
            "weight": QuantPlan(weights={n: w for n, w in full.weights.items() if n == node.name}),
            "output": QuantPlan(full.groups, tensors={"y": full.tensors["y"]}),
        }[part]
        measured = referee_for(network, samples).scores(alone)["sqnr_db"]
        assert -10 * np.log10(predicted) == pytest.approx(measured, abs=2), (node.name, part)


def test_a_draft_has_the_grids_that_calibration_would_give():
    model, samples, settings = attention_block(), token_samples(), QuantConfig(protect=False)
    choices = Choices(model.graph, settings, AX650)
    drafts = Drafts(Network(model, CPU), choices, samples, settings)
    rng = np.random.default_rng(0)
    for _ in range(5):
        mix = {node: options[rng.integers(len(options))] for node, options in choices.options.items()}
        real = calibrated(model, samples, AX650, layer_configs=choices.settings_for(mix).layer_configs)
        assert drafts.rough(mix).groups == real.groups
        assert all(real.edge_grid(Edge(node.name, 0)).dtype.bits == mix[node].input for node in mix)


def test_fidelity_is_what_onnx_runtime_measures():
    model, samples = attention_block(), token_samples()
    plan = calibrated(model, samples, AX650)
    ours = referee_for(Network(model, CPU), samples).scores(plan)
    assert ours["sqnr_db"] == pytest.approx(runtime_sqnr_db(model, plan, samples), abs=0.1)


def test_macs_and_bit_operations():
    text = """costs (float[1, 4, 6, 6] x) => (float[1, 3, 8, 8] y) {
        a = Conv<group=2>(x, w)  b = ConvTranspose<strides=[2, 2]>(a, up)  c = Tanh(b)  y = MatMul(c, b)
    }"""
    conv, transposed, tanh, product_ = parse(text, w=(8, 2, 3, 3), up=(8, 3, 2, 2)).graph
    assert [macs(node) for node in (conv, transposed, tanh, product_)] == [16 * 144, 16 * 96, 0, 3 * 8**3]
    assert bit_operations(conv, 16, 4) == 16 * 144 * 64
    assert bit_operations(product_, 16, 8) == 3 * 8**3 * 256
    assert bit_operations(tanh, 16, 8) == 192 * 128
