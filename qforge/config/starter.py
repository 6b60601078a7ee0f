"""Writing a first config for a model, from its real inputs."""

import json
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.files import file_stems, write_text
from qforge.core.messages import explaining_os_errors

_CONFIG = """\
// Fill in the calibration data, then: qforge build --config THIS_FILE
// Pulsar2 reads this file too. `qforge build --help` lists more settings.
{{
  "input": {input},
  "output_dir": {output_dir},
  // AX650, AX620E, M76H, M57, AX615, AX620L, AX637 or AX8860.
  "target_hardware": "AX650",
  "npu_mode": "NPU1",
{input_shapes}\
  "quant": {{
    "input_configs": [
{input_configs}
    ],
    // MinMax, Percentile, MSE or KL.
    "calibration_method": "MinMax",
    // If 8 bits lose too much, set this to true to see which layers are at fault...
    "precision_analysis": false,
    "layer_configs": [
      // ...and widen them, for example: {{"op_type": "Softmax", "data_type": "U16"}}
    ]
  }},
  "input_processors": [
{input_processors}
  ]
}}
"""
_INPUT_SHAPES = """\
  // The model leaves some dimensions open, and an NPU needs them fixed. Each is 1 here: check them.
  "input_shapes": {},
"""
_IMAGES = """\
      {{
        "tensor_name": {name},
        // A tar, tar.gz or zip archive, or a folder, of images like those that the model will see.
        "calibration_dataset": {dataset},
        "calibration_format": "Image",
        "calibration_size": 32,
        // The model gets (pixel - mean) / std, with pixels in 0..255. Use the values from training.
        "calibration_mean": {mean},
        "calibration_std": {std}
      }}"""
_ARRAYS = """\
      {{
        "tensor_name": {name},
        // A tar, tar.gz or zip archive, or a folder, of .npy files: {dtype}, shape {shape}.
        "calibration_dataset": {dataset},
        "calibration_format": "Numpy",
        "calibration_size": 32
      }}"""
_PROCESSOR = """\
    {{
      "tensor_name": {name},
      // What the model was trained on...
      "tensor_format": "{color}",
      "tensor_layout": "{layout}",
      // ...and what the board will feed it.
      "src_format": "{color}",
      "src_layout": "NHWC",
      "src_dtype": "U8"
    }}"""


@dataclass(frozen=True)
class _Input:
    name: str
    dims: list[int | None]
    dtype: str

    @property
    def shape(self) -> list[int]:
        return [dim or 1 for dim in self.dims]

    @property
    def image_layout(self) -> str | None:
        """A guess, for an input that looks like a picture."""
        if len(self.dims) != 4 or not self.dtype.startswith("float"):
            return None
        for layout, (channels, *sides) in (("NCHW", self.dims[1:]), ("NHWC", self.dims[:0:-1])):
            if channels in (1, 3) and all(side is None or side >= 8 for side in sides):
                return layout
        return None


def write_starter_config(model: Path, destination: Path) -> None:
    if destination.suffix.lower() != ".json":
        raise UserError(f"The starter config is JSON, so {destination} must end in .json.")
    text = _starter_config(model, _read_inputs(model))
    with explaining_os_errors(f"Cannot write {destination}"):
        if destination.exists():
            raise UserError(f"{destination} exists already. Remove it, or choose another name with --output.")
        write_text(destination, text)


def _starter_config(model: Path, inputs: list[_Input]) -> str:
    stems = file_stems(item.name for item in inputs)
    input_configs, processors = [], []
    for item in inputs:
        name, dataset = _json(item.name), _json(f"calibration/{stems[item.name]}.tar")
        if layout := item.image_layout:
            channels = item.shape[layout.index("C")]
            input_configs.append(
                _IMAGES.format(name=name, dataset=dataset, mean=[0] * channels, std=[255] * channels)
            )
            processors.append(
                _PROCESSOR.format(name=name, color="RGB" if channels == 3 else "GRAY", layout=layout)
            )
        else:
            input_configs.append(
                _ARRAYS.format(name=name, dataset=dataset, dtype=item.dtype, shape=item.shape)
            )
    shapes = ";".join(f"{item.name}:{'x'.join(map(str, item.shape))}" for item in inputs if None in item.dims)
    if any(None in item.dims[1:] for item in inputs):
        events.warn(
            f"The model leaves more than its batch size open. Correct input_shapes, which is {shapes}."
        )
    return _CONFIG.format(
        input=_json(str(model)),
        output_dir=_json(f"outputs/{model.stem}"),
        input_shapes=_INPUT_SHAPES.format(_json(shapes)) if shapes else "",
        input_configs=",\n".join(input_configs),
        input_processors=",\n".join(processors),
    )


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _read_inputs(path: Path) -> list[_Input]:
    try:
        graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    except OSError as error:
        raise UserError(f"Cannot read the model {path}: {error.strerror}.") from None
    except DecodeError:
        raise UserError(f"{path} is not an ONNX model, or is cut short.") from None
    constants = {tensor.name for tensor in graph.initializer}  # old exporters list these as inputs too
    inputs = []
    for value in graph.input:
        if value.name in constants:
            continue
        tensor = value.type.tensor_type
        if tensor.elem_type not in onnx.helper.get_all_tensor_dtypes():
            raise UserError(f"{path}: the input {value.name!r} is not a tensor.")
        dims = [dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim]
        inputs.append(_Input(value.name, dims, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name))
    if not inputs:
        raise UserError(f"{path} is not an ONNX model with inputs.")
    return inputs
