"""An output that joins large values with small ones, as boxes with scores, on one scale."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import torch

from qforge.analysis.diagnoses.diagnosis import LAYER_CONFIGS, Diagnosis
from qforge.core.graph import Sample, name_of
from qforge.core.operands import is_float
from qforge.core.plan import QuantPlan
from qforge.engine.network import Network
from qforge.quant.fake_quantized import FakeQuantized
from qforge.quant.similarity import Similarity

_REARRANGING = ("Concat", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_FEWEST_STEPS = 16  # a slice that spans fewer has lost four of its bits, or all
_LEAST_RATIO = 8


@dataclass
class Slice:
    """What a Concat puts into an output. The output's own figures hide a small slice's error."""

    similarity: Similarity = field(default_factory=Similarity)
    peak: float = 0.0


@torch.no_grad()
def score_slices(network: Network, plan: QuantPlan, samples: Sequence[Sample]) -> dict[str, dict[str, Slice]]:
    """By output and tensor, for the outputs that are joined from several."""
    parts = {name: _joined(network.activations[name])[0] for name in network.outputs}
    parts = {name: found for name, found in parts.items() if len(found) > 1}
    slices = {name: Slice() for found in parts.values() for name in found}
    hooks = FakeQuantized(network, plan)
    for batch in network.batches(samples if slices else ()):
        exact, quantized = network.forward(batch, keep=slices), network.forward(batch, hooks, slices)
        for name, part in slices.items():
            values = exact[name].cpu().numpy()
            part.similarity.add(values, quantized[name].cpu().numpy())
            part.peak = float(np.abs(values).max(initial=part.peak, where=np.isfinite(values)))
    return {output: {name: slices[name] for name in found} for output, found in parts.items()}


def find_mixed_ranges(
    network: Network, plan: QuantPlan, slices: dict[str, dict[str, Slice]]
) -> Iterator[Diagnosis]:
    for output, parts in slices.items():
        if (grid := plan.tensor_grid(output)) is None:
            continue
        widest = max(parts, key=lambda name: parts[name].peak)
        limit = min(_FEWEST_STEPS * grid.scale, parts[widest].peak / _LEAST_RATIO)
        if crushed := [
            f"{name!r} (up to {part.peak:.3g}) has an SQNR of {part.similarity.sqnr_db:.1f} dB"
            for name, part in parts.items()
            if 0 < part.peak < limit
        ]:
            joins = [name_of(node) for node in _joined(network.activations[output])[1]]
            cut = [part for name in network.outputs for part in (parts if name == output else [name])]
            yield Diagnosis(
                "mixed_ranges",
                f"The output {output!r} mixes ranges: {widest!r} reaches {parts[widest].peak:.3g}, "
                f"so one step is {grid.scale:.3g}, and {'; '.join(crushed)}. Cut before the join, with "
                f"output_names {json.dumps(cut, ensure_ascii=False)}, or keep the join in float.",
                {LAYER_CONFIGS: [{"layer_names": joins, "data_type": "FP32"}]},
            )


def _joined(output: ir.Value) -> tuple[list[str], list[ir.Node]]:
    """The tensors that are only rearranged into `output`, and the Concats on the way."""
    parts, joins, pending, seen = [], [], [(output, output)], set()
    while pending:
        value, joined = pending.pop()
        node = value.producer()
        if value in seen or not is_float(value) or value.const_value is not None:
            continue
        seen.add(value)
        if node is None or node.op_type not in _REARRANGING:
            parts.append(name_of(joined))
        elif node.op_type == "Concat":
            joins.append(node)
            pending += [(source, source) for source in reversed(node.inputs) if source is not None]
        elif (source := node.inputs[0]) is not None:
            pending.append((source, joined))
    return parts, joins
