"""The config that goes with an exported model: Pulsar2's own fields, and none that we applied already."""

from collections.abc import Sequence
from dataclasses import is_dataclass, replace
from pathlib import PurePath
from typing import Any

import onnx_ir as ir

from qforge.config.fields import changed_fields
from qforge.config.inputs import input_config, input_processor, output_processor
from qforge.config.schema import (
    BuildConfig,
    ColorSpace,
    CompilerConfig,
    DataFormat,
    DataType,
    InputProcessor,
    InputQuantConfig,
    LayerConfig,
    Layout,
    QuantMethod,
)
from qforge.core.graph import TensorSpec, input_specs, name_of, npu_outputs
from qforge.data.preprocessing import channel_order, per_channel, tensor_layout
from qforge.lowering.host import host_inputs

OUTPUT_FOLDER = "build"
SAMPLE_FOLDER = "check_inputs"
# Both as in Axera's own Q/DQ recipes.
_EXACT_CHECK = 2
_IMPORT_SETTINGS = {"calibration_method": "MinMax", "conv_bias_data_type": "FP32"}
# Pulsar2 feeds FP32 unless it is told otherwise, and has no 64-bit types.
_FED_AS = {
    "float16": DataType.FP16,
    **dict.fromkeys(["bool", "uint8"], DataType.U8),
    "int8": DataType.S8,
    "uint16": DataType.U16,
    "int16": DataType.S16,
    **dict.fromkeys(["uint32", "uint64"], DataType.U32),
    **dict.fromkeys(["int32", "int64"], DataType.S32),
}


def fallback_dataset(config: BuildConfig, spec: TensorSpec, path: str) -> InputQuantConfig:
    """How Pulsar2 is to read the user's own data, once that is at `path`: as images if ours were."""
    ours, processor = input_config(config, spec.name), input_processor(config, spec.name)
    size = ours.calibration_size if ours else -1
    if not (ours and ours.calibration_format == DataFormat.Image and _channels(processor, spec) in (1, 3)):
        return InputQuantConfig(spec.name, path, DataFormat.Numpy, size)
    mean, std = (ours.calibration_mean or processor.mean, ours.calibration_std or processor.std)
    lists = per_channel(mean, std, _channels(processor, spec), spec.name)
    return InputQuantConfig(spec.name, path, DataFormat.Image, size, *(each.tolist() for each in lists))


def pulsar2_config(
    config: BuildConfig,
    whole: ir.Model,
    model_file: str,
    datasets: Sequence[InputQuantConfig],
    layers: Sequence[LayerConfig],
    *,
    quantized: bool,
) -> dict[str, Any]:
    """Plain JSON data for the NPU's part of `whole`."""
    inputs = {spec.name: spec for spec in input_specs(whole)}
    # What the CPU's part reads must reach it as it is.
    ends = set(whole.graph.outputs) - set(host_inputs(whole.graph))
    outputs = [_plain(output_processor(config, name_of(v))) for v in npu_outputs(whole.graph) if v in ends]
    settings = {
        "input": model_file,
        "output_dir": OUTPUT_FOLDER,
        "output_name": f"{PurePath(config.output_name).stem}.axmodel",
        "model_type": "QuantONNX" if quantized else "ONNX",
        "target_hardware": config.target_hardware,
        "npu_mode": config.npu_mode,
        "quant": {
            "input_configs": [{k: v for k, v in vars(e).items() if v != []} for e in datasets],
            "layer_configs": _plain(list(layers)),
            **(_IMPORT_SETTINGS if quantized else _calibration_settings(config)),
        },
        "input_processors": [
            _plain(_explicit(config, inputs[e.tensor_name], e.calibration_format)) for e in datasets
        ],
        "output_processors": [entry for entry in outputs if len(entry) > 1],
        "compiler": {"check": _EXACT_CHECK} | _plain(_for_vendor(config.compiler)),
        "custom_ops": config.custom_ops,
    }
    return {key: value for key, value in settings.items() if value != []}


def _calibration_settings(config: BuildConfig) -> dict[str, str]:
    method = config.quant.calibration_method
    method = "MSE" if method == QuantMethod.Fisher else method  # the nearest that Pulsar2 has
    return {
        "calibration_method": method if method in QuantMethod.__members__ else "MinMax",
        "conv_bias_data_type": config.quant.conv_bias_data_type,
        "ln_scale_data_type": config.quant.ln_scale_data_type,
    }


def _explicit(config: BuildConfig, spec: TensorSpec, calibrated_on: DataFormat) -> InputProcessor:
    """The processor with all that we inferred written out, as Pulsar2 gets no mean from array data."""
    processor = input_processor(config, spec.name)
    if tensor_layout(processor, spec.shape) == Layout.NHWC != processor.tensor_layout:
        processor = replace(
            processor, tensor_layout=Layout.NHWC, src_layout=processor.src_layout or Layout.NHWC
        )
    is_colour = processor.src_format.is_yuv or processor.src_format in (ColorSpace.RGB, ColorSpace.BGR)
    if processor.tensor_format == ColorSpace.AutoColorSpace and (
        is_colour or calibrated_on == DataFormat.Image
    ):
        is_gray = not is_colour and _channels(processor, spec) == 1
        processor = replace(processor, tensor_format=ColorSpace.GRAY if is_gray else channel_order(processor))
    channels = len(processor.mean or processor.std)
    return replace(
        processor,
        mean=processor.mean or [0.0] * channels,
        std=processor.std or [1.0] * channels,
        src_dtype=processor.src_dtype or _FED_AS.get(spec.dtype.name),
    )


def _channels(processor: InputProcessor, spec: TensorSpec) -> int:
    """The channels of an input that can take images; else 0."""
    axis = -1 if tensor_layout(processor, spec.shape) == Layout.NHWC else 1
    return spec.shape[axis] if len(spec.shape) == 4 else 0


def _for_vendor(compiler: CompilerConfig) -> CompilerConfig:
    return replace(
        compiler,
        emit_c=None,
        input_sample_dir=compiler.input_sample_dir and SAMPLE_FOLDER,
        sub_configs=[_for_vendor(replace(sub, input_sample_dir="")) for sub in compiler.sub_configs],
    )


def _plain(value: Any) -> Any:
    """As JSON data, without the fields that are at their defaults."""
    if is_dataclass(value):
        return {name: _plain(item) for name, item in changed_fields(value).items()}
    return list(map(_plain, value)) if isinstance(value, list) else value
