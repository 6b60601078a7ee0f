"""Which number types each node is asked to use: the defaults, protection, then `layer_configs`."""

from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_ir as ir

from qforge.config.schema import DataType, LayerConfig, QuantConfig
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.graph import has_weights, npu_nodes, npu_outputs
from qforge.core.messages import require_known
from qforge.core.op_traits import NORMS, SHARES_GRID
from qforge.core.operands import data_inputs, multiplies_activations, sole_reader
from qforge.core.plan import IntType
from qforge.core.scheme import Scheme
from qforge.frontend import original_names, original_op_types
from qforge.frontend.attention import Attention, find_attention
from qforge.frontend.interface import nodes_between
from qforge.quant.protection.meanings import makers
from qforge.quant.protection.structure import USUAL_BITS, Need, structural_needs

FP32 = IntType(32, signed=True)
"""Stands for "not quantized" while types are chosen, and is wider than all. It never enters a plan."""


@dataclass
class Precision:
    input: IntType
    weight: IntType
    output: IntType | None = None
    """If None, the output takes the type that its readers need."""
    insists: bool = False
    """Whether it was selected by name or op type. If so, even a node that only moves data keeps its type."""
    pinned: set[str] = field(default_factory=set)
    """Those of "input", "weight" and "output" that a `layer_configs` entry set."""


def choose_precision(graph: ir.Graph, settings: QuantConfig, scheme: Scheme) -> dict[ir.Node, Precision]:
    check_widths(settings, scheme)
    nodes = npu_nodes(graph)
    bits = max(scheme.activation_bits) if settings.highest_mix_precision else settings.activation_bits
    default = IntType(bits, settings.symmetric_activations)
    chosen = {
        node: Precision(default, _weight_type(settings.weight_bits, settings, scheme)) for node in nodes
    }
    _widen_ends(graph, chosen, settings, scheme)
    _widen_transformer(graph, chosen, settings.transformer_opt_level, scheme)
    signed = _signed_nodes(graph) if scheme.signed_matmul else set()
    for need in structural_needs(graph, settings, scheme):
        _protect(need, chosen, signed, scheme)

    entries = sorted(enumerate(settings.layer_configs), key=lambda numbered: _priority(numbered[1]))
    for number, entry in entries:
        where = f"quant.layer_configs[{number}]"
        selected = _select(graph, nodes, entry, where)
        _apply(entry, {node: chosen[node] for node in selected}, where, scheme)
        unsigned = entry.data_type is not None and entry.data_type.startswith("U")
        if unsigned and _priority(entry) and (products := [n for n in selected if n in signed]):
            _warn_of(products, where, f"has no {entry.data_type} for", f"S{entry.data_type[1:]}", scheme)  # type: ignore[index]
    for node in signed & chosen.keys():
        chosen[node].input = IntType(chosen[node].input.bits, signed=True)
    return chosen


def check_widths(settings: QuantConfig, scheme: Scheme) -> None:
    for key, bits, offered in (
        ("weight_bits", settings.weight_bits, scheme.weight_bits),
        ("activation_bits", settings.activation_bits, scheme.activation_bits),
        (
            "end_layer_bits",
            settings.end_layer_bits,
            (0, *sorted({*scheme.weight_bits} & {*scheme.activation_bits})),
        ),
    ):
        if bits not in offered:
            raise UserError(
                f"quant.{key}: {scheme.name} has no {bits}-bit type; it has {', '.join(map(str, offered))}."
                " target=generic takes 2 to 16."
            )
    if not (settings.symmetric_weights or scheme.asymmetric_weights):
        raise UserError(f"quant.symmetric_weights: {scheme.name} has no zero point for weights.")


def _weight_type(bits: int, settings: QuantConfig, scheme: Scheme) -> IntType:
    return IntType(bits, signed=settings.symmetric_weights, narrow=scheme.narrow_weights)


def _widen(precision: Precision, bits: int) -> None:
    precision.input = IntType(max(precision.input.bits, bits), precision.input.signed)


def _protect(need: Need, chosen: dict[ir.Node, Precision], signed: set[ir.Node], scheme: Scheme) -> None:
    """Where the target lacks float for an op, it gets the widest integers."""
    widest = max(scheme.activation_bits)
    for node in need.nodes:
        precision = chosen[node]
        lacks_float = scheme.float_ops is not None and node.op_type not in {
            *scheme.float_ops,
            *SHARES_GRID,
            "Cast",
        }
        if need.form == "narrow table":
            precision.output = IntType(USUAL_BITS, signed=True)
        elif need.form == "wide output":
            if precision.input != FP32:
                precision.output = IntType(widest, precision.input.signed or node in signed)
        elif need.form == "float" and not (lacks_float or scheme.has_no_float):
            precision.input = precision.weight = FP32
        elif node.op_type not in scheme.narrow_ops:
            _widen(precision, widest)


def _widen_ends(
    graph: ir.Graph, chosen: dict[ir.Node, Precision], settings: QuantConfig, scheme: Scheme
) -> None:
    layers = [node for node in chosen if has_weights(node)]
    bits = settings.end_layer_bits
    for output in npu_outputs(graph):
        for node in makers([output]):  # an output takes its type from these nodes
            _widen(chosen[node], bits)
    for node in layers[:1] + layers[-1:]:
        _widen(chosen[node], bits)
        chosen[node].weight = _weight_type(max(bits, settings.weight_bits), settings, scheme)


