"""Reading `compiler.*`: which settings hold for which node."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

import onnx_ir as ir

from qforge.config.fields import changed_fields
from qforge.config.schema import CheckMode, CompilerConfig, ScheduleStrategy
from qforge.core.errors import UserError, did_you_mean
from qforge.core.graph import name_of, npu_nodes
from qforge.frontend.interface import nodes_between, tensors_by_name
from qforge.lowering.patterns import find_matches
from qforge.lowering.schedule.directives import Bundle, Directives, Section

_NOT_INHERITED = ("compiler_group_patterns", "sub_configs", "start_tensor_names", "end_tensor_names")


@dataclass(frozen=True)
class Settings:
    main: CompilerConfig
    by_node: dict[str, CompilerConfig]
    """For the nodes of each entry of `sub_configs`: that entry, with what it leaves unset inherited."""
    directives: Directives

    def of(self, node: str) -> CompilerConfig:
        return self.by_node.get(node, self.main)

    @property
    def all(self) -> list[CompilerConfig]:
        return [self.main, *(_inheriting(entry, self.main) for entry in self.main.sub_configs)]


def read_settings(compiler: CompilerConfig, model: ir.Model) -> Settings:
    graph = model.graph
    parts = [("compiler", compiler, npu_nodes(graph))]
    by_node: dict[str, CompilerConfig] = {}
    sections: dict[str, Section] = {}
    for index, entry in enumerate(compiler.sub_configs):
        where, own = f"compiler.sub_configs[{index}]", _inheriting(entry, compiler)
        starts, ends = entry.start_tensor_names, entry.end_tensor_names
        if not (nodes := nodes_between(graph, starts, ends, where)):
            raise UserError(f"{where}: no node lies between {starts} and {ends}.")
        for name in map(name_of, nodes):
            if name in sections:
                raise UserError(
                    f"{where} and sub_configs[{sections[name].number - 1}] both hold the node {name!r}."
                )
            by_node[name], sections[name] = own, _section(index + 1, own)
        parts.append((where, entry, nodes))

    bundles: dict[str, Bundle] = {}
    for where, entry, nodes in reversed(parts):  # a subgraph's own patterns go first
        for index, pattern in enumerate(entry.compiler_group_patterns):
            for match in find_matches(pattern, nodes, f"{where}.compiler_group_patterns[{index}]"):
                if bundles.keys().isdisjoint(map(name_of, match)):
                    bundles |= dict.fromkeys(map(name_of, match), Bundle(len(bundles), pattern.type))
        if entry.check or compiler.check:
            _require_black_list_to_match(graph, entry, where)
    return Settings(compiler, by_node, Directives(_section(0, compiler), sections, bundles))


def idle_settings(compiler: CompilerConfig) -> Iterable[str]:
    """A sentence for each setting that the others leave without effect."""
    entries = [compiler, *(_inheriting(entry, compiler) for entry in compiler.sub_configs)]
    levels = {entry.check for entry in entries}
    needs = {
        "check_rtol": (1 in levels, "compiler.check is 1"),
        "check_atol": (1 in levels, "compiler.check is 1"),
        "check_cosine_simularity": (3 in levels, "compiler.check is 3"),
        "check_mode": (any(levels), "compiler.check is set"),
        "check_tensor_black_list": (any(levels), "compiler.check is set"),
        "input_sample_dir": (any(levels), "compiler.check is set"),
        "disable_ir_fix": (batch_limit(compiler) > 1, "a batch size above 1 is compiled"),
    }
    for key in changed_fields(compiler):
        if key in needs and not needs[key][0]:
            yield f"compiler.{key} has no effect on our own program unless {needs[key][1]}."
    whole_model = ("static_batch_sizes", "max_dynamic_batch_size", "disable_ir_fix", "npu_perf")
    for index, entry in enumerate(compiler.sub_configs):
        for key in changed_fields(entry):
            if key in (*whole_model, "input_sample_dir", "emit_c", "sub_configs"):
                yield f"compiler.sub_configs[{index}].{key} has no effect here: set it for the whole model."


def batch_limit(compiler: CompilerConfig) -> int:
    return max(1, compiler.max_dynamic_batch_size, *compiler.static_batch_sizes)


def is_checked(compiler: CompilerConfig, tensor: str, is_output: bool) -> bool:
    wanted = compiler.check > 0 and (is_output or compiler.check_mode == CheckMode.CheckPerLayer)
    return wanted and not any(re.fullmatch(pattern, tensor) for pattern in compiler.check_tensor_black_list)


def _inheriting(entry: CompilerConfig, main: CompilerConfig) -> CompilerConfig:
    """A field at its default counts as unset, as in the proto that the config comes from."""
    return replace(main, **changed_fields(entry) | {key: getattr(entry, key) for key in _NOT_INHERITED})


def _section(number: int, compiler: CompilerConfig) -> Section:
    modes = {
        ScheduleStrategy.Tile: compiler.enable_tile_mode,
        ScheduleStrategy.Slice: compiler.enable_slice_mode,
    }
    fusions = tuple(strategy for strategy, enabled in modes.items() if enabled)
    return Section(number, fusions, compiler.ddr_bw_limit * 1e9, compiler.enable_data_soft_compression)


def _require_black_list_to_match(graph: ir.Graph, entry: CompilerConfig, where: str) -> None:
    names = [*map(name_of, graph.inputs), *tensors_by_name(graph)]
    for pattern in entry.check_tensor_black_list:
        try:
            matched = any(re.fullmatch(pattern, name) for name in names)
        except re.error as error:
            raise UserError(f"{where}.check_tensor_black_list: {pattern!r}: {error}.") from None
        if not matched:
            raise UserError(
                f"{where}.check_tensor_black_list: {pattern!r} matches no tensor's whole name."
                + did_you_mean(pattern, names)
            )
