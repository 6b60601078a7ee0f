"""The widths that each node may be given, and how a choice of them is written as `layer_configs`."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import NamedTuple

import onnx_ir as ir

from qforge.config.schema import DataType, LayerConfig, QuantConfig
from qforge.core.graph import FUSED_DOMAIN, name_of, npu_outputs
from qforge.core.op_traits import SHARES_GRID
from qforge.core.operands import activations_read, data_inputs
from qforge.core.plan import Edge, IntType
from qforge.core.scheme import Integers, Scheme
from qforge.frontend import original_op_types
from qforge.quant.annotate import Annotation
from qforge.quant.equalize.added_nodes import is_added
from qforge.quant.placement import place_types, wanted_precision
from qforge.quant.precision import FP32
from qforge.quant.protection.structure import USUAL_BITS

_NAMEABLE_BITS = (8, 16)  # in Pulsar2's `layer_configs`
_HALF = 16


class Widths(NamedTuple):
    """In bits. `output` is 0 unless the node writes one of the model's outputs."""

    input: int
    weight: int
    output: int


Mix = dict[ir.Node, Widths]
"""The widths chosen for every node that has a choice."""


@dataclass(frozen=True)
class _Types:
    data_type: DataType | None
    weight_data_type: DataType | None
    output_data_type: DataType | None


