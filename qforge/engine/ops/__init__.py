"""The torch kernel of each node of the canonical graph.

A kernel is a plain function. It takes one argument per node input (None for an omitted one), in the
node's exact ONNX shapes, and returns a tensor, or a tuple if the node has several outputs. Whatever
decides a shape is read from the graph's constants when the kernel is built.

The executor batches kernels with `torch.vmap` and captures them in CUDA graphs. So a kernel never
writes in place, never reads a tensor's values on the host, and after its first call on a device
copies nothing to it.

A whole build also needs a rule for the op in `qforge.lowering.ops`.
"""

from qforge.engine.ops import (  # noqa: F401  (importing a module registers its ops)
    elementwise,
    generators,
    indexing,
    layers,
    long_tail,
    movement,
    normalization,
    pooling,
    reductions,
    resize,
    sampling,
)
from qforge.engine.ops.registry import (
    Kernel,
    Unsupported,
    kernel_for,
    register_op,
    supported_ops,
    why_unsupported,
)

__all__ = ["Kernel", "Unsupported", "kernel_for", "register_op", "supported_ops", "why_unsupported"]
