"""Writing models, and keeping their weights out of protobuf, which copies them and stops at 2 GB."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from qforge.core.files import replacing
from qforge.core.graph import name_of
from qforge.reuse import Entry

LARGEST_SINGLE_FILE = 256 * 2**20  # serialising takes three times this in memory
_SMALLEST_WEIGHT = 2**16  # bytes; shape inference must be able to read what is smaller
_ALIGNMENT = 64
_GRAPH = ""  # no tensor has this name


def save_model(model: ir.Model, path: Path | str) -> None:
    """Writes the model. Weights beyond `LARGEST_SINGLE_FILE` go to `<path>.data`."""
    path = Path(path)
    with replacing(path) as partial:
        if weight_bytes(model) > LARGEST_SINGLE_FILE:
            model = model.clone()
            data_path = path.with_name(f"{path.name}.data")
            weights = _weights(model)
            for (value, tensor), offset in zip(
                weights.items(), _write(list(weights.values()), data_path), strict=True
            ):
                shape = ir.Shape(tensor.shape.numpy())
                value.const_value = ir.ExternalTensor(
                    data_path.name, offset, tensor.nbytes, tensor.dtype, shape=shape, name=name_of(value)
                )
        partial.write_bytes(ir.serde.serialize_model(model).SerializeToString())


def move_weights_to_disk(model: ir.Model, path: Path) -> None:
    """Writes the weights to `path`, and leaves memory maps of it in their place."""
    weights = _native(_weights(model))
    if not weights:
        return
    offsets = _write(list(weights.values()), path)
    content = map_file(path)
    for (value, tensor), offset in zip(weights.items(), offsets, strict=True):
        data = content[offset : offset + tensor.nbytes].view(tensor.dtype.numpy())
        value.const_value = ir.Tensor(data.reshape(tensor.shape.numpy()), name=value.name)


def split_off_weights(model: ir.Model) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """A small proto that takes the weights as further inputs, and those weights, not copied."""
    model = model.clone()
    weights = _native(_weights(model))
    for value, tensor in weights.items():
        del model.graph.initializers[name_of(value)]
        value.const_value, value.type = None, ir.TensorType(tensor.dtype)
        value.shape = ir.Shape(tensor.shape.numpy())
        if not value.is_graph_input():
            model.graph.inputs.append(value)
    return ir.serde.serialize_model(model), {name_of(v): tensor.numpy() for v, tensor in weights.items()}


def pack_model(model: ir.Model) -> Entry:
    """All of a model, as a small proto and its large weights, which are not copied."""
    model = model.clone()
    arrays = {}
    for value, tensor in _weights(model).items():
        if tensor.dtype == ir.DataType.FLOAT:
            arrays[name_of(value)] = tensor.numpy()
            value.const_value = ir.Tensor(np.empty(0, np.float32), name=value.name)
    proto = ir.serde.serialize_model(model).SerializeToString()
    return Entry(arrays=arrays | {_GRAPH: np.frombuffer(proto, np.uint8)})


def unpack_model(packed: Entry) -> ir.Model:
    model = ir.serde.deserialize_model(onnx.ModelProto.FromString(packed.arrays[_GRAPH].tobytes()))
    for name, value in model.graph.initializers.items():
        if name in packed.arrays:
            value.const_value = ir.Tensor(np.ascontiguousarray(packed.arrays[name]), name=name)
    return model


def weight_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in _weights(model).values())


def map_file(path: Path) -> np.ndarray:
    """The file's bytes. Copy-on-write, since torch warns of arrays that are read-only."""
    return np.asarray(np.memmap(path, np.uint8, mode="c"))


def _weights(model: ir.Model) -> dict[ir.Value, ir.TensorProtocol]:
    return {
        value: tensor
        for value in model.graph.initializers.values()
        if (tensor := value.const_value) is not None
        and tensor.dtype != ir.DataType.STRING
        and tensor.nbytes >= _SMALLEST_WEIGHT
    }


def _native(weights: dict[ir.Value, ir.TensorProtocol]) -> dict[ir.Value, ir.TensorProtocol]:
    """The weights that have one of NumPy's own types, which it lays out just as ONNX does."""
    return {value: tensor for value, tensor in weights.items() if tensor.dtype.numpy().isbuiltin == 1}


def _write(tensors: Sequence[ir.TensorProtocol], path: Path) -> list[int]:
    offsets = []
    with replacing(path) as partial, partial.open("wb") as file:
        for tensor in tensors:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offsets.append(file.tell())
            file.write(tensor.tobytes())
    return offsets
