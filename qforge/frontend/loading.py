"""Reading an ONNX file into memory as it is, or saying what is wrong with it."""

import math
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from qforge.core.errors import UserError
from qforge.core.messages import explaining_os_errors
from qforge.frontend.storage import map_file

_LARGEST_PROTOBUF = 2**31 - 1
_AXERA_PROGRAM_OP = "neu mode"
_OTHER_FORMATS = {
    b"version https://git-lfs": "it is a Git LFS pointer. Run `git lfs pull`",
    b"PK\x03\x04": "it is a zip archive, perhaps a PyTorch checkpoint. Export the model to ONNX",
    b"\x80\x02": "it is a pickle, perhaps a PyTorch checkpoint. Export the model to ONNX",
    b"<!DOCTYPE": "it is a web page. Download the raw file",
}


def read_model(path: Path) -> ir.Model:
    """The model in the file, unchanged. External weights are memory-mapped."""
    proto = _parse(path)
    if any(node.op_type == _AXERA_PROGRAM_OP for node in proto.graph.node):
        raise _vendor_file(path)
    if proto.graph.sparse_initializer:
        raise UserError(f"{path} has sparse weights, which are not supported. Export it with dense ones.")
    try:
        model = ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise UserError(f"{path} is not a valid ONNX model: {cause}") from error
    load_tensors(model, path)
    return model


def load_tensors(model: ir.Model, source: Path | None = None) -> None:
    """Backs every tensor by an array of its own or a memory map, so that reading it never copies."""
    mapped = cache(map_file)
    for graph in [*model.graphs(), *(function.graph for function in model.functions.values())]:
        for value in graph.initializers.values():
            assert value.const_value is not None
            value.const_value = tensor = _load(value.const_value, source, mapped)
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
        for node in graph:
            for name, found in list(node.attributes.items()):
                if found.type == ir.AttributeType.TENSOR and not found.is_ref():
                    node.attributes[name] = ir.AttrTensor(name, _load(found.value, source, mapped))


def _parse(path: Path) -> onnx.ModelProto:
    try:
        if path.stat().st_size > _LARGEST_PROTOBUF:
            raise UserError(f"{path} is over 2 GB, which ONNX allows only with external data.")
        content = path.read_bytes()
    except FileNotFoundError:
        raise UserError(f"The model {path} does not exist.") from None
    except OSError as error:
        raise UserError(f"Cannot read the model {path}: {error.strerror}.") from error
    try:
        proto = onnx.ModelProto.FromString(content)
    except DecodeError:
        proto = onnx.ModelProto()
    if proto.graph.output and (proto.opset_import or proto.ir_version < 3):
        return proto
    if path.suffix == ".axmodel":
        raise _vendor_file(path)
    reasons = (reason for magic, reason in _OTHER_FORMATS.items() if content.startswith(magic))
    reason = next(reasons, "it is truncated, or in another format") if content else "it is empty"
    raise UserError(f"{path} is not an ONNX model: {reason}.")


def _vendor_file(path: Path) -> UserError:
    return UserError(
        f"{path} was compiled by Pulsar2, whose format is private. Give the ONNX model that it was made from."
    )


def _load(
    tensor: ir.TensorProtocol, source: Path | None, mapped: Callable[[Path], np.ndarray]
) -> ir.TensorProtocol:
    if tensor.dtype == ir.DataType.STRING:
        return tensor
    try:
        if isinstance(tensor, ir.ExternalTensor):
            data = _external_data(tensor, source, mapped)
        else:
            data = tensor.numpy()
        return ir.Tensor(np.require(data, requirements="A"), dtype=tensor.dtype, name=tensor.name)
    except (ValueError, TypeError) as error:
        raise UserError(f"The model's tensor {tensor.name!r} is damaged: {error}") from error


def _external_data(
    tensor: ir.ExternalTensor, source: Path | None, mapped: Callable[[Path], np.ndarray]
) -> np.ndarray:
    location = Path(tensor.location)
    folder = source.parent if source else Path(tensor.base_dir)
    path = folder / location
    # In a model hub's cache, the model and its data are both links into one other folder.
    homes = [folder.resolve(), *([source.resolve().parent] if source else [])]
    if not any(path.resolve().is_relative_to(home) for home in homes):
        raise UserError(
            f"The weights of {tensor.name!r} are said to be in {location}, outside the model's folder. "
            "Put the data file itself beside the model."
        )
    if not path.is_file():
        raise UserError(f"The model keeps its weights in {path}, which does not exist.")
    start = tensor.offset or 0
    if not 0 <= start <= path.stat().st_size - tensor.nbytes:
        raise UserError(f"{path} is truncated: it ends before the weights of {tensor.name!r} do.")
    shape = tensor.shape.numpy()
    if math.prod(shape) == 0:
        return np.empty(shape, tensor.dtype.numpy())
    with explaining_os_errors(f"Cannot read the weights in {path}"):
        raw = mapped(path)[start : start + tensor.nbytes]
    if tensor.dtype.bitwidth < 8:
        return ir.PackedTensor(raw, tensor.dtype, shape=shape).numpy()
    return raw.view(tensor.dtype.numpy()).reshape(shape)
