"""The settings that qforge accepts but does not act on. Setting one draws a warning with its reason."""

from operator import attrgetter

from qforge import events
from qforge.config.schema import BuildConfig

INERT: dict[str, str] = {
    "quant.ln_scale_data_type": "it is only passed on to Pulsar2, as our norms keep no scale tensor",
    "compiler.start_tensor_names": "it belongs in an entry of compiler.sub_configs",
    "compiler.end_tensor_names": "it belongs in an entry of compiler.sub_configs",
    "custom_ops": "Axera has not published its form",
}


def warn_about_inert_settings(config: BuildConfig) -> None:
    defaults = BuildConfig()
    for key, reason in INERT.items():
        if attrgetter(key)(config) != attrgetter(key)(defaults):
            events.warn(f"{key} has no effect here: {reason}.")
