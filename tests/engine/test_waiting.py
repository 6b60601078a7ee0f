"""How often the host would wait for a GPU. It must not do so for each node, or the GPU would idle."""

from collections import Counter

import onnx
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import qforge
from qforge.methods import fisher_ranges
from qforge.pipeline import quantizing, stages
from qforge.quant import probing
from qforge.quant.auto import search
from tests.end_to_end.project import TINY, model_from, write_samples
from tests.engine.pretend_gpu import CPU, ELSEWHERE, Remote, second_device

aten = torch.ops.aten
WATCHED = {
    "judge": (quantizing.Referee, "scores"),
    "search": (search, "measure_noise"),
    "ranges": (probing.Probe, "show"),
}


class Waits(TorchDispatchMode):
    """Counts reads of a result, shapes that depend on values, and copies that block."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_remote = bool(args) and isinstance(args[0], Remote)
        if op is aten._to_copy.default:
            uploads = not is_remote and kwargs.get("device") == ELSEWHERE and not kwargs.get("non_blocking")
            self.count += uploads or (is_remote and kwargs.get("device") == CPU)
        elif is_remote and (
            op is not aten.index.Tensor or any(i is not None and i.dtype == torch.bool for i in args[1])
        ):
            self.count += bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags})
        return op(*args, **kwargs)


def most_waits_in_a_call(units, monkeypatch):
    nodes = [
        f"c{n} = Conv <pads = [1, 1, 1, 1]> (x{n}, w{n})  s{n} = Sigmoid (c{n})  m{n} = Mul (c{n}, s{n})"
        f"  r{n} = Relu (m{n})  x{n + 1} = Add (r{n}, x{n})"
        for n in range(units)
    ]
    text = f"g (float[1, 3, 8, 8] x0) => (float[1, 3, 8, 8] x{units}) {{ {' '.join(nodes)} }}"
    model = model_from(text, **{f"w{n}": (3, 3, 3, 3) for n in range(units)})
    del model.opset_import[1]
    onnx.save(model, "model.onnx")
    waits, most = Waits(), Counter()

    def counted(name, function):
        def call(*arguments, **options):
            before = waits.count
            result = function(*arguments, **options)
            most[name] = max(most[name], waits.count - before)
            return result

        return call

    settings = ["quant=auto", "quant.auto.sqnr_db=70", "quant.auto.tries=1", f"output_dir=out{units}"]
    with monkeypatch.context() as patch, second_device() as device, waits:
        patch.setattr(stages, "open_device", lambda _: device)
        for name, (owner, attribute) in WATCHED.items():
            patch.setattr(owner, attribute, counted(name, getattr(owner, attribute)))
        qforge.build(qforge.load_config(None, [*TINY, *settings]))
    return most


def test_a_deeper_model_waits_no_more_often(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_samples("samples", count=8)
    shallow, deep = (most_waits_in_a_call(units, monkeypatch) for units in (1, 2))
    assert shallow.keys() == WATCHED.keys()
    assert min(shallow.values()) > 0
    assert deep == shallow


def test_the_gradients_sums_on_the_device_are_the_compiled_ones():
    values, gradient = torch.randn(2, 3, 9001, generator=torch.Generator().manual_seed(0))
    values[:, ::2] = 0
    with second_device() as device:
        there = [each.cpu() for each in fisher_ranges._sum_gradients(values.to(device), gradient.to(device))]
    sums, squares = fisher_ranges._sum_gradients(values, gradient)
    assert_close([sums, squares], there, rtol=1e-5, atol=1e-4)
    assert_close(
        [sums.sum(1), squares],
        [gradient[:, 1::2].sum(1), gradient[:, 1::2].square().sum()],
        rtol=1e-4,
        atol=1e-3,
    )
