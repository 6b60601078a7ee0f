"""From `input_processors` and `output_processors` to the chains of steps that a program runs."""

from collections.abc import Sequence

from qforge.config.schema import DEFAULT, BuildConfig
from qforge.core.errors import UserError, did_you_mean
from qforge.lowering.processors.inputs import input_chain
from qforge.lowering.processors.outputs import output_chain

__all__ = ["check_processor_names", "input_chain", "output_chain"]


def check_processor_names(config: BuildConfig, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Refuses an entry for a tensor that the model lacks, which no chain would ever look at."""
    for side, configured, names in (
        ("input", [entry.tensor_name for entry in config.input_processors], inputs),
        ("output", [entry.tensor_name for entry in config.output_processors], outputs),
    ):
        for index, name in enumerate(configured):
            if name not in (DEFAULT, *names):
                raise UserError(
                    f"{side}_processors[{index}].tensor_name: the model has no {side} {name!r}."
                    + (did_you_mean(name, names) or f" Its {side}s are {list(names)}.")
                )
