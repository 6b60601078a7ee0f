import pytest

from qforge.config.schema import QuantConfig
from qforge.engine.network import Network
from qforge.quant import budget
from qforge.quant.budget import MemoryBudget
from tests.engine.blocks import plan_for, settings_for
from tests.graphs import CPU, parse

TENSOR = 4 * 16 * 1080 * 1920


def full_hd(gigabytes):
    text = """
    hd (float[1, 16, 1080, 1920] x) => (float[1, 16, 1080, 1920] y) {
        y = Conv <pads = [1, 1, 1, 1]> (x, w)
    }"""
    return MemoryBudget(Network(parse(text, w=(16, 16, 3, 3)), CPU), QuantConfig(memory_budget_gb=gigabytes))


@pytest.mark.parametrize("gigabytes", [2, 3, 4, 16])
def test_the_caches_get_only_what_the_work_leaves(gigabytes):
    shares = full_hd(gigabytes)
    assert shares.for_caches > 0
    assert shares.for_caches + shares.least <= gigabytes * 1e9
    assert shares.for_caches + 3 * 2 * TENSOR * shares.samples_holding(["x", "y"]) <= gigabytes * 1e9


def test_a_budget_below_one_samples_needs_sends_every_cache_to_disk():
    shares = full_hd(1)
    assert (shares.for_caches, shares.samples_holding(["x", "y"])) == (0, 1)
    assert full_hd(16).samples_holding(["x", "y"]) > 4


def test_a_build_says_what_the_budget_costs_it(heard, monkeypatch):
    monkeypatch.setattr(budget, "_LEAST_FOR_A_BATCH", 1)
    settings = settings_for("brecq")
    settings.memory_budget_gb = 0.1
    plan_for(settings)
    assert "needs about 0.7 GB" in heard.notes[0]
    assert "batches of 1, to fit" in heard.notes[1]
