"""A build, stage by stage. `_run_stages` is the whole flow."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from qforge.analysis.assessment import Assessment
from qforge.analysis.build_data import open_data
from qforge.analysis.judge import appoint_judges
from qforge.config import BuildConfig, validate
from qforge.core import events
from qforge.core.build_files import CHECKPOINT_FOLDER, CONTEXT_FILE, CURVES_FOLDER, LOG_FILE, QDQ_FILE
from qforge.core.errors import CheckFailed, explaining_lack_of_memory
from qforge.core.files import write_json
from qforge.core.graph import Sample
from qforge.core.next_step import NextStep
from qforge.core.plan import QuantPlan
from qforge.engine.device import open_device, tf32
from qforge.engine.network import Network
from qforge.engine.verify import verify
from qforge.export.portable import portable
from qforge.export.qdq import to_qdq
from qforge.frontend import save_model
from qforge.lowering.compiler import Compiled, compile_model
from qforge.pipeline.handing_off import HandedOff, hand_off
from qforge.pipeline.loading import at_shapes
from qforge.pipeline.manifest import files_in
from qforge.pipeline.output_folder import staging
from qforge.pipeline.planned_files import planned_files
from qforge.pipeline.preflight import Prepared, prepare
from qforge.pipeline.protecting import account, widths_are_the_users
from qforge.pipeline.quantizing import find_plan
from qforge.pipeline.saved_build import refuse_overwriting_sources, save_build
from qforge.quant.auto.search import Outcome
from qforge.quant.budget import MemoryBudget
from qforge.report.console import ConsoleSink
from qforge.report.findings import expendable, write_findings
from qforge.report.log import LogSink
from qforge.report.page import write_report
from qforge.report.records import Stopwatch, build_context
from qforge.report.tensorboard import TensorBoardSink
from qforge.reuse import reusing
from qforge.targets.generic.c import write_c_if_asked
from qforge.targets.handoff import made_up_sample
from qforge.targets.target import Handoff

_VERIFIED_SAMPLES = 2


@dataclass(frozen=True)
class BuildResult:
    output_dir: Path
    metrics: dict[str, Any]
    """What `metrics.json` holds."""


def build(config: BuildConfig, earlier_warnings: Sequence[str] = ()) -> BuildResult:
    """Quantizes and compiles the model that `config` names, and writes `config.output_dir`."""
    console, clock = ConsoleSink(earlier_warnings), Stopwatch()
    with closing(console), events.listening(console):
        config = validate(config)
        folder = Path(config.output_dir)
        with (
            staging(folder, planned_files(config)) as stage,
            reusing(folder / CHECKPOINT_FOLDER, config.cache, config.plugins, config.resume),
            closing(TensorBoardSink(folder / CURVES_FOLDER)) as curves,
            closing(LogSink(stage / LOG_FILE)) as log,
            events.listening(curves, log),
            tf32(False),
            explaining_lack_of_memory(),
        ):
            refuse_overwriting_sources(config)
            metrics, handed_off, steps = _run_stages(config, stage, clock, console.warnings)
            files = files_in(stage)
            refuse_overwriting_sources(config, files)
    console.summary(metrics, folder, files, sum(clock.seconds.values()))
    handed_off.raise_any_failure(folder)
    console.point_onwards(metrics, folder, steps)
    if metrics.get("verdict") == "broken" and not widths_are_the_users(config):
        raise CheckFailed(f"the verdict is broken. The files are in {folder}, but do not deploy them.")
    return BuildResult(folder, metrics)


def check(config: BuildConfig) -> None:
    """Raises what `build` would about the config and the model, without data, a device or a file written."""
    with events.listening(ConsoleSink()):
        config = validate(config)
        prepared = prepare(replace(config, onnx_opt=replace(config.onnx_opt, save_tensors_data=False)))
        events.note(f"{prepared.config.input} can be built for {prepared.target.scheme.name}.")


def _run_stages(
    config: BuildConfig, stage: Path, clock: Stopwatch, warnings: list[str]
) -> tuple[dict[str, Any], HandedOff, list[NextStep]]:
    with clock("frontend"):  # includes protection by structure
        device, prepared = open_device(config.quant.device), prepare(config)
        config, target, original = prepared.config, prepared.target, Network(prepared.loaded.model, device)
        MemoryBudget(original, config.quant).note_if_exceeded()
    with clock("data"):
        data = open_data(config, original, calibrates=prepared.loaded.plan is None)
    with clock("verify"):
        verify(original, data.few[:_VERIFIED_SAMPLES], config.quant.memory_budget_gb)
        judges = appoint_judges(original, data, config, prepared.metric)
    with clock("quantize"):  # includes the search for wider types
        network, outcome = find_plan(prepared, original, data, judges, stage)
    with clock("export"):
        handoff = _export(prepared, network.model, outcome.plan, data.few, stage)
    with clock("hand-off"):
        handed_off = hand_off(target, handoff, stage)
    with clock("lower"):
        compiled = _lower(prepared, handoff, stage)
        steps = [*handed_off.steps, *(compiled.next_steps if compiled else ())]
    with clock("evaluate"):
        assessment = Assessment(config.quant, target.scheme, data, judges, network, outcome.plan, compiled)
        figures = _protection(prepared, network, outcome) | handed_off.metrics
        metrics = write_findings(config, assessment, outcome, figures, stage)
    with clock("report"), expendable("report.html"):
        write_report(config, assessment, metrics, warnings, steps, stage)
    write_json(build_context(config, original.model, clock.seconds, files_in(stage)), stage / CONTEXT_FILE)
    return metrics, handed_off, steps


def _export(prepared: Prepared, model: ir.Model, plan: QuantPlan, few: list[Sample], stage: Path) -> Handoff:
    save_build(prepared.loaded.model, model, plan, stage)
    qdq = to_qdq(model, plan)
    save_model(portable(qdq, plan), stage / QDQ_FILE)
    return Handoff(prepared.config, model, plan, qdq, few or [made_up_sample(model, plan)])


def _lower(prepared: Prepared, handoff: Handoff, stage: Path) -> Compiled | None:
    if prepared.hardware is None:
        return None
    config, model, plan = prepared.config, handoff.float_model, handoff.plan
    reshaped = partial(at_shapes, config, prepared.target, prepared.loaded.model, model, plan)
    compiled = compile_model(model, plan, reshaped, config, prepared.hardware, handoff.samples, stage)
    in_c = write_c_if_asked(compiled.program, config, stage / "c")
    return replace(compiled, next_steps=[*in_c, *compiled.next_steps])


def _protection(prepared: Prepared, network: Network, outcome: Outcome) -> dict[str, Any]:
    """Protection's entry in the metrics. There is none if the model came with its own scales."""
    loaded, settings = prepared.loaded, prepared.config.quant
    if loaded.plan:
        return {}
    return {"protection": account(loaded.unprotected, network.model, outcome, settings, prepared.target)}
