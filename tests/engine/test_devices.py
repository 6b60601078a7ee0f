"""Whole builds away from the CPU: on a GPU where there is one, and always on a pretended device."""

import json
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
import torch

import qforge
from qforge.core.errors import UserError
from qforge.engine.device import open_device, tf32
from qforge.engine.ops import layers
from qforge.frontend.reference import ReferenceSession
from qforge.pipeline import stages
from qforge.quant.learning import loop
from qforge.quant.learning.training import Training
from tests import stopping
from tests.end_to_end.project import TINY, classifier, contents, write_samples
from tests.engine.blocks import plan_for, settings_for
from tests.engine.pretend_gpu import second_device

METHODS = {
    "calibration": ["quant=kl", "quant.precision_analysis=true"],
    "layerwise": ["quant=solve", "quant.enable_easy_quant=true", "quant.enable_smooth_quant=true"],
    "learning": [
        "quant=qdrop",
        "quant.enable_lsq=true",
        "quant.finetune.fisher=true",
        "quant.finetune_epochs=4",
    ],
    "spilling": ["quant=adaround", "quant.memory_budget_gb=0", "quant.finetune_epochs=4"],
    "auto": ["quant=auto"],
}


@pytest.fixture(params=["pretended", pytest.param("real", marks=pytest.mark.cuda)])
def elsewhere(request, monkeypatch):
    @contextmanager
    def pretended():
        with second_device() as device:
            monkeypatch.setattr(stages, "open_device", lambda _: device)
            yield []

    @contextmanager
    def real():
        yield ["quant.device=cuda:0"]

    return pretended if request.param == "pretended" else real


@pytest.mark.parametrize("method", METHODS)
def test_scales_and_tensors_share_a_device_through_every_exporter(method, elsewhere, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = classifier()
    model.graph.node[-1].output[0] = "unshifted"
    model.graph.node.append(onnx.helper.make_node("Add", ["unshifted", "shift"], ["shifted"]))
    model.graph.node.append(onnx.helper.make_node("Mul", ["shifted", "unshifted"], ["scores"]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(5, dtype=np.float32), "shift"))
    onnx.save(model, "model.onnx")
    write_samples("samples")
    qforge.build(qforge.load_config(None, [*TINY, *METHODS[method], "output_dir=here"]))
    with elsewhere() as device:
        qforge.build(qforge.load_config(None, [*TINY, *METHODS[method], *device, "output_dir=there"]))

    assert contents("here").keys() == contents("there").keys()
    here, there = (
        json.loads(contents(folder)["metrics.json"])["outputs"]["scores"] for folder in ("here", "there")
    )
    assert there["sqnr_db"] == pytest.approx(here["sqnr_db"], abs=2)
    sample = {"image": np.load("samples/0.npy")}
    expected = ReferenceSession(Path("here/quant/model.qdq.onnx")).run(sample)["scores"]
    for actual in (
        ReferenceSession(Path("there/quant/model.qdq.onnx")).run(sample)["scores"],
        ReferenceSession(Path("there/axera/model.qdq.onnx")).run(sample)["scores"],
        qforge.InferenceSession("there/compiled.qfx").run(None, sample)[0],
    ):
        assert np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)


def test_the_pretended_device_refuses_what_cuda_would():
    with second_device() as device:
        there = torch.ones(2, device=device)
        assert (there * torch.tensor(2.0)).tolist() == [2, 2]
        with pytest.raises(AssertionError, match="two devices"):
            there + torch.ones(2)
        with pytest.raises((RuntimeError, TypeError)):
            there.numpy()


@pytest.mark.parametrize("name", ["gpu", "cuda:-1", "cuda:99"])
def test_a_device_that_is_not_there_is_named(name):
    with pytest.raises(UserError, match=name):
        open_device(name)


def test_tf32_is_switched_for_products_and_convolutions_and_back():
    def flags():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    before = flags()
    for allowed in (True, False):
        with tf32(allowed):
            assert flags() == (allowed, allowed)
        assert flags() == before


@pytest.mark.parametrize(
    "choice",
    [
        lambda: None,
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
        lambda: torch.set_float32_matmul_precision("medium"),
    ],
    ids=["default", "newer", "mixed", "medium"],
)
def test_the_callers_precision_is_set_aside_and_given_back(choice):
    backends = torch.backends

    def precisions():
        switches = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv)
        return [switch.fp32_precision for switch in switches]

    def check():
        choice()
        before = precisions()
        with tf32(False):
            with tf32(True):
                assert precisions() == ["tf32", "tf32", "ieee", "ieee"]
            assert precisions() == ["ieee"] * 4
            assert not backends.cudnn.allow_tf32 and torch.get_float32_matmul_precision() == "highest"
        assert precisions() == before

    assert stopping.run(check) == 0


@pytest.mark.parametrize("reason", ["The NVIDIA driver on your system is too old", "no kernel image"])
def test_a_gpu_that_torch_cannot_use_is_the_users_to_fix(reason, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", mock.Mock(side_effect=RuntimeError(f"{reason}\nmore")))
    with pytest.raises(UserError, match=f"cannot use cuda: {reason}. Update the NVIDIA driver"):
        open_device("cuda")


@pytest.mark.parametrize("allowed", [True, False])
def test_only_gradient_steps_are_taken_in_tf32(allowed, monkeypatch):
    seen = set()
    monkeypatch.setattr(Training, "step", lambda _: seen.add(torch.backends.cuda.matmul.allow_tf32))
    with tf32(False):
        plan_for(settings_for("brecq", tf32=allowed))
        assert not torch.backends.cuda.matmul.allow_tf32
    assert seen == {allowed}


@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("wanted", [True, False])
def test_the_fast_path_is_taken_on_cuda_unless_it_is_turned_off(name, wanted):
    with mock.patch.object(loop, "accelerated", wraps=loop.accelerated) as accelerated:
        plan_for(settings_for("brecq", fast_path=wanted), open_device(name))
    assert accelerated.called == (wanted and name != "cpu")


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("shapes", [((2, 3, 50), (50, 4)), ((50,), (50,))])
def test_integer_matrices_are_multiplied_exactly_on_a_device(dtype, shapes, device_branches, device):
    limits, generator = torch.iinfo(dtype), torch.Generator().manual_seed(0)
    a, b = (
        torch.randint(limits.min, limits.max, shape, dtype=dtype, generator=generator) for shape in shapes
    )
    assert torch.equal(layers.matmul(None)(a.to(device), b.to(device)).cpu(), a @ b)
