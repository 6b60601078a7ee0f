"""From `input_processors` and `output_processors` to the chains of steps that a program runs."""

from collections.abc import Sequence

from qforge.config.inputs import TensorSettings, require_tensors
from qforge.lowering.processors.inputs import input_chain
from qforge.lowering.processors.outputs import output_chain

__all__ = ["check_processor_names", "input_chain", "output_chain"]


def check_processor_names(config: TensorSettings, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    require_tensors("input_processors", config.input_processors, "input", inputs)
    require_tensors("output_processors", config.output_processors, "output", outputs)
