"""The settings that qforge accepts but does not act on. Setting one draws a warning with its reason."""

from operator import attrgetter

from qforge import events
from qforge.config.schema import BuildConfig

_FOR_THE_VENDOR = "it is only passed on to Pulsar2, as our own program is not scheduled"

INERT: dict[str, str] = {
    "compiler.static_batch_sizes": _FOR_THE_VENDOR,
    "compiler.max_dynamic_batch_size": _FOR_THE_VENDOR,
    "compiler.ddr_bw_limit": _FOR_THE_VENDOR,
    "compiler.disable_ir_fix": _FOR_THE_VENDOR,
    "compiler.npu_perf": _FOR_THE_VENDOR,
    "compiler.enable_slice_mode": _FOR_THE_VENDOR,
    "compiler.enable_tile_mode": _FOR_THE_VENDOR,
    "compiler.enable_data_soft_compression": _FOR_THE_VENDOR,
    "compiler.compiler_group_patterns": _FOR_THE_VENDOR,
    "compiler.sub_configs": _FOR_THE_VENDOR,
    "compiler.start_tensor_names": "it belongs in an entry of compiler.sub_configs",
    "compiler.end_tensor_names": "it belongs in an entry of compiler.sub_configs",
    "compiler.emit_c": "qforge has no C generator yet",
    "custom_ops": "Axera has not published its form",
}


def warn_about_inert_settings(config: BuildConfig) -> None:
    defaults = BuildConfig()
    for key, reason in INERT.items():
        if attrgetter(key)(config) != attrgetter(key)(defaults):
            events.warn(f"{key} has no effect here: {reason}.")
