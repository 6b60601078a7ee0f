"""Which nodes need more than 8 bits because of what their values mean, and in which form."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from qforge.config.schema import QuantConfig
from qforge.core.graph import npu_nodes, on_cpu
from qforge.core.op_traits import PRODUCTS, SHARES_GRID
from qforge.core.operands import data_inputs
from qforge.core.scheme import Scheme
from qforge.frontend.attention import find_attention
from qforge.quant.protection import meanings
from qforge.quant.protection.decoding import float_decoding, wide_decoding

USUAL_BITS = 8
"""The default width. Any other is the user's own choice."""

DECODING = "the decoding after the last layers"


@dataclass(frozen=True)
class Need:
    reason: str
    """What the nodes handle, to complete "16 bits for ..."."""
    nodes: list[ir.Node]
    form: Literal["wide input", "wide output", "float"] = "wide input"


def structural_needs(graph: ir.Graph, settings: QuantConfig, scheme: Scheme) -> list[Need]:
    """Only what this target can give, and nothing that would undo a width that the user chose."""
    if not settings.protect or scheme.dictates_types or settings.activation_bits < USUAL_BITS:
        return []
    widens = settings.activation_bits == USUAL_BITS < max(scheme.activation_bits)
    needs = _needs(graph, settings, has_every_float=scheme.float_ops is None)
    return [need for need in needs if need.nodes and (widens or need.form == "float")]


def _needs(graph: ir.Graph, settings: QuantConfig, has_every_float: bool) -> Iterator[Need]:
    nodes = npu_nodes(graph)

    def readers(values: Iterable[ir.Value]) -> list[ir.Node]:
        """A product is left out: its MACs are dear, and it averages its inputs' rounding."""
        read = set(values)
        return [
            n for n in nodes if n.op_type not in PRODUCTS and not read.isdisjoint(data_inputs(n).values())
        ]

    decoding = float_decoding(graph, settings.state_pairs)
    yield Need(DECODING, decoding, "float")
    yield Need(DECODING, [n for n in wide_decoding(graph, settings.state_pairs) if n not in decoding])
    yield Need("the results that the CPU reads", _last_before_the_cpu(nodes), "wide output")

    whole = meanings.whole_numbers(graph)
    indices = meanings.origins(meanings.rounded_to_whole(graph) & whole, SHARES_GRID | {"Add", "Sub", "Mul"})
    if any((node := value.producer()) and node.op_type == "Mul" for value in indices):
        yield Need("products of whole numbers", readers(indices), "float")  # they soon outgrow 16 bits
    yield Need("whole numbers", readers(value for value in whole if not _is_flag(value)))
    yield Need("coordinates", readers(meanings.coordinates(graph)))
    magnified = readers(meanings.magnified(graph))
    yield Need("divisors and logarithms", magnified, "float" if has_every_float else "wide input")
    yield Need("masks and infinities", readers(meanings.infinities(graph) | meanings.masked_logits(graph)))
    yield Need("residual streams", readers(meanings.residual_streams(graph)))
    attention = {n for each in find_attention(graph) for n in (each.softmax, *each.after, each.context)}
    yield Need("attention's probabilities", [node for node in nodes if node in attention])
    yield Need("scores that are ranked", [node for node in nodes if node.op_type == "TopK"])


def _is_flag(value: ir.Value) -> bool:
    """Whether a whole number is a boolean or a sign, which fits any grid."""
    makers = [node for each in meanings.origins([value], SHARES_GRID) if (node := each.producer())]
    return all(
        node.op_type in SHARES_GRID | {"Sign"}
        or (node.op_type == "Cast" and node.inputs[0] and node.inputs[0].dtype == ir.DataType.BOOL)
        for node in makers
    )


def _last_before_the_cpu(nodes: list[ir.Node]) -> list[ir.Node]:
    read = [value for node in nodes for value in node.outputs if any(map(on_cpu, value.consumers()))]
    makers = {value.producer() for value in meanings.origins(read, SHARES_GRID)}
    return [node for node in nodes if node in makers and node.op_type not in SHARES_GRID]
