"""NationalChip's NPUs, which are reached through their compiler, gxnpuc."""

from pathlib import Path

import onnx_ir as ir

from qforge.config.schema import BuildConfig
from qforge.core import events
from qforge.core.graph import attribute, npu_nodes
from qforge.export.builder import GraphBuilder
from qforge.frontend.origins import record_origins
from qforge.targets.gx.compiler import find_compiler
from qforge.targets.gx.cores import CORES, LIMITS
from qforge.targets.gx.handoff import write_handoff
from qforge.targets.gx.lowering import RULES, freeze
from qforge.targets.gx.settings import check_against_model, check_settings
from qforge.targets.limits import Limit
from qforge.targets.rewrites import rewrite
from qforge.targets.target import Handoff, Target

_TRANSLATED = Limit("listed-op", LIMITS["listed-op"], lambda node: node.op_type in RULES)


class GxTarget(Target):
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
        _merge_log_with_softmax(model.graph)
        rewrite(model.graph, [_TRANSLATED])
        self._move_tails_to_cpu(model.graph)
        check_against_model(self.config, self.core, model.graph)
        return model

    def write_handoff(self, build: Handoff, folder: Path) -> None:
        write_handoff(build, self.core, self.compiler, folder / "gx")

    def _failures(self, graph: ir.Graph) -> dict[ir.Node, str]:
        return freeze(graph, self.core).failures


def _merge_log_with_softmax(graph: ir.Graph) -> None:
    """Apart, a probability below 6e-8 is 0 in FP16, and its logarithm infinite."""
    build = GraphBuilder(graph)
    for log in npu_nodes(graph):
        softmax = next(iter(log.predecessors()), None)
        if log.op_type == "Log" and softmax and softmax.op_type == "Softmax":
            record_origins([log], [softmax, log])
            build.move_before(log)
            build.replace(
                log, build.add("LogSoftmax", softmax.inputs, "log", axis=attribute(softmax, "axis", -1))
            )
            if not softmax.outputs[0].uses() and not softmax.outputs[0].is_graph_output():
                graph.remove(softmax, safe=True)