def _widen_transformer(graph: ir.Graph, chosen: dict[ir.Node, Precision], level: int, scheme: Scheme) -> None:
    """Level 1 gives 16 bits to the norms and Softmax; level 2 to the residual sums and attention too."""
    if not level:
        return
    wide = {node for node in chosen if node.op_type in NORMS or node.op_type == "Softmax"}
    if level == 2:
        wide |= {node for attention in find_attention(graph) for node in _core(attention)}
        wide |= {before for node in wide for before in node.predecessors() if before.op_type == "Add"}
    if not wide:
        events.warn("quant.transformer_opt_level has no effect: the model has no norm or Softmax.")
    elif max(scheme.activation_bits) <= 8:
        events.warn(f"quant.transformer_opt_level: {scheme.name} has no type wider than 8 bits.")
    for node in wide & chosen.keys():
        _widen(chosen[node], max(scheme.activation_bits))


def _core(attention: Attention) -> list[ir.Node]:
    return [attention.scores, *attention.between, attention.softmax, *attention.after, attention.context]


def _signed_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Products of activations, attention's core, and the scaling of its queries and keys."""
    signed = {node for node in graph if multiplies_activations(node)}
    for attention in find_attention(graph):
        signed.update(_core(attention))
        for operand in data_inputs(attention.scores).values():
            while (node := operand.producer()) and sole_reader(operand):
                moving = [value for value in data_inputs(node).values() if value.const_value is None]
                if len(moving) != 1 or node.op_type not in {*SHARES_GRID, "Mul", "Div"}:
                    break
                signed.add(node)
                operand = moving[0]
    return signed


def _priority(entry: LayerConfig) -> int:
    return 2 if entry.layer_name or entry.layer_names else 1 if entry.op_type or entry.op_types else 0


def _select(graph: ir.Graph, nodes: list[ir.Node], entry: LayerConfig, where: str) -> list[ir.Node]:
    def matching(wanted: list[str], labels: Callable[[ir.Node], list[str]], what: str) -> list[ir.Node]:
        known = {label for node in graph for label in labels(node)}
        for label in filter(None, wanted):
            require_known(label, known, f"{where}: the model has no {what}")
        return [node for node in nodes if not set(wanted).isdisjoint(labels(node))]

    if _priority(entry) == 2:
        names = [entry.layer_name, *entry.layer_names]
        return matching(names, lambda node: [str(node.name), *original_names(node)], "layer")
    if _priority(entry) == 1:
        present = {node.op_type for node in nodes}
        # An op type that is still present selects only those nodes: "Add" does not mean each Conv that
        # absorbed a bias.
        return matching(
            ["Silu" if op_type == "Swish" else op_type for op_type in (entry.op_type, *entry.op_types)],
            lambda node: [node.op_type, *(old for old in original_op_types(node) if old not in present)],
            "op of type",
        )
    named = set(nodes_between(graph, entry.start_tensor_names, entry.end_tensor_names, where))
    between = [node for node in nodes if node in named]
    if not between:
        raise UserError(
            f"{where}: no layer lies between {entry.start_tensor_names} and {entry.end_tensor_names}."
        )
    return between


def _apply(entry: LayerConfig, selected: dict[ir.Node, Precision], where: str, scheme: Scheme) -> None:
    def offered(asked: DataType | None) -> IntType | None:
        dtype = None if asked is None else _int_type(asked)
        if dtype and (dtype != FP32 or scheme.has_no_float) and dtype.bits not in scheme.activation_bits:
            signed = dtype.signed and dtype != FP32
            dtype = IntType(_nearest_width(dtype.bits, scheme.activation_bits), signed)
            if selected:
                _warn_of(list(selected), where, f"has no {asked} for", str(dtype), scheme)
        return dtype

    reads, writes = offered(entry.data_type), offered(entry.output_data_type)
    refused = []
    for node, precision in selected.items():
        if dtype := reads:
            lacks_float = scheme.float_ops is not None and node.op_type not in scheme.float_ops
            if dtype == FP32 and lacks_float:
                refused.append(node)
                dtype = IntType(max(scheme.activation_bits), signed=False)
            precision.input, precision.insists = dtype, _priority(entry) > 0
            if "output" not in precision.pinned:
                precision.output = None  # the user's type beats protection's, on both sides
            precision.pinned.add("input")
        if writes:
            precision.output = writes
            precision.pinned.add("output")
    if refused:
        _warn_of(refused, where, "has no FP32 input for", f"{max(scheme.activation_bits)} bits", scheme)
    if entry.weight_data_type:
        layers = [node for node in selected if has_weights(node)]
        weight = _int_type(entry.weight_data_type)
        if entry.weight_data_type != DataType.FP32 or scheme.has_no_float:
            signed = not (entry.weight_data_type.startswith("U") and scheme.asymmetric_weights)
            weight = IntType(_nearest_width(weight.bits, scheme.weight_bits), signed, scheme.narrow_weights)
            if layers and str(weight) != entry.weight_data_type:
                _warn_of(layers, where, f"has no {entry.weight_data_type} weights for", str(weight), scheme)
        if not layers:
            events.warn(f"{where}: weight_data_type has no effect, as none of these layers has weights.")
        for node in layers:
            selected[node].weight = weight
            selected[node].pinned.add("weight")


def _nearest_width(bits: int, offered: tuple[int, ...]) -> int:
    """The narrowest offered width that is at least `bits`, or else the widest."""
    return min((width for width in offered if width >= bits), default=max(offered))


def _int_type(dtype: DataType) -> IntType:
    return (
        FP32 if dtype == DataType.FP32 else IntType(int("".join(filter(str.isdigit, dtype))), dtype[0] == "S")
    )


def _warn_of(nodes: list[ir.Node], where: str, lack: str, used: str, scheme: Scheme) -> None:
    op_types = ", ".join(sorted({node.op_type for node in nodes}))
    events.warn(f"{where}: {scheme.name} {lack} {op_types} (such as {nodes[0].name!r}); using {used}.")
