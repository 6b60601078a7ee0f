import gc
import sys
import weakref
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from qforge.engine import fast_path
from qforge.engine.fake_quant import Arithmetic
from qforge.engine.fast_path import accelerated
from qforge.quant import method as registry
from tests.engine.blocks import METHODS, STEPS, settings_for, training_for, training_with
from tests.engine.pretend_gpu import record
from tests.quant.test_hooks import Free

pytestmark = pytest.mark.usefixtures("device_branches")


def unrecorded(step):
    return lambda: step()


def trained(training, step):
    for number in range(STEPS):
        training.load(number)
        step()
    return training.fingerprint()


def assert_trains_as_eager(training, make_step, **tolerance):
    torch.manual_seed(0)
    actual = trained(training, make_step())
    training.use(Arithmetic())
    training.rewind(0)
    torch.manual_seed(0)
    torch.testing.assert_close(actual, trained(training, training.step), **tolerance)


@pytest.fixture
def plain_kernels(monkeypatch):
    monkeypatch.setattr(fast_path, "fused_arithmetic", Arithmetic)


@pytest.mark.parametrize("method", METHODS)
def test_a_replayed_step_trains_exactly_as_the_eager_one(method, plain_kernels, heard):
    """So a step never waits for the host, has static shapes, and keeps all its state in place."""
    training = training_for(method, fisher=True)
    assert_trains_as_eager(training, lambda: accelerated(training, STEPS, record), rtol=0, atol=0)
    assert not heard.warnings


@pytest.mark.parametrize("methods", [["Free"], ["FlexRound", "Huber"]], ids=str)
def test_a_plug_in_is_replayed_too(methods, plain_kernels, monkeypatch, heard):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    __import__("my_methods", fromlist=["flexround", "huber"])
    monkeypatch.setitem(registry.METHODS, "Free", Free)
    training = training_with(replace(settings_for("lsq"), enable_lsq=False, extra_methods=methods))
    assert_trains_as_eager(training, lambda: accelerated(training, STEPS, record), rtol=1e-3, atol=1e-6)
    assert not heard.warnings


@pytest.mark.parametrize("method", METHODS)
def test_the_fused_kernels_pass_the_self_check(method, fused, device, heard):
    training = training_for(method, device)
    accelerated(training, STEPS, unrecorded)
    assert type(training.model.progress.arithmetic) is type(fused)
    assert not heard.warnings


def test_rewinding_forgets_everything():
    training = training_for("brecq")
    first = trained(training, training.step)
    training.rewind(0)
    torch.testing.assert_close(trained(training, training.step), first, rtol=0, atol=0)


def test_a_step_keeps_no_autograd_graph_alive():
    """One left from an eager step would tie the captured backward pass to the default stream."""
    training, seen = training_for("qdrop"), []

    class Watched(Arithmetic):
        def quantize(self, x, *grid):
            seen.extend([weakref.ref(x)] * x.requires_grad)
            return super().quantize(x, *grid)

    training.use(Watched())
    gc.disable()
    try:
        training.step()
        assert seen and not any(tensor() is not None for tensor in seen)
    finally:
        gc.enable()


class Truncates(Arithmetic):
    def quantize(self, x, scale, lowest, highest):
        return (x / scale).floor().clamp(lowest, highest) * scale


class ForgetsTheRegulariser(Arithmetic):
    def soft_round_backward(self, grad, soft, beta, strength):
        return super().soft_round_backward(grad, soft, beta, 0 * strength)


class LosesTheStepGradient(Arithmetic):
    def quantize_backward(self, *arguments):
        grad_x, *grid = super().quantize_backward(*arguments)
        return grad_x, *(None if grad is None else 0 * grad for grad in grid)


