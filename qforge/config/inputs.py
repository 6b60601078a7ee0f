"""The settings that apply to one model input or output, once DEFAULT and the shorthand are resolved."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol, TypeVar

from qforge.config.schema import (
    DEFAULT,
    CalibrationConfig,
    EvalConfig,
    InputProcessor,
    InputQuantConfig,
    Layout,
    OutputProcessor,
    QuantConfig,
)
from qforge.core.errors import UserError, did_you_mean

_Entry = TypeVar("_Entry", InputQuantConfig, InputProcessor, OutputProcessor)
# Names such as `input:0` hold colons of their own, so the shape is what follows the last one.
_NAME_AND_SHAPE = re.compile(r"(.+):\s*([0-9]{1,10}(?:\s*[xX×]\s*[0-9]{1,10})*)")


class TensorSettings(Protocol):
    """The part of a build's config that describes the model's inputs and outputs."""

    input_shapes: str
    calibration: CalibrationConfig
    quant: QuantConfig
    input_processors: list[InputProcessor]
    output_processors: list[OutputProcessor]


class DataSettings(TensorSettings, Protocol):
    """The part of a build's config that is needed to read datasets."""

    eval: EvalConfig
    seed: int


def input_config(config: TensorSettings, name: str) -> InputQuantConfig | None:
    """How the input `name` is calibrated; None if no entry covers it and `calibration.dataset` is unset."""
    entry = _entry_for(config.quant.input_configs, name)
    if entry is None and not config.calibration.dataset:
        return None
    return _with_shorthand(config, entry or InputQuantConfig(name))


def input_processor(config: TensorSettings, name: str) -> InputProcessor:
    """The preprocessing of the input `name`. Layouts and `src_dtype` stay None where they are unset."""
    processor = _entry_for(config.input_processors, name) or InputProcessor(name)
    calibration = input_config(config, name) or _with_shorthand(config, InputQuantConfig(name))
    return replace(
        processor,
        tensor_format=config.calibration.color or processor.tensor_format,
        src_layout=Layout.NHWC if processor.src_format.is_yuv else processor.src_layout,
        mean=list(processor.mean or calibration.calibration_mean),
        std=list(processor.std or calibration.calibration_std),
    )


def output_processor(config: TensorSettings, name: str) -> OutputProcessor:
    """The postprocessing of the output `name`."""
    return _entry_for(config.output_processors, name) or OutputProcessor(name)


def require_tensors(key: str, entries: Sequence[_Entry], side: str, names: Sequence[str]) -> None:
    """Refuses an entry of the list `key` for a tensor that the model lacks, which nothing would read."""
    for index, entry in enumerate(entries):
        if entry.tensor_name not in (DEFAULT, *names):
            raise UserError(
                f"{key}[{index}].tensor_name: the model has no {side} {entry.tensor_name!r}."
                + (did_you_mean(entry.tensor_name, names) or f" Its {side}s are {list(names)}.")
            )


def parse_input_shapes(text: str) -> dict[str, tuple[int, ...]]:
    """Reads `a:1x3x224x224;b:1x8`. Published configs also join the parts with commas."""
    shapes: dict[str, tuple[int, ...]] = {}
    for part in filter(None, map(str.strip, re.split("[;,]", text))):
        match = _NAME_AND_SHAPE.fullmatch(part)
        if not match:
            raise UserError(f"input_shapes: {part!r} is not a name and a shape, as in 'input:1x3x224x224'.")
        name, shape = match[1].strip(), tuple(map(int, re.findall("[0-9]+", match[2])))
        if 0 in shape:
            raise UserError(f"input_shapes: {part!r} has a dimension of 0.")
        if shapes.setdefault(name, shape) != shape:
            raise UserError(f"input_shapes: {name!r} is given two different shapes.")
    return shapes


def _entry_for(entries: Sequence[_Entry], name: str) -> _Entry | None:
    by_name = {entry.tensor_name: entry for entry in entries}
    entry = by_name.get(name) or by_name.get(DEFAULT)
    return None if entry is None else replace(entry, tensor_name=name)


def _with_shorthand(config: TensorSettings, entry: InputQuantConfig) -> InputQuantConfig:
    shorthand = {
        f"calibration_{key}": value
        for key in ("dataset", "format", "size", "mean", "std")
        if (value := getattr(config.calibration, key)) is not None
    }
    return replace(entry, **shorthand)
