"""A build restarted from a saved one inherits its preprocessing, since the scales were calibrated for it."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from qforge.config.fields import changed_fields
from qforge.config.inputs import input_config, input_processor
from qforge.config.schema import DEFAULT, BuildConfig, InputProcessor
from qforge.config.tree import to_data
from qforge.core import events

_OF_THE_MODEL = ("mean", "std", "tensor_format", "tensor_layout")
"""What the network expects. A processor's other fields describe the raw input, and are inherited as a set."""
_OF_THE_IMAGES = ("calibration_mean", "calibration_std")
_NOT_SHARED = ("dataset", "size", "spread", "shuffle", "format", "mean", "std", "color")
"""The `calibration` keys that are not copied: they choose samples, or are inherited for each input."""


def inherit_preprocessing(config: BuildConfig, earlier: BuildConfig, source: str) -> BuildConfig:
    """Values that `config` sets win, with a warning if it changes what the network receives."""
    named = [entry.tensor_name for each in (config, earlier) for entry in each.input_processors]
    named += [entry.tensor_name for each in (config, earlier) for entry in each.quant.input_configs]
    given = {entry.tensor_name for entry in config.input_processors}
    normalises_anew = any(entry.mean or entry.std for entry in config.input_processors)
    processors, calibrations = [], []
    for name in dict.fromkeys([*named, DEFAULT]):
        new, old = input_processor(config, name), input_processor(earlier, name)
        keys = _OF_THE_MODEL if given & {name, DEFAULT} else list(vars(new))
        merged = _filled(new, old, keys)
        processors.append(merged)
        whose = "the inputs" if name == DEFAULT else f"the input {name!r}"
        if taken := _differences(merged, new, keys):
            events.note(f"Taken from {source} for {whose}: {taken}.")
        is_in_use = not named or name in named
        if is_in_use and (changed := _differences(merged, old, _OF_THE_MODEL)):
            events.warn(f"{source} was quantized with other preprocessing for {whose} than {changed}.")
        if entry := input_config(config, name):
            saved = input_config(earlier, name)
            calibrations.append(
                _filled(entry, saved, _OF_THE_IMAGES) if saved and not normalises_anew else entry
            )
    shared = [key for key in vars(config.calibration) if key not in _NOT_SHARED]
    return replace(
        config,
        calibration=_filled(config.calibration, earlier.calibration, shared),
        quant=replace(config.quant, input_configs=calibrations),
        eval=_filled(config.eval, earlier.eval, ["anchors"]),
        input_processors=processors,
        output_processors=config.output_processors or earlier.output_processors,
    )


def _filled(new: Any, old: Any, keys: Iterable[str]) -> Any:
    """`new`, with the values of `old` where it has the defaults."""
    return replace(new, **{key: vars(old)[key] for key in keys if key not in changed_fields(new)})


def _differences(processor: InputProcessor, other: InputProcessor, keys: Iterable[str]) -> str:
    values = to_data(processor)
    return ", ".join(f"{key} {values[key]}" for key in keys if vars(processor)[key] != vars(other)[key])
