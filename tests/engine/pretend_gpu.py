"""What the CPU can show of a GPU's rules: a second device, and a recording that replays like a CUDA graph."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from qforge.engine import network
from qforge.quant.layerwise import fit

aten = torch.ops.aten
CPU, ELSEWHERE = torch.device("cpu"), torch.device("meta")
_TAKE_HOST_OPERANDS = (aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default)


class Remote(torch.Tensor):
    """Says that it is on another device, and keeps real values. NumPy cannot read it."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, data):
        tensor = cls._make_wrapper_subclass(
            cls, data.shape, data.stride(), data.storage_offset(), dtype=data.dtype, device=ELSEWHERE
        )
        tensor.on_host = data
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run_remotely(op, args, kwargs or {})


def _run_remotely(op, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    remote = any(isinstance(x, Remote) for x in tensors)
    may_mix = op is aten.copy_.default or (op in _TAKE_HOST_OPERANDS and isinstance(args[0], Remote))
    if remote and not may_mix and any(x.ndim and not isinstance(x, Remote) for x in tensors):
        raise AssertionError(f"{op} got tensors on two devices")
    if kwargs.get("device") is not None:
        remote, kwargs = kwargs["device"] == ELSEWHERE, kwargs | {"device": CPU}
    given = {id(x.on_host if isinstance(x, Remote) else x): x for x in tensors}
    args, kwargs = tree_map_only(Remote, lambda x: x.on_host, (args, kwargs))

    def result(x):
        if id(x) not in given:
            return Remote(x) if remote else x
        return given[id(x)]

    return tree_map_only(torch.Tensor, result, op(*args, **kwargs))


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return _run_remotely(op, args, kwargs or {})


class _Uploads(TorchFunctionMode):
    """`torch.tensor` and `x[i] = number` make their tensor out of the dispatcher's sight."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == ELSEWHERE:
            return function(*args, **kwargs | {"device": CPU}).to(ELSEWHERE)
        if function is torch.Tensor.__setitem__ and not isinstance(args[2], torch.Tensor):
            args = (*args[:2], args[0].new_full((), args[2]))
        return function(*args, **kwargs)


@contextmanager
def second_device():
    """Computes on the CPU, but as CUDA does, refuses any operator whose tensors are on two devices."""
    with (
        mock.patch.dict(network._BATCH_ELEMENTS, meta=network._BATCH_ELEMENTS["cuda"]),
        mock.patch.dict(fit._CHUNK_ELEMENTS, meta=fit._CHUNK_ELEMENTS["cuda"]),
        mock.patch("torch.optim.adam._device_dtype_check_for_fused"),
        _Uploads(),
        _Operators(),
    ):
        yield ELSEWHERE


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        by_position = op is aten.index.Tensor and all(i is None or i.dtype != torch.bool for i in args[1])
        if (waits and not by_position) or op is aten.lift_fresh.default:
            raise RuntimeError(f"{op} is not permitted when stream is capturing")
        result = op(*args, **kwargs or {})
        if op.namespace == "aten" and not op.is_view:
            self.calls.append((op, args, kwargs or {}, tree_leaves(result)))
        return result

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, buffers in self.calls:
            results = tree_leaves(op(*args, **kwargs))
            for buffer, result in zip(buffers, results, strict=True):
                if buffer is not None and buffer.data_ptr() != result.data_ptr():
                    buffer.copy_(result)


def record(step):
    """As `capture`: no Python runs again, each operator reuses its memory, and none may wait for the host."""
    step()
    with _Recording() as recording:
        step()
    return recording.replay
