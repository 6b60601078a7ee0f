"""The quantized ONNX that ATC imports, and the record of its scales, in the forms that AMCT saves."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from google.protobuf.text_encoding import CEscape

from qforge.core.editing import Editor, operand
from qforge.core.errors import UserError
from qforge.core.graph import constant_of, name_of, npu_outputs, shape_of
from qforge.core.plan import Edge, QuantPlan, round_to_half
from qforge.export.npu_part import npu_part
from qforge.export.plain import make_plain
from qforge.targets.older_opset import downgrade, expand_newer_ops

_KEPT_BITS = np.uint32(0xFFFFE000)  # of a scale's FP32 pattern
_TO_FLOAT32 = 0  # the graph stays FP32 as it is written; ATC's precision mode makes it FP16


@dataclass(frozen=True)
class IntegerLayer:
    """A layer's numbers as the chip takes them."""

    input_scale: float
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
        return float(np.float32(1 / self.input_scale))

    @property
    def output_scale(self) -> np.ndarray:
        """The plan's scales already fit the chip, so the bits dropped here are only FP32's own rounding."""
        return ((self.weight_scale * np.float32(self.input_scale)).view(np.uint32) & _KEPT_BITS).view(
            np.float32
        )


def to_deploy(model: ir.Model, plan: QuantPlan) -> ir.Model:
    """The NPU's part of the model. With an empty plan, the float model that the record file describes."""
    model = model.clone()
    ends = [name_of(value) for value in npu_outputs(model.graph)]
    expand_newer_ops(model)
    edit = Editor(model, infer=False)  # ONNX has no layers on integers
    for node in list(model.graph):
        edit.at(node)
        if layer := IntegerLayer.of(node, plan):
            _write_layer(node, edit, layer)
            continue
        for index, value in enumerate(node.inputs):
            # In FP16 a mask of -1e9 would become -infinity.
            if Edge(name_of(node), index) in plan.half_edges and (data := constant_of(value)) is not None:
                node.replace_input_with(index, edit.constant(round_to_half(data), like=value))
    make_plain(model)
    model = npu_part(model, ends)
    downgrade(model)
    return model


def record_text(model: ir.Model, plan: QuantPlan) -> str:
    lines = []
    for node in model.graph:
        if layer := IntegerLayer.of(node, plan):
            fields = [
                f"scale_d: {layer.input_scale:.9g}",
                f"offset_d: {layer.offset}",
                *(f"scale_w: {scale:.9g}" for scale in layer.weight_scale),
                *["offset_w: 0"] * layer.weight_scale.size,
                'dst_type: "INT8"',
            ]
            key = CEscape(name_of(node).encode(), as_utf8=False)
            lines += ["record {", f'  key: "{key}"', "  value {", *(f"    {f}" for f in fields), "  }", "}"]
    return "".join(f"{line}\n" for line in lines)


def _write_layer(node: ir.Node, edit: Editor, layer: IntegerLayer) -> None:
    name, source, shape = name_of(node), operand(node), node.outputs[0].shape
    codes = edit.op(
        "AscendQuant", source, name=f"{name}.quant.output",
        scale=layer.multiplier, offset=float(layer.offset), dst_type="INT8",
    )  # fmt: skip
    # No layer shares these: ATC folds each one's own offset into its bias.
    weight = edit.constant(layer.weight, name=f"{name}.weight")
    bias = edit.constant(layer.bias, name=f"{name}.bias")
    if node.op_type != "FullyConnected":
        sums = [edit.like(codes, weight, bias)]
    elif len(shape_of(source)) == 2:
        sums = [edit.op("Gemm", codes, weight, bias, like=node)]
    else:
        sums = [product := edit.op("MatMul", codes, weight, like=node), edit.op("Add", product, bias)]
    scales = edit.constant(layer.output_scale.view(np.uint32).astype(np.uint64), name=f"{name}.dequant.param")
    result = edit.op("AscendDequant", sums[-1], scales, dtype=_TO_FLOAT32)
    codes.dtype, codes.shape, result.shape = ir.DataType.INT8, source.shape, shape
    for value in sums:
        value.dtype, value.shape = ir.DataType.INT32, shape
    quant, *_, dequant = edit.replace(result)
    quant.name, dequant.name = f"{name}.quant", f"{name}.dequant"
