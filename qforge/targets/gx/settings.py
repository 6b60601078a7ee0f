"""Checking the `gx` settings against the core and the model, before any work."""

import re

import onnx_ir as ir

from qforge.config.fields import changed_fields
from qforge.config.gx import GxConfig
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.graph import name_of, npu_outputs
from qforge.core.messages import require_known
from qforge.targets.gx.cores import APUS, GRUS, LEO, Core
from qforge.targets.gx.overflow import named_means

_ONLY_ON = {
    "conv2d_compress": GRUS,
    "fp16_out_ops": GRUS,
    "compress_quant_bits": LEO,
    "compress_type": LEO,
    "space_optimization": LEO,
}
_OUR_FILES = ("model.pb", "config.yaml", "interface.json", "samples.txt", "quant.yaml", "gxnpuc.log")


def check_settings(settings: GxConfig, core: Core) -> None:
    changed = changed_fields(settings)
    for key in ("npu_unit", "output_type"):
        if core is not LEO and key in changed:
            raise UserError(f"gx.{key}: {core.name} has only {getattr(GxConfig, key)}.")
    name = settings.output_file
    if name and (not name.strip(". ") or re.search(r"[/\\]", name) or name.lower() in _OUR_FILES):
        raise UserError(
            f"gx.output_file: {name!r} must be a file name, without a folder, that gx/ does not use."
        )
    if re.search(r'["\\\x00-\x1f]|\*/', settings.model_info):
        raise UserError(
            "gx.model_info: gxnpuc copies it into C, so it cannot hold a quote, \\, */ or a line break."
        )
    for key, owner in _ONLY_ON.items():
        if core is not owner and key in changed:
            events.warn(f"gx.{key} has no effect on {core.name}: only {owner.name} has it.")
    if core is LEO and settings.compress and settings.compress_type != "LINEAR":
        events.warn(
            "gx.compress_type: GAUSSIAN's levels are not published, so our figures are those of LINEAR."
        )
    if core is LEO and not settings.compress and "compress_quant_bits" in changed:
        events.warn("gx.compress_quant_bits has no effect, as gx.compress is off.")


def check_against_model(settings: GxConfig, state_pairs: dict[str, str], core: Core, graph: ir.Graph) -> None:
    named_means(graph, settings.mean_shrink_ops)
    outputs = [name_of(value) for value in npu_outputs(graph)]
    for name in settings.fp16_out_ops:
        require_known(name, outputs, "gx.fp16_out_ops: the NPU writes no output")
    fed = [name_of(v) for v in graph.inputs if v.uses() and v.name not in state_pairs.values()]
    if core is APUS and len(fed) > 1:
        raise UserError(
            f"On APUS, every input but one must be a state, yet the model has {', '.join(map(repr, fed))}. "
            "Pair each state with the output that feeds it, in quant.state_pairs. [one-input]"
        )
