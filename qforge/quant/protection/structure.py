"""Which nodes need more than 8 bits because of what their values mean, and in which form."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from qforge.config.schema import QuantConfig
from qforge.core.graph import npu_nodes, on_cpu
from qforge.core.op_traits import PRODUCTS, SHARES_GRID, SUMS
from qforge.core.operands import data_inputs
from qforge.core.scheme import Scheme
from qforge.frontend.attention import find_attention
from qforge.quant.protection import meanings
from qforge.quant.protection.decoding import float_decoding, wide_decoding
from qforge.quant.tables import has_scaled_rows

USUAL_BITS = 8
"""The default width. Any other is the user's own choice."""

DECODING = "the decoding after the last layers"
_DIVISORS, _MASKS = "divisors and logarithms", "masks and infinities"


@dataclass(frozen=True)
class Need:
    reason: str
    """What the nodes handle, to complete "16 bits for ..."."""
    nodes: list[ir.Node]
    form: Literal["wide input", "wide output", "float", "narrow table"] = "wide input"


def structural_needs(graph: ir.Graph, settings: QuantConfig, scheme: Scheme) -> list[Need]:
    """Lists only what this target can give, and nothing that would undo a width that the user chose."""
    if not settings.protect or scheme.dictates_types or settings.activation_bits < USUAL_BITS:
        return []
    needs = _needs(graph, settings, has_every_float=scheme.float_ops is None)
    return [need for need in needs if need.nodes and (widens(settings, scheme) or need.form == "float")]


def widens(settings: QuantConfig, scheme: Scheme) -> bool:
    """Whether protection has a wider integer type to give."""
    return not scheme.dictates_types and settings.activation_bits == USUAL_BITS < max(scheme.activation_bits)


def _needs(graph: ir.Graph, settings: QuantConfig, has_every_float: bool) -> Iterator[Need]:
    nodes = npu_nodes(graph)

    def readers(values: Iterable[ir.Value], products: bool = False) -> list[ir.Node]:
        """Products are left out by default: wide MACs are slow, and their sums average out rounding."""
        read = set(values)
        reading = (node for node in nodes if not read.isdisjoint(data_inputs(node).values()))
        return [node for node in reading if products or node.op_type not in PRODUCTS]

    def makers(values: Iterable[ir.Value]) -> list[ir.Node]:
        made = set(meanings.makers(values))
        return [node for node in nodes if node in made]

    decoding = float_decoding(graph, settings.state_pairs)
    yield Need(DECODING, decoding, "float")
    yield Need(
        DECODING, [node for node in wide_decoding(graph, settings.state_pairs) if node not in decoding]
    )
    for_cpu = [value for node in nodes for value in node.outputs if any(map(on_cpu, value.consumers()))]
    yield Need("the results that the CPU reads", makers(for_cpu), "wide output")

    whole = meanings.whole_numbers(graph)
    indices = meanings.origins(meanings.rounded_to_whole(graph) & whole, SHARES_GRID | SUMS | {"Mul"})
    if any((node := value.producer()) and node.op_type == "Mul" for value in indices):
        yield Need("products of whole numbers", readers(indices), "float")  # they soon outgrow 16 bits
    yield Need("whole numbers", readers(whole - meanings.small_whole_numbers(whole), products=True))
    yield Need("coordinates", readers(meanings.coordinates(graph)))

    magnifying = meanings.magnifying(graph)
    yield Need(
        _DIVISORS,
        [node for node in nodes if node in magnifying],
        "float" if has_every_float else "wide input",
    )
    if not has_every_float:  # No grid can represent the 1e-15 that keeps a divisor from zero.
        guarded = meanings.guarded_divisions(graph)
        yield Need(_DIVISORS, guarded, "float")
        operands = (value for node in guarded for value in data_inputs(node).values())
        yield Need(_DIVISORS, [node for node in makers(operands) if node not in guarded], "wide output")

    infinite = meanings.infinities(graph)
    yield Need(_MASKS, readers(infinite | meanings.masked_logits(graph)))
    yield Need(_MASKS, [node for node in makers(infinite) if node not in decoding], "wide output")
    yield Need("embedding tables", list(filter(has_scaled_rows, nodes)), "narrow table")
    yield Need(
        "the scales of embedding tables",
        [n for n in readers(meanings.scaled_rows(graph)) if n.op_type == "Mul"],
    )
    yield Need("residual streams", readers(meanings.residual_streams(graph)))
    attention = {n for each in find_attention(graph) for n in (each.softmax, *each.after, each.context)}
    yield Need("attention's probabilities", [node for node in nodes if node in attention])
    yield Need("scores that are ranked", [node for node in nodes if node.op_type == "TopK"])
