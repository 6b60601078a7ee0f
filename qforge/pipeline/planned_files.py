"""The files that a build will write, as far as its config shows, so that a clash is found at the start."""

from pathlib import Path

from qforge.config.schema import BuildConfig
from qforge.core.build_files import DUMP_FILE, FLOAT_FILE, LOG_FILE, MOST_PHOTOS, QDQ_FILE, photo_files
from qforge.targets import VENDORS, target_class
from qforge.targets.generic.c import source_names, wants_c

_ALWAYS = (
    f"report.html metrics.json {FLOAT_FILE} {QDQ_FILE} quant/plan.safetensors quant/debug/node_types.txt"
)


def planned_files(config: BuildConfig) -> list[str]:
    """Names that depend on the model, or on a plug-in, are checked when the files are about to move in."""
    stem = Path(config.output_name).stem
    names = [*_ALWAYS.split(), LOG_FILE, f"{stem}.qfx"]
    names += [name for rank in range(MOST_PHOTOS) for name in photo_files(rank)]  # if the data are photos
    if vendor := VENDORS.get(config.target_hardware.upper()):
        names += [f"{vendor}/{name}" for name in target_class(vendor).handoff_files]
    if wants_c(config):
        names += [f"c/{name}" for name in source_names(stem).values()]
    if config.debug.dump_frontend_graph:
        names.append(DUMP_FILE)
    if config.quant.precision_analysis:
        names += ["quant/debug/precision_analysis_table.txt", "quant/debug/precision_analysis.mmd"]
    return names