@pytest.mark.parametrize("wrong", [Truncates, ForgetsTheRegulariser, LosesTheStepGradient])
def test_a_wrong_kernel_is_left_out(wrong, monkeypatch, heard):
    monkeypatch.setattr(fast_path, "fused_arithmetic", wrong)
    training = training_for("brecq")
    assert_trains_as_eager(training, lambda: accelerated(training, STEPS, record), rtol=0, atol=0)
    [warning] = heard.warnings
    [method] = (name for name in vars(wrong) if not name.startswith("_"))
    assert f"leaves out its fused kernels. CheckFailed: {method} differs" in warning


def test_a_kernel_that_differs_in_its_last_bits_is_kept(monkeypatch, heard):
    class Approximate(Arithmetic):
        def soft_round(self, logits):
            return super().soft_round(logits) * (1 - 1e-5)

    monkeypatch.setattr(fast_path, "fused_arithmetic", Approximate)
    accelerated(training_for("brecq"), STEPS, record)
    assert not heard.warnings


def test_without_triton_the_step_is_still_replayed(monkeypatch, heard):
    monkeypatch.setitem(sys.modules, "qforge.engine.fused_quant", None)
    training = training_for("brecq")
    assert accelerated(training, STEPS, record) != training.step
    [warning] = heard.warnings
    assert "ModuleNotFoundError" in warning


def test_a_recording_that_reads_a_stale_batch_is_refused(plain_kernels, heard):
    training = training_for("brecq")

    def stale(step):
        return lambda: (training.load(0), step())

    assert accelerated(training, STEPS, stale) == training.step
    assert "trains eagerly. CheckFailed: a replayed step differs" in heard.warnings[-1]


def test_after_a_failed_capture_the_block_trains_from_its_start(plain_kernels, heard):
    def failing(step):
        step()
        raise RuntimeError("operation failed due to a previous error during capture")

    training = training_for("qdrop")
    assert_trains_as_eager(training, lambda: accelerated(training, STEPS, failing), rtol=0, atol=0)
    assert "trains eagerly. RuntimeError: operation failed" in heard.warnings[-1]


def test_running_out_of_memory_is_left_to_the_caller(plain_kernels):
    with pytest.raises(torch.OutOfMemoryError):
        accelerated(training_for("brecq"), STEPS, mock.Mock(side_effect=torch.OutOfMemoryError))


@pytest.mark.parametrize("fails", [False, True])
def test_capture_warms_up_then_records_and_restores_what_it_changed(fails, monkeypatch):
    cuda = mock.create_autospec(torch.cuda)
    cuda.default_generators, cuda.current_device.return_value = [generator := mock.Mock()], 0
    monkeypatch.setattr(fast_path, "torch", mock.Mock(cuda=cuda))
    monkeypatch.setattr(fast_path, "_side_stream", cuda.Stream)
    cuda.stream.return_value = cuda.graph.return_value = nullcontext()
    cuda.step = mock.Mock(side_effect=[None, RuntimeError] if fails else None)
    with pytest.raises(RuntimeError) if fails else nullcontext():
        assert fast_path.capture(cuda.step) is cuda.CUDAGraph.return_value.replay
    assert (cuda.step.call_count, cuda.graph.called) == ((2, False) if fails else (3, True))
    assert generator.graphsafe_set_state.called == fails
    cuda.set_sync_debug_mode.assert_called_with(cuda.get_sync_debug_mode.return_value)
    cuda.current_stream.return_value.wait_stream.assert_called_once()


@pytest.mark.cuda
@pytest.mark.parametrize("method", METHODS)
def test_a_cuda_graph_trains_as_the_eager_step(method, device, heard):
    training = training_for(method, device)
    step = accelerated(training, STEPS)
    assert not heard.warnings
    torch.manual_seed(0)
    losses = trained(training, step)[0]
    training.use(Arithmetic())
    training.rewind(0)
    torch.manual_seed(0)
    torch.testing.assert_close(losses, trained(training, training.step)[0], rtol=0.1, atol=0)


@pytest.mark.cuda
def test_a_step_that_waits_for_the_host_leaves_cuda_usable(device):
    with pytest.raises(RuntimeError):
        fast_path.capture(lambda: torch.rand((), device=device).item())
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(4, device=device).isfinite().all()
