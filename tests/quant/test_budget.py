import tracemalloc

import numpy as np
import onnx
import pytest

import qforge
from qforge.analysis import judge
from qforge.config.schema import QuantConfig
from qforge.engine.network import Network
from qforge.quant import budget
from qforge.quant.budget import MemoryBudget
from qforge.quant.similarity import Similarity
from tests.end_to_end.project import TINY, classifier, write_samples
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
    assert shares.for_caches + shares.for_outputs + shares.least <= gigabytes * 1e9
    assert shares.for_caches + 3 * 2 * TENSOR * shares.samples_holding(["x", "y"]) <= gigabytes * 1e9


def test_a_budget_below_one_samples_needs_sends_every_cache_to_disk():
    shares = full_hd(1)
    assert (shares.for_caches, shares.for_outputs, shares.samples_holding(["x", "y"])) == (0, 0, 1)
    assert full_hd(16).samples_holding(["x", "y"]) > 4


def test_a_build_says_what_the_budget_costs_it(heard, monkeypatch):
    monkeypatch.setattr(budget, "_LEAST_FOR_A_BATCH", 1)
    settings = settings_for("brecq")
    settings.memory_budget_gb = 0.1
    plan_for(settings)
    assert "batches of 1, to fit" in heard.notes[0]


@pytest.mark.parametrize(("gigabytes", "fits"), [(0.1, False), (4, True)])
def test_the_judge_keeps_outputs_only_within_the_budget(gigabytes, fits, heard, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "model.onnx")
    write_samples("samples")
    passes, compute = [], judge.float_predictions
    monkeypatch.setattr(judge, "float_predictions", lambda *given: passes.append(1) or compute(*given))
    qforge.build(qforge.load_config(None, [*TINY, "quant=minmax", f"quant.memory_budget_gb={gigabytes}"]))
    assert (len(passes) == 1) == fits
    assert any("needs about 0.9 GB" in note for note in heard.notes) != fits


def test_comparing_two_large_maps_copies_neither():
    exact = np.random.default_rng(0).standard_normal((1, 500, 500, 16), np.float32).transpose(0, 3, 1, 2)
    found, similarity = np.ascontiguousarray(exact * np.float32(1.1)), Similarity()
    tracemalloc.start()
    similarity.add(exact, found)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < exact.nbytes / 4
    assert (similarity.count, similarity.sqnr_db) == (exact.size, pytest.approx(20, abs=1e-3))
    by_rows = Similarity()
    by_rows.add(np.ascontiguousarray(exact), found)
    assert by_rows == similarity
