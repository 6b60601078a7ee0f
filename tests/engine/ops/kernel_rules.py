"""What the executor relies on in every kernel, as checks of one call."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from qforge.core.graph import constant_of

# These read values on the host, have a result whose size depends on values, or upload Python data.
_BREAKS_A_CUDA_GRAPH = {
    "_local_scalar_dense",
    "equal",
    "is_nonzero",
    "lift_fresh",
    "masked_select",
    "nonzero",
}


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def check_rules(node, kernel, arguments):
    check_vmap_equals_loop(node, kernel, arguments)
    check_stays_on_device(kernel, arguments)
    check_gradient(node, kernel, arguments)


def check_vmap_equals_loop(node, kernel, arguments):
    """With all data inputs batched, then each alone. torch's own looping fallback counts as a failure."""
    data = [i for i, value in enumerate(node.inputs) if value is not None and constant_of(value) is None]
    for batched in {tuple(data), *((i,) for i in data)} - {()}:
        other = [_shuffled(x) if i in batched else x for i, x in enumerate(arguments)]
        stacked = [torch.stack([x, other[i]]) if i in batched else x for i, x in enumerate(arguments)]
        in_dims = tuple(0 if i in batched else None for i in range(len(arguments)))
        torch._C._functorch._set_vmap_fallback_enabled(False)
        try:
            together = as_tuple(torch.vmap(kernel, in_dims)(*stacked))
        finally:
            torch._C._functorch._set_vmap_fallback_enabled(True)
        apart = tuple(
            map(torch.stack, zip(as_tuple(kernel(*arguments)), as_tuple(kernel(*other)), strict=True))
        )
        torch.testing.assert_close(together, apart, equal_nan=True, rtol=1e-4, atol=1e-5)


def check_stays_on_device(kernel, arguments):
    """The kernel has been called once before, so its tables are in place."""
    seen = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.add(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    tensors = [x for x in arguments if x is not None]
    versions = [x._version for x in tensors]
    with Recorder():
        kernel(*arguments)
    assert not seen & _BREAKS_A_CUDA_GRAPH
    assert [x._version for x in tensors] == versions, "an input was written to"


def check_gradient(node, kernel, arguments):
    """Autograd against a central difference in FP64, along one random direction in the data inputs."""
    if node.op_type in ("Cast", "CastLike", "EyeLike"):  # their results have no FP64 form
        return
    generator = torch.Generator().manual_seed(0)
    arguments = [x.double() if x is not None and x.is_floating_point() else x for x in arguments]

    def noise(x):
        return torch.rand(x.shape, generator=generator, dtype=torch.float64)

    # Test data likes to sit on kinks and ties, so start a little to the side.
    lines = {
        i: (x + 1e-3 * (1 + noise(x)), noise(x))
        for i, (value, x) in enumerate(zip(node.inputs, arguments, strict=True))
        if x is not None and x.is_floating_point() and constant_of(value) is None
    }

    def at(t):
        moved = [lines[i][0] + t * lines[i][1] if i in lines else x for i, x in enumerate(arguments)]
        return as_tuple(kernel(*moved))[0]

    t, step = torch.zeros((), dtype=torch.float64, requires_grad=True), 1e-8
    y = at(t)
    if not lines or not y.is_floating_point() or not y.isfinite().all():
        return
    weights = noise(y)
    slope = torch.autograd.grad((y * weights).sum(), t)[0] if y.requires_grad else torch.zeros_like(t)
    torch.testing.assert_close(
        slope, ((at(step) - at(-step)) * weights).sum() / (2 * step), rtol=1e-3, atol=1e-3
    )


def _shuffled(x):
    """Another valid sample: the same values, so still within the op's domain, in other places."""
    if x.dtype == torch.int64 and x.ndim:  # a row of coordinates has to stay together
        return x.flip(0)
    return torch.cat([x.reshape(-1)[1:], x.reshape(-1)[:1]]).reshape(x.shape)
