"""The config that goes with an exported model: Pulsar2's own fields, and none that we applied already."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from pathlib import PurePath
from typing import Any

import onnx_ir as ir

from qforge.config.inputs import input_processor, output_processor
from qforge.config.schema import (
    BuildConfig,
    ColorSpace,
    CompilerConfig,
    DataType,
    InputProcessor,
    LayerConfig,
    Layout,
    QuantMethod,
)
from qforge.core.graph import TensorSpec, input_specs, name_of
from qforge.data.preprocessing import channel_order, tensor_layout

OUTPUT_FOLDER = "build"
SAMPLE_FOLDER = "check_inputs"
# Both as in Axera's own Q/DQ recipes.
_EXACT_CHECK = 2
_IMPORT_SETTINGS = {"calibration_method": "MinMax", "conv_bias_data_type": "FP32"}


def pulsar2_config(
    config: BuildConfig,
    model: ir.Model,
    *,
    model_file: str,
    quantized: bool,
    archives: Mapping[str, str],
    layers: Sequence[LayerConfig],
    half_inputs: Sequence[str],
) -> dict[str, Any]:
    """Plain JSON data. `archives` has each input's calibration file; `half_inputs` were FP16 for the user."""
    inputs = input_specs(model)
    outputs = [_changed(output_processor(config, name_of(value))) for value in model.graph.outputs]
    settings = {
        "input": model_file,
        "output_dir": OUTPUT_FOLDER,
        "output_name": f"{PurePath(config.output_name).stem}.axmodel",
        "model_type": "QuantONNX" if quantized else "ONNX",
        "target_hardware": config.target_hardware,
        "npu_mode": config.npu_mode,
        "quant": {
            "input_configs": [
                {
                    "tensor_name": spec.name,
                    "calibration_dataset": archives[spec.name],
                    "calibration_format": "Numpy",
                    "calibration_size": -1,
                }
                for spec in inputs
            ],
            "layer_configs": _plain(list(layers)),
            **(_IMPORT_SETTINGS if quantized else _calibration_settings(config)),
        },
        "input_processors": [
            _changed(_explicit(config, spec, was_half=spec.name in half_inputs)) for spec in inputs
        ],
        "output_processors": [entry for entry in outputs if len(entry) > 1],
        "compiler": {"check": _EXACT_CHECK} | _changed(_for_vendor(config.compiler)),
        "custom_ops": config.custom_ops,
    }
    return {key: value for key, value in settings.items() if value != []}


def _calibration_settings(config: BuildConfig) -> dict[str, str]:
    method = config.quant.calibration_method
    return {
        "calibration_method": method if method in QuantMethod.__members__ else "MinMax",
        "conv_bias_data_type": config.quant.conv_bias_data_type,
        "ln_scale_data_type": config.quant.ln_scale_data_type,
    }


def _explicit(config: BuildConfig, spec: TensorSpec, *, was_half: bool) -> InputProcessor:
    """With all that we inferred written out. Our calibration files give Pulsar2 no mean to fall back on."""
    processor = input_processor(config, spec.name)
    if tensor_layout(processor, spec.shape) == Layout.NHWC != processor.tensor_layout:
        processor = replace(
            processor, tensor_layout=Layout.NHWC, src_layout=processor.src_layout or Layout.NHWC
        )
    is_colour = processor.src_format.is_yuv or processor.src_format in (ColorSpace.RGB, ColorSpace.BGR)
    if processor.tensor_format == ColorSpace.AutoColorSpace and is_colour:
        processor = replace(processor, tensor_format=channel_order(processor))
    channels = len(processor.mean or processor.std)
    return replace(
        processor,
        mean=processor.mean or [0.0] * channels,
        std=processor.std or [1.0] * channels,
        src_dtype=processor.src_dtype or (DataType.FP16 if was_half else None),
    )


def _for_vendor(compiler: CompilerConfig) -> CompilerConfig:
    return replace(
        compiler,
        emit_c=None,
        input_sample_dir=compiler.input_sample_dir and SAMPLE_FOLDER,
        sub_configs=[_for_vendor(replace(sub, input_sample_dir="")) for sub in compiler.sub_configs],
    )


def _changed(entry: Any) -> dict[str, Any]:
    """The fields of a config dataclass that are not at their defaults."""
    default = type(entry)()
    values = {field.name: getattr(entry, field.name) for field in fields(entry)}
    return {name: _plain(value) for name, value in values.items() if value != getattr(default, name)}


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return _changed(value) if is_dataclass(value) else value
