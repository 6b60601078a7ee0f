"""Checking the `gx` settings against the core and the model, before any work."""

import re

import onnx_ir as ir

from qforge.config.gx import GxConfig
from qforge.config.schema import BuildConfig
from qforge.core import events
from qforge.core.errors import UserError, did_you_mean
from qforge.core.graph import name_of, npu_outputs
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
    defaults = GxConfig()
    for key in ("npu_unit", "output_type"):
        if core is not LEO and getattr(settings, key) != getattr(defaults, key):
            raise UserError(f"gx.{key}: {core.name} has only {getattr(defaults, key)}.")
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
        if core is not owner and getattr(settings, key) != getattr(defaults, key):
            events.warn(f"gx.{key} has no effect on {core.name}: only {owner.name} has it.")
    if core is LEO and settings.compress and settings.compress_type != "LINEAR":
        events.warn(
            "gx.compress_type: GAUSSIAN's levels are not published, so our figures are those of LINEAR."
        )
    if core is LEO and not settings.compress and settings.compress_quant_bits != defaults.compress_quant_bits:
        events.warn("gx.compress_quant_bits has no effect, as gx.compress is off.")


def check_against_model(config: BuildConfig, core: Core, graph: ir.Graph) -> None:
    named_means(graph, config.gx.mean_shrink_ops)
    outputs = [name_of(value) for value in npu_outputs(graph)]
    for name in config.gx.fp16_out_ops:
        if name not in outputs:
            raise UserError(
                f"gx.fp16_out_ops: the NPU writes no output {name!r}.{did_you_mean(name, outputs)}"
            )
    fed = [name_of(v) for v in graph.inputs if v.uses() and v.name not in config.quant.state_pairs.values()]
    if core is APUS and len(fed) > 1:
        raise UserError(
            f"On APUS, every input but one must be a state, yet the model has {', '.join(map(repr, fed))}. "
            "Pair each state with the output that feeds it, in quant.state_pairs. [one-input]"
        )