class Choices:
    """The types that the config gives are the narrowest. Any that the user did not set may be widened.

    On a target where only the layers compute in integers, the only choice is to leave a layer in FP16.
    """

    def __init__(self, graph: ir.Graph, settings: QuantConfig, scheme: Scheme) -> None:
        self._graph, self._settings, self._scheme = graph, settings, scheme
        self.floor = place_types(graph, settings, scheme)
        self._precision = wanted_precision(graph, settings, scheme)
        self.writers = {
            name_of(output): writer for output in npu_outputs(graph) if (writer := self._writer(output))
        }
        """For each quantized output of the model, the node whose `output_data_type` decides its type."""
        options = {node: self._options(node) for node in self._precision}
        self.options = {node: widths for node, widths in options.items() if len(widths) > 1}
        """Each node's possible widths, from the narrowest to the widest."""

    @property
    def narrowest(self) -> Mix:
        return {node: options[0] for node, options in self.options.items()}

    @property
    def widest(self) -> Mix:
        return {node: options[-1] for node, options in self.options.items()}

    def settings_for(self, mix: Mix) -> QuantConfig:
        return replace(self._settings, layer_configs=[*self._settings.layer_configs, *self._entries(mix)])

    def annotate(self, mix: Mix) -> Annotation:
        return place_types(self._graph, self.settings_for(mix), self._scheme)

    def widenings(self) -> Iterator[tuple[ir.Node, Widths, Widths]]:
        """The smallest possible widenings, each as a node with its widths before and after."""
        for node, (floor, *wider) in self.options.items():
            if len(wider) == 1:
                yield node, floor, wider[0]
                continue
            for part in Widths._fields:
                chain = sorted({floor._replace(**{part: getattr(each, part)}) for each in (floor, *wider)})
                yield from ((node, before, after) for before, after in pairwise(chain))

    def is_next(self, node: ir.Node, reached: Widths, wider: Widths) -> bool:
        """Whether going from `reached` to `wider` skips no width."""
        offered = zip(*self.options[node], strict=True)
        return not any(
            a < bits < b for a, b, each in zip(reached, wider, offered, strict=True) for bits in each
        )

    def _writer(self, output: ir.Value) -> ir.Node | None:
        """The node that computes the output. Pulsar2 ignores types on nodes that only move or clamp it."""
        plan = self.floor.plan
        sources = self.floor.sources.get(plan.tensors.get(name_of(output), ""), [])
        writers = [
            node.inputs[0].producer() if self._is_fused_clamp(node) and node.inputs[0] else node
            for source in sources
            if (node := source.producer())
        ]
        set_by_user = any(self._is_set_by_user(node) for node in (*writers, output.producer()) if node)
        return writers[0] if writers and not set_by_user else None

    def _is_set_by_user(self, node: ir.Node) -> bool:
        """Whether the user set the output's type. Under protection, setting the input's type counts too."""
        fixed = {"output"} if self._settings.enable_auto else {"input", "output"}
        return not fixed.isdisjoint(self._precision[node].pinned)

    def _is_fused_clamp(self, node: ir.Node) -> bool:
        reads_codes = Edge(name_of(node), 0) in self.floor.plan.edges
        return 0 in data_inputs(node) and not reads_codes and self._precision[node].input != FP32

    def _options(self, node: ir.Node) -> list[Widths]:
        precision, plan, scheme = self._precision[node], self.floor.plan, self._scheme
        settings = self._settings
        # quant=auto may widen from any width. Protection leaves alone any but the default, as the user chose
        # it.
        free_inputs = settings.enable_auto or settings.activation_bits == USUAL_BITS
        free_weights = settings.enable_auto or settings.weight_bits == USUAL_BITS
        if scheme.dictates_types:
            weight = self.floor.weight_types.get(node)
            if not (
                weight and scheme.integers == Integers.LAYER_INPUTS and free_weights and not precision.pinned
            ):
                return []
            return [Widths(precision.input.bits, weight.bits, 0), Widths(_HALF, _HALF, 0)]

        def from_floor(bits: int, offered: tuple[int, ...], free: bool) -> list[int]:
            return [bits, *(wider for wider in _NAMEABLE_BITS if free and wider > bits and wider in offered)]

        reads_codes = any(Edge(name_of(node), index) in plan.edges for index in data_inputs(node))
        has_own_type = reads_codes and node.op_type not in SHARES_GRID | scheme.narrow_ops
        written = [
            grid.dtype.bits
            for name, writer in self.writers.items()
            if writer is node and (grid := plan.tensor_grid(name))
        ]
        inputs = from_floor(
            precision.input.bits,
            scheme.activation_bits,
            has_own_type and free_inputs and "input" not in precision.pinned,
        )
        weights = from_floor(
            precision.weight.bits,
            scheme.weight_bits,
            node in self.floor.weight_types and free_weights and "weight" not in precision.pinned,
        )
        outputs = from_floor(min(written, default=0), scheme.activation_bits, bool(written) and free_inputs)
        return [Widths(*widths) for widths in product(inputs, weights, outputs)]

    def _types(self, node: ir.Node, widths: Widths) -> _Types:
        if self._scheme.dictates_types:
            return _Types(DataType.FP32, None, None)
        precision = self._precision[node]
        signs = precision.input.signed, precision.weight.signed, self._settings.symmetric_activations
        return _Types(
            *(
                DataType(str(IntType(bits, signed))) if bits > floor else None
                for bits, floor, signed in zip(widths, self.options[node][0], signs, strict=True)
            )
        )

    def _entries(self, mix: Mix) -> list[LayerConfig]:
        """Pulsar2 names fused nodes itself, so they are selected by their op type or by their tensors."""
        types = {node: self._types(node, mix[node]) for node in mix if mix[node] != self.options[node][0]}
        present = Counter(node.op_type for node in self._precision)
        own = {node.op_type for node in self._precision if not is_added(node)}
        alike = Counter((node.op_type, wanted) for node, wanted in types.items())
        op_types: dict[_Types, set[str]] = defaultdict(set)
        names: dict[_Types, list[str]] = defaultdict(list)
        by_tensors = []
        for node, wanted in types.items():
            if alike[node.op_type, wanted] == present[node.op_type] and node.op_type in own:
                op_types[wanted].add(node.op_type)
            elif _is_fused(node) and len(read := activations_read(node)) == 1:
                end = [name_of(node.outputs[0])]
                by_tensors.append(LayerConfig(start_tensor_names=read, end_tensor_names=end, **vars(wanted)))
            else:
                names[wanted].append(name_of(node))
        return [
            *(LayerConfig(op_types=sorted(chosen), **vars(wanted)) for wanted, chosen in op_types.items()),
            *(LayerConfig(layer_names=chosen, **vars(wanted)) for wanted, chosen in names.items()),
            *by_tensors,
        ]


def _is_fused(node: ir.Node) -> bool:
    """Whether the frontend made this op by fusing several, as for a LayerNormalization written out."""
    return node.domain == FUSED_DOMAIN or node.op_type not in original_op_types(node)
