"""The quantized ONNX that ATC imports, and the record of its scales, in the forms that AMCT saves."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from google.protobuf.text_encoding import CEscape

from qforge.core.errors import UserError
from qforge.core.graph import constant_of, name_of, npu_outputs, shape_of
from qforge.core.plan import Edge, QuantPlan, round_to_half
from qforge.export.builder import GraphBuilder
from qforge.export.npu_part import npu_part
from qforge.export.plain import make_plain

_INT8, _INT32 = ir.DataType.INT8, ir.DataType.INT32
_KEPT_BITS = np.uint32(0xFFFFE000)  # of a scale's FP32 pattern
_TO_FLOAT32 = 0  # the graph stays FP32 as it is written; ATC's precision mode makes it FP16


@dataclass(frozen=True)
class IntegerLayer:
    """A layer's numbers as the chip takes them."""

    step: float
    offset: int
    """The int8 input that stands for zero."""
    weight: np.ndarray
    """int8; [inputs, outputs] for a FullyConnected."""
    weight_scale: np.ndarray
    """One for each output channel, or one for all."""
    bias: np.ndarray
    """int32, without the offset's share: ATC works that out."""

    @classmethod
    def of(cls, node: ir.Node, plan: QuantPlan) -> "IntegerLayer | None":
        layer, grid = plan.weights.get(name_of(node)), plan.edge_grid(Edge(name_of(node), 0))
        if layer is None or grid is None:
            return None
        if not layer.integer_bias:
            raise UserError(
                f"The bias of {node.name!r} overflows 32 bits. Unset quant.disable_auto_refine_scale."
            )
        return cls(
            grid.scale,
            grid.zero_point - (0 if grid.dtype.signed else 128),
            np.ascontiguousarray(layer.codes.T) if node.op_type == "FullyConnected" else layer.codes,
            layer.scale if layer.scale.size == 1 else np.resize(layer.scale, layer.bias.shape),
            layer.bias_codes(grid.scale).astype(np.int32),
        )

    @property
    def multiplier(self) -> float:
        return float(np.float32(1 / self.step))

    @property
    def output_scale(self) -> np.ndarray:
        """The plan's scales are snapped, so the bits that go here hold only FP32's own rounding."""
        return ((self.weight_scale * np.float32(self.step)).view(np.uint32) & _KEPT_BITS).view(np.float32)


def to_deploy(model: ir.Model, plan: QuantPlan) -> ir.Model:
    """The NPU's part of the model. With an empty plan, the float model that the record file describes."""
    model = model.clone()
    ends = [name_of(value) for value in npu_outputs(model.graph)]
    build = GraphBuilder(model.graph)
    for node in list(model.graph):
        build.move_before(node)
        if layer := IntegerLayer.of(node, plan):
            _write_layer(build, node, layer)
            continue
        for index, value in enumerate(node.inputs):
            # In FP16 a mask of -1e9 would become -infinity.
            if Edge(name_of(node), index) in plan.half_edges and (data := constant_of(value)) is not None:
                node.replace_input_with(index, build.constant(name_of(value), round_to_half(data)))
    make_plain(model)
    return npu_part(model, ends)


def record_text(model: ir.Model, plan: QuantPlan) -> str:
    lines = []
    for node in model.graph:
        if layer := IntegerLayer.of(node, plan):
            fields = [
                f"scale_d: {layer.step:.9g}",
                f"offset_d: {layer.offset}",
                *(f"scale_w: {scale:.9g}" for scale in layer.weight_scale),
                *["offset_w: 0"] * layer.weight_scale.size,
                'dst_type: "INT8"',
            ]
            key = CEscape(name_of(node).encode(), as_utf8=False)
            lines += ["record {", f'  key: "{key}"', "  value {", *(f"    {f}" for f in fields), "  }", "}"]
    return "".join(f"{line}\n" for line in lines)


def _write_layer(build: GraphBuilder, node: ir.Node, layer: IntegerLayer) -> None:
    name, source, shape = name_of(node), node.inputs[0], shape_of(node.outputs[0])
    constant = build.own_constant  # ATC folds each layer's own offset into its bias
    codes = build.add(
        "AscendQuant", [source], f"{name}.quant.output", _INT8, shape_of(source),
        scale=layer.multiplier, offset=float(layer.offset), dst_type="INT8",
    )  # fmt: skip
    weight, bias = constant(f"{name}.weight", layer.weight), constant(f"{name}.bias", layer.bias)
    if node.op_type != "FullyConnected":
        attributes = {key: found.value for key, found in node.attributes.items()}
        total = product = build.add(
            node.op_type, [codes, weight, bias], f"{name}.sum", _INT32, shape, **attributes
        )
    elif len(shape) == 2:
        total = product = build.add("Gemm", [codes, weight, bias], f"{name}.sum", _INT32, shape)
    else:
        product = build.add("MatMul", [codes, weight], f"{name}.product", _INT32, shape)
        total = build.add("Add", [product, bias], f"{name}.sum", _INT32, shape)
    parameter = constant(f"{name}.dequant.param", layer.output_scale.view(np.uint32).astype(np.uint64))
    result = build.add("AscendDequant", [total, parameter], f"{name}.dequant.output")
    quant, dequant = codes.producer(), result.producer()
    assert quant is not None and dequant is not None
    quant.name, dequant.name = build.unique(f"{name}.quant"), build.unique(f"{name}.dequant")
    dequant.attributes["dtype"] = ir.AttrInt64("dtype", _TO_FLOAT32)
    build.replace(node, result, heir=product.producer())
