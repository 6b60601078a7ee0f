"""Small models whose weak spots are known, and running quant=auto on them."""

import tempfile
from pathlib import Path

import numpy as np

from qforge.analysis.judge import Judge, Purpose
from qforge.config.auto import AutoSettings
from qforge.config.schema import QuantConfig
from qforge.core.plan import Edge
from qforge.engine.network import Network
from qforge.export.qdq import to_qdq
from qforge.frontend.reference import ReferenceSession
from qforge.pipeline.quantizing import Referee
from qforge.quant.auto.goal import read_goal
from qforge.quant.auto.search import Search
from qforge.targets.axera.chips import CHIPS
from tests.graphs import CPU, parse

AX650 = CHIPS["AX650"].scheme


def outlier_chain():
    """Four layers. One channel that `third` reads is 100 times the rest, and `third` ignores it."""
    rng = np.random.default_rng(0)
    w1, w2, w3, w4 = rng.normal(size=(4, 16, 16)) / 4
    w2[:, 0] *= 100
    w3[0] = 0
    text = """chain (float[8, 16] x) => (float[8, 16] y) {
        [first] a = MatMul(x, w1)   [bend] b = Tanh(a)
        [second] c = MatMul(b, w2)  [clamp] d = Relu(c)
        [third] e = MatMul(d, w3)   [bend_again] f = Tanh(e)
        [fourth] y = MatMul(f, w4)
    }"""
    return parse(text, w1=w1, w2=w2, w3=w3, w4=w4)


def attention_block():
    text = """block (int64[12] ids) => (float[12, 16] y) {
        [embed] e = Gather(table, ids)  [place] x = Add(e, positions)
        [norm] n = LayerNormalization(x, gain)
        [query] q = MatMul(n, wq)  [key] k = MatMul(n, wk)  [value] v = MatMul(n, wv)
        [turn] kt = Transpose(k)  [scores] s = MatMul(q, kt)  [softmax] p = Softmax(s)
        [context] c = MatMul(p, v)  [skip] y = Add(c, x)
    }"""
    square = dict.fromkeys(("wq", "wk", "wv"), (16, 16))
    return parse(text, table=(500, 16), positions=(12, 16), gain=np.ones(16), **square)


def token_samples(count=16):
    return [{"ids": ids} for ids in np.random.default_rng(0).integers(500, size=(count, 12))]


class Measuring(Referee):
    """With a function of the plan in place of the user's metric."""

    metric = None

    def scores(self, plan, quick=False):
        return super().scores(plan, quick) | ({"metric": self.metric(plan)} if self.metric else {})


def referee_for(network, samples):
    return Measuring(Judge(Purpose.of(network, samples[:4], {}, "auto"), samples), network)


def auto(model, samples, scheme=AX650, judge=None, quant=None, seed=0, **goal):
    """The last quarter of the samples judges."""
    settings = QuantConfig(enable_auto=True, protect=False, auto=AutoSettings(**goal), **(quant or {}))
    network, cut = Network(model, CPU), len(samples) * 3 // 4
    referee = referee_for(network, samples[cut:])
    referee.metric, aim = judge, read_goal(settings, scheme, has_metric=judge is not None)
    return Search(
        network, samples[:cut], settings, scheme, aim, referee, seed, Path(tempfile.gettempdir())
    ).run()


def input_type(plan, node):
    return str(plan.edge_grid(Edge(node, 0)).dtype)


def runtime_sqnr_db(model, plan, samples, output="y"):
    sessions = ReferenceSession(model), ReferenceSession(to_qdq(model, plan))
    exact, rounded = (np.array([session.run(sample)[output] for sample in samples]) for session in sessions)
    return 10 * np.log10(np.square(exact).sum() / np.square(rounded - exact).sum())
