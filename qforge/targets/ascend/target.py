"""The Ascend chips as a target: their arithmetic, their limits and their hand-off."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx_ir as ir

from qforge.config.schema import BuildConfig, DataType
from qforge.core.errors import UserError
from qforge.core.graph import attribute, has_weights, shape_of
from qforge.core.limits import Limit
from qforge.core.next_step import NextStep
from qforge.core.plan import Datapath
from qforge.core.scheme import Integers, Scheme
from qforge.frontend.calls import inside_call
from qforge.targets.ascend.custom import CustomOperators
from qforge.targets.ascend.handoff import write_handoff
from qforge.targets.older_opset import OLDER_OPSET, has_older_form
from qforge.targets.target import Handoff, Target

USUAL_SOCS = {"ASCEND310B": "Ascend310B4", "ASCEND310P": "Ascend310P3", "ASCEND910B": "Ascend910B3"}

_DATAPATH = Datapath(accumulator_mantissa=10, per_tensor_ops=("FullyConnected",))
_LONGEST_SUM = 2**30 // (255 * 127)  # the other half of int32 is for the bias


def _at_most(most: int, sizes: Callable[[ir.Node], Sequence[int]]) -> Callable[[ir.Node], bool]:
    return lambda node: max(sizes(node), default=0) <= most


def _conv_limit(name: str, text: str, most: int, sizes: Callable[[ir.Node], Sequence[int]]) -> Limit:
    """Limits of the instruction that unfolds a convolution's input. ATC may have a way around them."""
    return Limit(name, f"{text} may be at most {most}", _at_most(most, sizes), ("Conv",), fatal=False)


def _products_per_output(node: ir.Node) -> list[int]:
    return [math.prod(shape_of(node.inputs[1])[1:])] if has_weights(node) else []


LIMITS = (
    _conv_limit("conv-stride", "a stride", 63, lambda node: attribute(node, "strides", ())),
    _conv_limit("conv-kernel", "a kernel's side", 255, lambda node: shape_of(node.inputs[1])[2:]),
    _conv_limit("conv-dilation", "a dilation", 255, lambda node: attribute(node, "dilations", ())),
    _conv_limit("conv-padding", "the padding of a side", 255, lambda node: attribute(node, "pads", ())),
    Limit(
        "accumulator",
        f"a sum of more than {_LONGEST_SUM} products can overflow 32 bits",
        _at_most(_LONGEST_SUM, _products_per_output),
        ("Conv", "FullyConnected"),
        fatal=False,
    ),
)


def _opset_limit(missing_ops: Sequence[str]) -> Limit:
    """A node that runs as the user's own kernel may have any form."""
    return Limit(
        "opset",
        f"ATC reads opset {OLDER_OPSET}, which lacks this form; ascend.missing_ops gives it to your kernel",
        lambda node: node.op_type in missing_ops or inside_call(node) or has_older_form(node),
    )


class AscendTarget(Target):
    handoff_files = ("model.deploy.onnx", "model.float.onnx", "record.txt", "atc.sh")

    def __init__(self, config: BuildConfig) -> None:
        family = config.target_hardware.upper()
        scheme = Scheme(
            family,
            weight_bits=(8,),
            activation_bits=(8,),
            asymmetric_weights=False,
            integers=Integers.LAYER_INPUTS,
            datapath=_DATAPATH,
            runs_custom_ops=True,
        )
        super().__init__(scheme, (*LIMITS, _opset_limit(config.ascend.missing_ops)))
        self._soc = config.ascend.soc_version or USUAL_SOCS[family]
        if not re.fullmatch(rf"{family}[0-9][A-Z0-9-]*", self._soc.upper()):
            raise UserError(
                f"ascend.soc_version: {self._soc!r} is not a chip of {family}, as {USUAL_SOCS[family]} is."
            )
        if config.quant.conv_bias_data_type == DataType.FP32:
            raise UserError(f"quant.conv_bias_data_type: {family} adds a quantized layer's bias in S32 only.")
        self.needs_program = config.ascend.layer_cases
        self._operators = CustomOperators(config.ascend)

    def unsupported(self, model: ir.Model) -> dict[str, str]:
        self._operators.check(model)
        return super().unsupported(model)

    def write_handoff(self, build: Handoff, folder: Path) -> list[NextStep]:
        return write_handoff(build, self._soc, self._operators, folder / "ascend")

    @staticmethod
    def compiled_models(folder: Path) -> list[Path]:
        return list(folder.rglob("*.om"))
