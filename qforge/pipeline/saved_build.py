"""Saves and loads the files that a build can restart from, and keeps it from overwriting its inputs."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qforge.config.conversion import Conversion
from qforge.config.inheritance import inherit_preprocessing
from qforge.config.schema import BuildConfig, ModelType
from qforge.config.tree import from_data
from qforge.core import events
from qforge.core.build_files import CONTEXT_FILE, DUMP_FILE, FLOAT_FILE, PUBLISHING_FOLDER, QDQ_FILE
from qforge.core.errors import UserError
from qforge.core.graph import constant_of, has_weights, name_of, npu_nodes, shape_of
from qforge.core.plan import QuantPlan
from qforge.frontend import save_model
from qforge.frontend.loading import read_model
from qforge.pipeline.loading import Loaded
from qforge.pipeline.manifest import altered, has_hashes, read_context
from qforge.quant.plan_file import load_plan, save_plan

_EQUALIZED_FILE = "quant/equalized.onnx"
_PLAN_FILE = "quant/plan.safetensors"

RESTARTS = (ModelType.QuantAxModel, ModelType.OptimizedQuantAxModel)


def save_build(original: ir.Model, equalized: ir.Model, plan: QuantPlan, folder: Path) -> None:
    """`equalized` is what `plan` describes: `original`, unless a graph pass changed its constants."""
    save_model(original, folder / FLOAT_FILE)
    if equalized is not original:
        save_model(equalized, folder / _EQUALIZED_FILE)
    save_plan(plan, folder / _PLAN_FILE)


def load_build(config: BuildConfig) -> tuple[Loaded, BuildConfig | None]:
    """What `config.input` names, and the config that built it if that is still known."""
    folder = _build_folder(Path(config.input), config.model_type)
    context = read_context(folder / CONTEXT_FILE)
    graphs = [name + ending for name in (FLOAT_FILE, _EQUALIZED_FILE) for ending in ("", ".data")]
    plan = load_plan(folder / _PLAN_FILE)
    if damaged := altered(folder, context, [*graphs, _PLAN_FILE]):
        raise UserError(
            f"{folder / damaged[0]} is damaged, or has been changed: its checksum is not the one in "
            f"{CONTEXT_FILE}. Copy or build it again."
        )
    original = read_model(folder / FLOAT_FILE)
    is_equalized = (folder / _EQUALIZED_FILE).exists() or _EQUALIZED_FILE in context.get("files", ())
    equalized = read_model(folder / _EQUALIZED_FILE) if is_equalized else None
    if not _describes(plan, (equalized or original).graph):
        raise UserError(f"{folder / _PLAN_FILE} and {folder / FLOAT_FILE} are from different builds.")
    if not has_hashes(context) and (folder / QDQ_FILE).is_file():
        _require_same_codes(plan, folder)
    return Loaded(original, original, plan, equalized), _config_of(folder)


def with_saved_preprocessing(config: BuildConfig) -> BuildConfig:
    """For a restart, `config` with the saved build's preprocessing wherever it gives none of its own."""
    if config.model_type not in RESTARTS:
        return config
    folder = _build_folder(Path(config.input), config.model_type)
    if earlier := _config_of(folder):
        return inherit_preprocessing(config, earlier, str(folder))
    events.warn(
        f"{folder} has no readable {CONTEXT_FILE}, so its mean, std and processors are unknown. "
        "Only those in this build's config are built in."
    )
    return config


def _config_of(folder: Path) -> BuildConfig | None:
    """The config of a saved build. Settings that this release does not know are skipped."""
    saved = read_context(folder / CONTEXT_FILE).get("config")
    conversion = Conversion()
    settings = conversion.section(saved)
    return None if conversion.problems else from_data(BuildConfig, settings)


def refuse_overwriting_sources(config: BuildConfig, written: Iterable[str] = ()) -> None:
    """Refuses if an input is in `written` or is a file of the last build, as those are replaced."""
    folder = Path(config.output_dir)
    earlier = read_context(folder / CONTEXT_FILE).get("files", ())
    doomed = {(folder / name).resolve() for name in (*written, *earlier)}
    sources = [
        "" if config.model_type in RESTARTS else config.input,  # a restart writes its model back unchanged
        config.calibration.dataset,
        config.eval.dataset,
        *(entry.calibration_dataset for entry in config.quant.input_configs),
        *(entry.data_path for entry in config.const_processors),
    ]
    for source in sources:
        if source and Path(source).resolve() in doomed:
            raise UserError(
                f"This build reads {source}, and would also replace it. "
                "Choose another output_dir, or copy the file out of this one."
            )


def _build_folder(path: Path, model_type: ModelType) -> Path:
    if not path.exists():
        raise UserError(f"The saved build {path} does not exist.")
    whole = path.resolve()
    is_part = "/".join(whole.parts[-2:]) in (QDQ_FILE, _PLAN_FILE, DUMP_FILE)
    for folder in [whole.parents[1]] if is_part else [whole, whole.parent] if whole.is_dir() else []:
        if (folder / PUBLISHING_FOLDER / CONTEXT_FILE).exists():
            raise UserError(f"The build in {folder} was stopped while its files moved in. Run it again.")
        if (folder / _PLAN_FILE).is_file() and (folder == whole or is_part or whole.name == "quant"):
            return folder
    if "axmodel" in path.name or any(whole.glob("**/quant_axmodel.*") if whole.is_dir() else ()):
        raise UserError(
            f"{path} is Pulsar2's own quantized model, whose format is private. "
            "Give the float model that it was made from, with model_type ONNX."
        )
    raise UserError(
        f"model_type {model_type} restarts from a folder that qforge wrote, or from the {QDQ_FILE} or "
        f"{_PLAN_FILE} in it, and {path} is none of these. For a Q/DQ model by itself, use QuantONNX."
    )


def _describes(plan: QuantPlan, graph: ir.Graph) -> bool:
    nodes = npu_nodes(graph)
    tensors = {value.name for value in (*graph.inputs, *(out for node in nodes for out in node.outputs))}
    layers = {name_of(node): shape_of(node.inputs[1]) for node in nodes if has_weights(node)}
    return (
        set(plan.tensors) <= tensors
        and {edge.node for edge in plan.edges} <= set(map(name_of, nodes))
        and all(layers.get(name) == layer.codes.shape for name, layer in plan.weights.items())
    )


def _require_same_codes(plan: QuantPlan, folder: Path) -> None:
    """Release 0.1.0 recorded no checksums, but its Q/DQ model holds a second copy of the weights' codes."""
    try:
        stored = read_model(folder / QDQ_FILE).graph.initializers
    except UserError:
        return  # a restart does not need that file, and writes it anew
    for name, layer in plan.weights.items():
        codes = constant_of(stored.get(f"{name}_weight_quantized"))
        if codes is not None and not np.array_equal(codes.astype(np.int32), layer.codes):
            raise UserError(
                f"{folder / _PLAN_FILE} is damaged, or {folder / QDQ_FILE} is: the two differ in the "
                f"weights of {name!r}. Copy or build it again."
            )
