"""What a GPU would be asked to launch, counted on a pretended one. Run it with -s to see the counts."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from qforge.config.schema import QuantConfig
from qforge.engine.network import Network
from qforge.frontend import canonicalize, read_model
from qforge.methods import lattice
from qforge.methods.solver import Solver
from qforge.quant.quantize import quantize
from scripts.gpu_check import Workload, write_resnet
from tests.engine.pretend_gpu import Remote, second_device
from tests.graphs import GENERIC, random_samples

aten = torch.ops.aten


def _convolution(x, weight, _, strides, pads, *__):
    axes = zip(x.shape[2:], weight.shape[2:], strides, pads, strict=True)
    sides = [(size + 2 * pad - kernel) // stride + 1 for size, kernel, stride, pad in axes]
    return x.new_zeros(len(x), *sides, len(weight)).movedim(-1, 1)


# No launch depends on a value, so the products, which would take minutes, are left out.
_SKIPPED = {
    aten.convolution: _convolution,
    aten.convolution_backward: lambda _, x, *__: (torch.zeros_like(x), None, None),
    aten.mm: lambda a, b: a.new_zeros(len(a), b.shape[1]),
    aten.bmm: lambda a, b, **_: a.new_zeros(*a.shape[:2], b.shape[2]),
    aten.addmm_: lambda total, *_, **__: total,
    aten.baddbmm_: lambda total, *_, **__: total,
    aten.linalg_cholesky_ex: lambda a, **_: (a, a.new_zeros(len(a), dtype=torch.int32)),
    aten.linalg_solve_triangular: lambda _, b, **__: b.clone(),
}
_FREE = (aten.empty, aten.empty_like, aten.new_empty, aten._unsafe_view)


class Launches(TorchDispatchMode):
    """One for each operator on the device that is more than a view. Copies to and from it count too."""

    def __init__(self):
        super().__init__()
        self.counts, self.doing = Counter(), "the rest"

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = _SKIPPED.get(op.overloadpacket, op)(*args, **kwargs or {})
        is_remote = any(isinstance(each, Remote) for each in tree_leaves((args, result)))
        self.counts[self.doing] += is_remote and not op.is_view and op.overloadpacket not in _FREE
        return result


@pytest.mark.slow
def test_solving_resnet18_at_4_bits_on_128_images_takes_few_launches(tmp_path, monkeypatch):
    model = canonicalize(read_model(write_resnet(tmp_path / "model.onnx", Workload())))
    launches, fit = Launches(), Solver.fit

    def counted_apart(*arguments):
        launches.doing = "the solver"
        rounding = fit(*arguments)
        launches.doing = "the rest"
        return rounding

    monkeypatch.setattr(Solver, "fit", counted_apart)
    monkeypatch.setattr(lattice, "_rounder", lambda _: lambda panel: panel.steps.zero_())  # also one launch
    settings = QuantConfig(calibration_method="Fisher", enable_solver=True, weight_bits=4)
    with second_device() as device, launches:
        quantize(
            Network(model, device), random_samples(model, 1) * 128, settings, GENERIC, work_folder=tmp_path
        )
    print(launches.counts)
    assert 0 < launches.counts["the solver"] < 6_000
    assert launches.counts.total() < 10_000
