"""A build, stage by stage."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from qforge.analysis.assessment import Assessment
from qforge.analysis.build_data import open_data
from qforge.analysis.judge import appoint_judges
from qforge.analysis.unfit_data import refuse_unfit_data
from qforge.config import BuildConfig, validate
from qforge.core import events
from qforge.core.build_files import CHECKPOINT_FOLDER, CONTEXT_FILE, QDQ_FILE
from qforge.core.errors import CheckFailed, explaining_lack_of_memory
from qforge.core.files import write_json
from qforge.engine.device import open_device, tf32
from qforge.engine.network import Network
from qforge.engine.verify import verify
from qforge.export.portable import portable
from qforge.export.qdq import to_qdq
from qforge.frontend import save_model
from qforge.lowering.compiler import compile_model
from qforge.models import resolve_model
from qforge.pipeline.loading import at_shapes
from qforge.pipeline.manifest import files_in
from qforge.pipeline.output_folder import staging
from qforge.pipeline.planned_files import planned_files
from qforge.pipeline.preflight import prepare
from qforge.pipeline.protecting import account, widths_are_the_users
from qforge.pipeline.quantizing import find_plan
from qforge.pipeline.saved_build import QuantizedModel, refuse_overwriting_sources, with_saved_preprocessing
from qforge.report.console import ConsoleSink
from qforge.report.findings import expendable, write_findings
from qforge.report.page import Build, write_report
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
    with events.listening(console):
        config = validate(config)
        folder = Path(config.output_dir)
        with (
            staging(folder, planned_files(config)) as stage,
            reusing(folder / CHECKPOINT_FOLDER, config.cache, config.plugins, config.resume),
            closing(TensorBoardSink(folder / "tensorboard")) as curves,
            events.listening(curves),
            tf32(False),
            explaining_lack_of_memory(),
        ):
            refuse_overwriting_sources(config)
            metrics = _run_stages(config, stage, clock, console.warnings)
            files = files_in(stage)
            refuse_overwriting_sources(config, files)
    console.summary(metrics, folder, files, sum(clock.seconds.values()))
    if metrics.get("verdict") == "broken" and not widths_are_the_users(config):
        raise CheckFailed(f"the verdict is broken. The files are in {folder}, but do not deploy them.")
    return BuildResult(folder, metrics)


def check(config: BuildConfig) -> None:
    """Raises what `build` would about the config and the model, without data, a device or a file written."""
    with events.listening(ConsoleSink()):
        config = with_saved_preprocessing(resolve_model(validate(config)))
        prepared = prepare(replace(config, onnx_opt=replace(config.onnx_opt, save_tensors_data=False)))
        events.note(f"{config.input} can be built for {prepared.target.scheme.name}.")


def _run_stages(config: BuildConfig, stage: Path, clock: Stopwatch, warnings: list[str]) -> dict[str, Any]:
    with clock("frontend"):
        device = open_device(config.quant.device)
        config = with_saved_preprocessing(resolve_model(config))
        prepared = prepare(config)
        target, original = prepared.target, Network(prepared.model, device)
    with clock("data"):
        data = open_data(config, original, calibrates=prepared.quantized is None)
        refuse_unfit_data(config, original, data.calibration, data.held_out)
    with clock("verify"):
        if data.few:
            verify(original, data.few[:_VERIFIED_SAMPLES])
        judges = appoint_judges(original, data, config, prepared.metric)
    with clock("quantize"):
        network, outcome = find_plan(config, prepared, original, data, judges, stage)
        plan = outcome.plan
    with clock("export"):
        quantized = QuantizedModel(original.model, network.model, plan)
        quantized.save(stage)
        qdq = to_qdq(network.model, plan)
        save_model(portable(qdq, plan), stage / QDQ_FILE)
    with clock("hand-off"):
        samples = data.few or [made_up_sample(network.model, plan)]
        steps = list(target.write_handoff(Handoff(config, network.model, plan, qdq, samples), stage) or ())
    with clock("lower"):
        compiled, reshaped = None, partial(at_shapes, config, target, quantized)
        if prepared.hardware:
            compiled = compile_model(network.model, plan, reshaped, config, prepared.hardware, samples, stage)
            steps += [*write_c_if_asked(compiled.program, config, stage / "c"), compiled.next_step]
    with clock("evaluate"):
        figures = dict(compiled.metrics) if compiled else {}
        if not prepared.quantized:
            figures["protection"] = account(
                prepared.unprotected, network.model, outcome, config.quant, target
            )
        program = compiled.program if compiled else None
        assessment = Assessment(config.quant, target.scheme, data, judges, network, plan, program)
        metrics = write_findings(config, assessment, outcome, figures, stage)
    with clock("report"), expendable("report.html"):
        write_report(Build(config, assessment, compiled, metrics, warnings, steps), stage)
    write_json(build_context(config, original.model, clock.seconds, files_in(stage)), stage / CONTEXT_FILE)
    return metrics
