"""Filling in a config from the model's metadata, wherever the user set nothing."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from qforge.config.inputs import input_config, input_processor
from qforge.config.schema import (
    DEFAULT,
    BuildConfig,
    CalibrationConfig,
    ColorSpace,
    InputProcessor,
    InputQuantConfig,
    ModelType,
)
from qforge.core import events
from qforge.core.graph import TensorSpec
from qforge.core.op_traits import ARITHMETIC, SHARES_GRID
from qforge.data.calibration import gets_images
from qforge.models.metadata import Stated, read_metadata

_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)
_LARGEST_FILE = 2**31  # protobuf's limit


def use_metadata(config: BuildConfig) -> None:
    """Writes the metadata into `config`, so that every stage sees it just like typed settings."""
    model = _model(config)
    if model is None:
        return
    if config.output_names and not config.eval.anchors:
        config.eval.anchors = _anchors_in(model.graph)
    graph, metadata = model.graph, {entry.key: entry.value for entry in model.metadata_props}
    classifies = [len(value.type.tensor_type.shape.dim) for value in graph.output] == [2]
    stated = read_metadata(metadata, classifies=classifies)
    config.eval.class_names = config.eval.class_names or stated.class_names
    if stated.rotated_boxes and config.eval.task == "auto":
        config.eval.task = "tensors"
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    specs = [_rough_spec(value) for value in inputs]
    images = [
        spec
        for spec, value in zip(specs, inputs, strict=True)
        if len(spec.shape) == 4 and value.type.tensor_type.elem_type in _FLOATS
    ]
    if len(images) != 1 or replace(stated, class_names=[]) == Stated():
        return
    # Arrays are ready for the model, and whoever calibrates on them feeds them at run time too.
    if not gets_images(config, specs, images[0].name):
        return
    if _scales_its_input(graph, images[0].name):
        stated = replace(stated, mean=[], std=[])
    if taken := _fill_in(config, images[0], stated, alone=len(inputs) == 1):
        events.note(f"From the model's metadata: {', '.join(taken)}.")


def _model(config: BuildConfig) -> onnx.ModelProto | None:
    """None if the file cannot be read. The frontend reports that later."""
    path = Path(config.input)
    try:
        if config.model_type not in (ModelType.ONNX, ModelType.QuantONNX) or not path.is_file():
            return None
        return onnx.ModelProto.FromString(path.read_bytes()) if path.stat().st_size < _LARGEST_FILE else None
    except (OSError, ValueError, DecodeError):
        return None


def _anchors_in(graph: onnx.GraphProto) -> list[float]:
    """YOLOv5's decoding multiplies a square by a constant of [1, anchors, rows, columns, 2] at each level."""
    made = {name: node for node in graph.node for name in node.output}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {name: a.t for name, node in made.items() for a in node.attribute if a.name == "value"}
    levels = []
    for node in graph.node:
        before = [made.get(name) for name in node.input]
        if node.op_type == "Mul" and len(before) == 2 and before[0] and before[0].op_type == "Pow":
            is_expanded = before[1] and before[1].op_type == "Expand"  # as where the input's size is open
            tensor = constants.get(before[1].input[0] if before[1] and is_expanded else node.input[1])
            if tensor and tensor.dims[:2] == [1, 3] and tensor.dims[4:] == [2] and not tensor.external_data:
                with suppress(ValueError, TypeError, LookupError):  # the frontend reports a damaged tensor
                    levels.append(
                        onnx.numpy_helper.to_array(tensor)[0, :, 0, 0].astype(float).ravel().tolist()
                    )
    return [size for level in sorted(levels, key=sum) for size in level]


def _rough_spec(value: onnx.ValueInfoProto) -> TensorSpec:
    """A dynamic size is 1, which is enough to tell whether the input takes images."""
    shape = tuple(dim.dim_value or 1 for dim in value.type.tensor_type.shape.dim)
    if len(shape) == 4 and shape[1:] == (1, 1, 3):
        shape = (shape[0], 224, 224, 3)
    return TensorSpec(value.name, shape, np.dtype("float32"))


def _scales_its_input(graph: onnx.GraphProto, name: str) -> bool:
    """Whether the model normalises its input itself. Tools that add that leave the metadata stale."""
    pixels = {name}
    for node in graph.node:
        if pixels.intersection(node.input):
            if node.op_type in ARITHMETIC:
                return True
            if node.op_type in SHARES_GRID | {"Cast"}:
                pixels.update(node.output)
    return False


def _fill_in(config: BuildConfig, spec: TensorSpec, stated: Stated, *, alone: bool) -> list[str]:
    """The shorthand sets every input, so one of several gets entries of its own."""
    processor, shorthand = input_processor(config, spec.name), config.calibration
    channels = 3 if 3 in (spec.shape[1], spec.shape[3]) else 1
    taken = []
    if (
        stated.std
        and not (processor.mean or processor.std)
        and {len(stated.mean), len(stated.std)} <= {1, channels}
    ):
        mean, std = (values * (channels // len(values)) for values in (stated.mean, stated.std))
        if alone:
            shorthand.mean, shorthand.std = mean, std
        else:
            entry = input_config(config, spec.name) or InputQuantConfig(spec.name)
            others = [each for each in config.quant.input_configs if each.tensor_name != spec.name]
            config.quant.input_configs = [*others, replace(entry, calibration_mean=mean, calibration_std=std)]
        taken.append("mean and std")
    unset = (
        processor.tensor_format is ColorSpace.AutoColorSpace and processor.src_format is not ColorSpace.BGR
    )
    if stated.color and unset and channels == 3:
        if alone:
            shorthand.color = stated.color
        else:
            typed = {each.tensor_name: each for each in config.input_processors}
            own = typed.get(spec.name) or typed.get(DEFAULT) or InputProcessor()
            typed[spec.name] = replace(own, tensor_name=spec.name, tensor_format=stated.color)
            config.input_processors = list(typed.values())
        taken.append(f"{stated.color} order")
    if stated.fit and shorthand.fit is None:
        shorthand.fit = stated.fit
        if stated.crop_ratio and shorthand.crop_ratio == CalibrationConfig().crop_ratio:
            shorthand.crop_ratio = stated.crop_ratio
        taken.append(f"fit={stated.fit}")
    return taken
