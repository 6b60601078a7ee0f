"""Custom operators for Ascend: their definitions, their projects, and debug cases run on a CPU stand-in.

The stand-in is the headers in include/, and has been tried only with GCC 12 on Linux. It runs the blocks one
after another, and its types follow Atlas A2 for every chip, though `ascend310p` has no DataCopyPad, Fixpipe
or bias in Mmad. Exp, Ln and sums are computed in double precision, so the chip's last bits will differ. Any
DeQue, WaitFlag or PipeBarrier<PIPE_ALL> counts as ordering every unit, which is why some races pass.
"""

from qforge.targets.ascend.operators.case_writing import write_case
from qforge.targets.ascend.operators.debugging import DebugOptions, debug_case
from qforge.targets.ascend.operators.definition import OperatorDefinition
from qforge.targets.ascend.operators.definition_json import write_definition
from qforge.targets.ascend.operators.from_node import definition_for
from qforge.targets.ascend.operators.layer_kernels import (
    ELEMENTWISE_OPS,
    write_dequantize,
    write_elementwise,
    write_matmul,
    write_quantize,
)
from qforge.targets.ascend.operators.loading import describe_file, load_definitions
from qforge.targets.ascend.operators.project import generate_project

__all__ = [
    "ELEMENTWISE_OPS",
    "DebugOptions",
    "OperatorDefinition",
    "debug_case",
    "definition_for",
    "describe_file",
    "generate_project",
    "load_definitions",
    "write_case",
    "write_definition",
    "write_dequantize",
    "write_elementwise",
    "write_matmul",
    "write_quantize",
]
