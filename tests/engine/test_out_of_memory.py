"""Running out of device memory shrinks a batch or moves the caches; it does not end the build."""

from unittest import mock

import numpy as np
import pytest
import torch

from qforge.analysis import judge
from qforge.engine.cache import Storage
from qforge.engine.network import Network
from qforge.methods.solver import Solver
from qforge.quant.learning.training import Training
from tests.analysis.builds import small_cnn
from tests.engine.blocks import plan_for, residual_unit, settings_for
from tests.graphs import CPU


def fail_when(monkeypatch, owner, method, too_large):
    original = getattr(owner, method)

    def limited(*arguments, **options):
        if too_large(*arguments):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, limited)


def fits_only(monkeypatch, samples):
    fail_when(
        monkeypatch, Network, "run", lambda _, nodes, inputs, *__: len(*list(inputs.values())[:1]) > samples
    )


def test_a_pass_is_repeated_with_smaller_batches_and_gives_the_same_plan(monkeypatch, heard):
    settings = settings_for("solver")
    expected = plan_for(settings)
    fits_only(monkeypatch, 5)
    actual = plan_for(settings)
    assert any("batches of 4" in note for note in heard.notes)
    for name, layer in expected.weights.items():
        np.testing.assert_array_equal(actual.weights[name].codes, layer.codes)


def test_one_sample_that_does_not_fit_ends_the_search():
    with pytest.raises(torch.OutOfMemoryError):
        Network(residual_unit(), CPU).retrying(mock.Mock(side_effect=torch.OutOfMemoryError))


def test_training_first_moves_the_caches_and_then_halves_its_batch(monkeypatch, heard):
    leave_device = mock.Mock(side_effect=[True, *[False] * 9])
    monkeypatch.setattr(Storage, "leave_device", leave_device)
    fail_when(monkeypatch, Training, "step", lambda self: len(*list(self._batch.inputs.values())[:1]) > 2)
    plan_for(settings_for("brecq"))
    halved, *later = heard.notes
    assert leave_device.call_count >= 2
    assert "batches of 2" in halved
    assert any(" dB " in note for note in later)


def test_learning_fits_wherever_one_sample_does(monkeypatch, heard):
    fits_only(monkeypatch, 1)
    plan_for(settings_for("brecq", holdout=0.25))
    assert " dB " in heard.notes[-2]


def test_a_solver_that_does_not_fit_beside_the_caches_moves_them(monkeypatch):
    leave_device = mock.Mock(side_effect=[True, *[False] * 9])
    monkeypatch.setattr(Storage, "leave_device", leave_device)
    fail_when(monkeypatch, Solver, "fit", lambda *_: not leave_device.called)
    assert plan_for(settings_for("solver")).weights


def test_scoring_shrinks_the_batch_of_the_float_network_too(tmp_path, monkeypatch):
    def too_large(network, *_):
        return network.batch_size > 2

    fail_when(monkeypatch, judge, "float_predictions", too_large)
    built = small_cnn(tmp_path, outlier=200).build(quant__enable_equalization=True, quant__protect=False)
    assert built.metrics["outputs"]["y"]["sqnr_db"] > 0
