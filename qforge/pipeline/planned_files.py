"""What a build is going to write, as far as its config tells, so that a clash is found before the work."""

from pathlib import Path

from qforge.config.gx import GX_CORES
from qforge.config.schema import BuildConfig
from qforge.core.build_files import DUMP_FILE, FLOAT_FILE, MOST_PHOTOS, QDQ_FILE, photo_files
from qforge.targets.generic.c import source_names, wants_c

_ALWAYS = (
    f"report.html metrics.json {FLOAT_FILE} {QDQ_FILE} quant/plan.safetensors quant/debug/node_types.txt"
)
_HAND_OFFS = {
    ("AX", "M76H", "M57"): "axera: model.qdq.onnx model.float.onnx pulsar2.json pulsar2.float.json "
    "build.sh build.float.sh",
    ("ASCEND",): "ascend: model.deploy.onnx model.float.onnx record.txt atc.sh",
    GX_CORES: "gx: model.pb config.yaml interface.json",
}


def planned_files(config: BuildConfig) -> list[str]:
    """Names that depend on the model, or on a plug-in, are checked when the files are about to move in."""
    stem, target = Path(config.output_name).stem, config.target_hardware.upper()
    names = [*_ALWAYS.split(), f"{stem}.qfx"]
    names += [name for rank in range(MOST_PHOTOS) for name in photo_files(rank)]  # if the data are photos
    for chips, hand_off in _HAND_OFFS.items():
        if target.startswith(chips):
            folder, files = hand_off.split(":")
            names += [f"{folder}/{name}" for name in files.split()]
    if wants_c(config):
        names += [f"c/{name}" for name in source_names(stem).values()]
    if config.debug.dump_frontend_graph:
        names.append(DUMP_FILE)
    if config.quant.precision_analysis:
        names += ["quant/debug/precision_analysis_table.txt", "quant/debug/precision_analysis.mmd"]
    return names
