"""A build, stage by stage."""

from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from qforge import events
from qforge.analysis.evaluation import accumulated_errors, check_labels, evaluate
from qforge.config import BuildConfig, validate
from qforge.data import open_calibration, open_evaluation
from qforge.engine.device import open_device, tf32
from qforge.engine.network import Network
from qforge.engine.streaming import WithState
from qforge.engine.verify import verify
from qforge.export.qdq import to_qdq
from qforge.frontend import save_model
from qforge.graph import Samples, input_specs
from qforge.lowering import lower
from qforge.models import resolve_model
from qforge.output_folder import CONTEXT_FILE, files_in, staging
from qforge.preflight import prepare
from qforge.quant.equalize.equalizers import equalize
from qforge.quant.plan_file import save_plan
from qforge.quant.quantize import quantize
from qforge.report.console import ConsoleSink
from qforge.report.records import Stopwatch, build_context, weight_sizes, write_json
from qforge.report.tensorboard import TensorBoardSink
from qforge.runtime.program_file import save_program
from qforge.targets import Handoff

_VERIFIED_SAMPLES = 2
_SHOWN_SAMPLES = 4  # for the vendor's hand-off and the errors by layer
_SCORED_SAMPLES = 16  # of the calibration set, when there is no eval.dataset


@dataclass(frozen=True)
class BuildResult:
    output_dir: Path
    metrics: dict[str, Any]
    """What `metrics.json` holds."""


def build(config: BuildConfig) -> BuildResult:
    """Quantizes and compiles the model that `config` names, and writes `config.output_dir`."""
    console, clock = ConsoleSink(), Stopwatch()
    with events.listening(console):
        config = validate(config)
        folder = Path(config.output_dir)
        with (
            staging(folder) as stage,
            closing(TensorBoardSink(folder / "tensorboard")) as curves,
            events.listening(curves),
            tf32(False),
        ):
            metrics = _run_stages(config, stage, clock)
            files = files_in(stage)
    console.summary(metrics, folder, files, sum(clock.seconds.values()))
    return BuildResult(folder, metrics)


def check(config: BuildConfig) -> None:
    """Raises what `build` would about the config and the model, without data or a device."""
    with events.listening(ConsoleSink()):
        prepare(resolve_model(validate(config)))


def _run_stages(config: BuildConfig, stage: Path, clock: Stopwatch) -> dict[str, Any]:
    settings, state_pairs = config.quant, config.quant.state_pairs
    with clock("frontend"):
        device = open_device(settings.device)
        config = resolve_model(config)
        prepared = prepare(config)
        original = Network(prepared.model, device)
        save_model(original.model, stage / "frontend/optimized.onnx")
    with clock("data"):
        calibration = open_calibration(config, input_specs(original.model))
        if held_out := open_evaluation(config, input_specs(original.model)):
            check_labels(original, held_out)
        samples: Samples = WithState(original, calibration, state_pairs) if state_pairs else calibration
        few = list(islice(samples, _SHOWN_SAMPLES))
    with clock("verify"):
        verify(original, few[:_VERIFIED_SAMPLES])
    with clock("quantize"):
        network = equalize(original, samples, settings)
        plan = quantize(
            network, samples, settings, prepared.target.scheme, config.seed, Path(config.work_dir or stage)
        )
    with clock("export"):
        qdq = to_qdq(network.model, plan)
        save_model(qdq, stage / "quant/model.qdq.onnx")
        save_plan(plan, stage / "quant/plan.safetensors")
    with clock("hand-off"):
        prepared.target.write_handoff(Handoff(config, network.model, plan, qdq, few), stage)
    with clock("lower"):
        save_program(lower(network.model, plan, config), stage / f"{Path(config.output_name).stem}.qfx")
    with clock("evaluate"):
        scored, limit = (held_out, None) if held_out else (calibration, _SCORED_SAMPLES)
        metrics = network.retrying(lambda: evaluate(original, network, plan, scored, state_pairs, limit))
        metrics["measured_on"] = "held-out" if held_out else "calibration"
        metrics["sizes"] = weight_sizes(network.model, plan)
        layers = accumulated_errors(network, plan, few)
        metrics["layers"] = {name: {"sqnr_db": similarity.sqnr_db} for name, similarity in layers.items()}
        for depth, similarity in enumerate(layers.values()):
            events.scalar("layers/sqnr_db", similarity.sqnr_db, depth)
    write_json(metrics, stage / "metrics.json")
    write_json(build_context(config, original.model, clock.seconds, files_in(stage)), stage / CONTEXT_FILE)
    return metrics
