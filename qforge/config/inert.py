"""The settings that qforge accepts but does not act on. Setting one draws a warning with its reason."""

from qforge.config.fields import changed_fields
from qforge.config.schema import BuildConfig
from qforge.core import events

INERT: dict[str, str] = {
    "quant.ln_scale_data_type": "it is only passed on to Pulsar2, as qforge stores no such tensor",
    "output_processors.tensor_layout": "it is only passed on to Pulsar2; dst_perm reorders an output",
    "compiler.start_tensor_names": "it belongs in an entry of compiler.sub_configs",
    "compiler.end_tensor_names": "it belongs in an entry of compiler.sub_configs",
    "custom_ops": "Axera has not published its form",
}


def warn_about_inert_settings(config: BuildConfig) -> None:
    for key, reason in INERT.items():
        if _is_set(config, key):
            events.warn(f"{key} has no effect here: {reason}.")


def _is_set(section: object, key: str) -> bool:
    name, _, rest = key.partition(".")
    value = getattr(section, name)
    if not rest:
        return name in changed_fields(section)
    return any(_is_set(entry, rest) for entry in (value if isinstance(value, list) else [value]))
