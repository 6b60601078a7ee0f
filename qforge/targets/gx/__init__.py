"""NationalChip's NPUs, which are reached through their compiler, gxnpuc."""

from contextlib import suppress
from pathlib import Path

import onnx_ir as ir
import yaml

from qforge.config.schema import BuildConfig
from qforge.core import events
from qforge.core.editing import Editor, made_by
from qforge.core.graph import attribute, on_cpu
from qforge.core.limits import Limit
from qforge.core.next_step import NextStep
from qforge.core.rewriting import Replacement, apply_rules, rule
from qforge.targets.gx.compiler import CONFIG_FILE, find_compiler
from qforge.targets.gx.cores import CORES, LIMITS
from qforge.targets.gx.handoff import write_handoff
from qforge.targets.gx.lowering import RULES, freeze
from qforge.targets.gx.settings import check_against_model, check_settings
from qforge.targets.handoff import write_cpu_part
from qforge.targets.rewrites import rewrite
from qforge.targets.target import Handoff, Target

_TRANSLATED = Limit("listed-op", LIMITS["listed-op"], lambda node: node.op_type in RULES)


class GxTarget(Target):
    handoff_files = ("model.pb", CONFIG_FILE, "interface.json")

    def __init__(self, config: BuildConfig) -> None:
        self.config, self.core = config, CORES[config.target_hardware.upper()]
        super().__init__(self.core.scheme(config.gx))
        check_settings(config.gx, self.core)
        self.compiler = find_compiler(config.gx)
        if config.target_hardware.upper() != self.core.name:
            events.warn(f"gxnpuc 1.6.7 no longer knows {config.target_hardware}, so this is built for LEO.")

    def adapt(self, model: ir.Model) -> ir.Model:
        """Most rewrites are left to the GraphDef, so that the quantizer sees whole layers."""
        model = model.clone()
        apply_rules(model, [_merge_log_with_softmax])
        rewrite(model, [_TRANSLATED], self.rewrites)
        self._move_tails_to_cpu(model.graph)
        check_against_model(self.config.gx, self.config.quant.state_pairs, self.core, model.graph)
        return model

    def write_handoff(self, build: Handoff, folder: Path) -> list[NextStep]:
        last_steps = write_cpu_part(build.float_model, folder / "gx")  # first, as gxnpuc may fail
        return [write_handoff(build, self.core, self.compiler, folder / "gx"), *last_steps]

    @staticmethod
    def compiled_models(folder: Path) -> list[Path]:
        """gxnpuc's model is C source, under the name that its config gives."""
        with suppress(OSError, yaml.YAMLError, LookupError, TypeError):
            name = yaml.safe_load((folder / CONFIG_FILE).read_bytes())["OUTPUT_FILE"]
            return [path for path in folder.iterdir() if path.name == name]
        return []

    def _failures(self, graph: ir.Graph) -> dict[ir.Node, str]:
        return freeze(graph, self.core).failures


@rule("Log")
def _merge_log_with_softmax(node: ir.Node, edit: Editor) -> Replacement:
    """Apart, a probability below 6e-8 is 0 in FP16, and its logarithm infinite."""
    if on_cpu(node) or not (softmax := made_by(node.inputs[0], "Softmax")):
        return None
    return edit.op("LogSoftmax", *softmax.inputs, axis=attribute(softmax, "axis", -1))
