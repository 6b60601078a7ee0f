"""Finding, in the float model, what would not fit in FP16."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from qforge.core import events
from qforge.core.graph import Sample, constant_of, name_of, npu_nodes
from qforge.core.messages import abridged, require_known
from qforge.core.plan import LARGEST_HALF
from qforge.frontend import original_names
from qforge.frontend.reference import ReferenceSession
from qforge.targets.gx.arithmetic import MEANS, reduced_axes
from qforge.targets.limits import describe

_HEADROOM = 4  # only a few samples are looked at, and a mean that divides first costs little


def named_means(graph: ir.Graph, names: Iterable[str]) -> set[ir.Node]:
    """A mean is known by its own name, its output's, or that of a node that it replaced."""
    known = [
        (name, node)
        for node in npu_nodes(graph)
        if node.op_type in MEANS
        for name in (name_of(node), name_of(node.outputs[0]), *original_names(node))
    ]
    for name in names:
        require_known(name, dict(known), "gx.mean_shrink_ops: the model has no mean")
    return {node for name, node in known if name in names}


def check_half_range(model: ir.Model, samples: Sequence[Sample]) -> set[ir.Node]:
    """Warns of the tensors that overflow, and returns the means whose sums might."""
    nodes = npu_nodes(model.graph)
    read = [value for node in nodes for value in node.inputs if value is not None]
    floats = [v for v in (*read, *(node.outputs[0] for node in nodes)) if v.dtype == ir.DataType.FLOAT]
    constants = {name_of(value): data for value in floats if (data := constant_of(value)) is not None}
    session = ReferenceSession(model, [name_of(value) for value in floats if value.producer()])
    peaks: dict[str, float] = {}
    shrunk = set()
    for sample in samples:
        tensors = constants | sample | session.run(sample)
        for node in nodes:
            if node.op_type in MEANS:
                terms = tensors[name_of(node.inputs[0])].astype(np.float64)
                axes = tuple(reduced_axes(node))
                if node.op_type == "LayerNormalization":
                    terms -= terms.mean(axes, keepdims=True)
                if node.op_type.endswith("Normalization"):
                    terms = tensors[f"the squares in {node.name}"] = terms**2
                if np.abs(terms).sum(axes).max() * _HEADROOM > LARGEST_HALF:
                    shrunk.add(node)
        peaks = {name: max(peaks.get(name, 0), np.abs(data).max(initial=0)) for name, data in tensors.items()}
    if large := [f"{name!r} ({peak:.3g})" for name, peak in peaks.items() if peak > LARGEST_HALF]:
        events.warn(
            f"FP16 ends at {LARGEST_HALF:.0f}, so these will overflow on the chip: {abridged(large)}. "
            "Scale the input down, or the layer before."
        )
    if shrunk:
        means = describe([node for node in nodes if node in shrunk])
        events.note(f"{means} will divide before adding, so that the sum stays within FP16.")
    return shrunk
