"""The config's patches to a model: `const_processors`, `op_processors` and `quant_op_processors`."""

import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx.defs import OpSchema

from qforge.config.schema import ConstProcessor, OpProcessor
from qforge.core import events
from qforge.core.editing import made_by, new_constant, remove_dead_code
from qforge.core.errors import UserError, did_you_mean
from qforge.core.graph import input_at, name_of, shape_of
from qforge.core.inference import is_static, schema_of
from qforge.core.messages import require_known
from qforge.core.naming import Namespace, all_values
from qforge.core.op_traits import RESHAPES
from qforge.core.origins import describe, original_names, record_origins
from qforge.frontend.structure import opset_of


def replace_constants(graph: ir.Graph, processors: Sequence[ConstProcessor]) -> None:
    """Gives constants new data. Naming an input turns it into a constant."""
    for processor in processors:
        literals = [node.outputs[0] for node in graph if node.op_type == "Constant"]
        known = {name_of(value): value for value in [*graph.initializers.values(), *literals, *graph.inputs]}
        require_known(processor.name, known, "const_processors: the model has no constant")
        old = known[processor.name]
        tensor = ir.convenience.get_const_tensor(old)
        if tensor is not None:
            data = _new_data(processor, tensor.dtype.numpy(), tuple(tensor.shape.numpy()))
        elif is_static(old) and old.dtype is not None:
            data = _new_data(processor, old.dtype.numpy(), shape_of(old))
        else:
            raise UserError(f"const_processors: the input {processor.name!r} has no fixed shape.")
        new = new_constant(processor.name, data)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        if old.is_graph_input():
            graph.inputs.remove(old)
        elif literal := made_by(old, "Constant"):
            graph.remove(literal, safe=True)
        graph.initializers[processor.name] = new


def _new_data(processor: ConstProcessor, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    label = f"const_processors, {processor.name!r}"
    if processor.data_path:
        if processor.data:
            events.warn(f"{label}: both data and data_path are set; data is ignored.")
        try:
            data = _read_array(Path(processor.data_path), dtype)
        except (OSError, ValueError, EOFError) as error:
            raise UserError(f"{label}: cannot read {processor.data_path}: {error}") from error
    elif processor.data:
        data = np.array(processor.data)
    else:
        raise UserError(f"{label}: give either data or data_path.")
    if data.size != np.prod(shape):
        raise UserError(f"{label}: got {data.size} values for a tensor of shape {list(shape)}.")
    if data.squeeze().ndim > 1 and data.squeeze().shape != tuple(size for size in shape if size != 1):
        raise UserError(f"{label}: got the shape {list(data.shape)} for a tensor of shape {list(shape)}.")
    try:
        return _converted(data, dtype).reshape(shape)
    except ValueError as error:
        raise UserError(f"{label}: {error}.") from error


def _read_array(path: Path, dtype: np.dtype) -> np.ndarray:
    match path.suffix.lower():
        case ".npy":
            with path.open("rb") as file:
                if np.lib.format.read_magic(file) != (1, 0):  # later ones may give a header any length
                    raise ValueError("it is not in the format in which np.save writes plain numbers")
            try:  # mapped, so that a false header cannot make us allocate memory
                array = np.lib.format.open_memmap(path, mode="r")
            except OSError:
                raise
            except Exception as error:  # the header is a Python literal, whose parser can raise anything
                raise ValueError(error) from error
            if array.dtype.kind not in "biuf":
                raise ValueError(f"it holds {array.dtype}, not real numbers")
            return np.array(array)
        case ".bin":
            return np.frombuffer(path.read_bytes(), dtype)
        case ".txt":
            text = re.sub(r"#.*", "", path.read_text("utf-8-sig"))
            return np.array(re.findall(r"[^\s,;\[\]]+", text), np.float64)
    raise ValueError("it must end in .bin, .npy or .txt")


def _converted(data: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with np.errstate(all="ignore"):
        converted = data.astype(dtype)
    if dtype.kind in "iub" and not np.array_equal(converted, data):
        raise ValueError(f"the values must be whole numbers that fit {dtype}")
    return converted


def patch_nodes(model: ir.Model, processors: Sequence[OpProcessor], field: str) -> None:
    """Sets attributes, or the constant inputs that attributes became in later opsets."""
    names = Namespace(all_values(model))
    for processor in processors:
        nodes = _nodes_called(model.graph, processor.op_name, field)
        for key, setting in processor.attrs.items():
            takers = [node for node in nodes if key in _settings_of(node, opset_of(model))]
            if not takers:
                known = _settings_of(nodes[0], opset_of(model))
                raise UserError(
                    f"{field}: node {describe(nodes[0])} has no attribute {key!r}." + did_you_mean(key, known)
                )
            for node in takers:
                try:
                    _patch(model, node, key, setting, names)
                except (TypeError, ValueError) as error:
                    raise UserError(
                        f"{field}: {setting!r} is no value for {key!r} of {describe(node)}: {error}."
                    ) from error
    remove_dead_code(model.graph)


def _nodes_called(graph: ir.Graph, name: str, field: str) -> list[ir.Node]:
    aliases = {node: (name_of(node), *original_names(node)) for node in graph}
    require_known(name, list(chain(*aliases.values())), f"{field}: the graph has no node")
    return [node for node in graph if name in aliases[node]]


def _schema(node: ir.Node, opset: int) -> OpSchema | None:
    return schema_of(node.op_type, opset) if node.domain == "" else None


def _settings_of(node: ir.Node, opset: int) -> list[str]:
    schema = _schema(node, opset)
    if schema is None:
        return list(node.attributes)
    inputs = [formal.name for formal in schema.inputs[1:]]
    return [*schema.attributes, *inputs, *(["shape"] if node.op_type in RESHAPES else [])]


def _patch(model: ir.Model, node: ir.Node, key: str, setting: Any, names: Namespace) -> None:
    if key == "shape" and node.op_type in RESHAPES:  # Pulsar2 calls all of these AxReshape
        record_origins([node], [node])
        node.op_type = "Reshape"
        node.attributes.clear()
        node.resize_inputs(1)
    schema = _schema(node, opset_of(model))
    if schema is None or key in schema.attributes:
        declared: Any = (node.attributes[key] if schema is None else schema.attributes[key]).type
        kind = ir.AttributeType(int(declared))
        node.attributes[key] = ir.Attr(key, kind, _attribute_value(setting, kind))
        return
    index, formal = next((i, formal) for i, formal in enumerate(schema.inputs) if formal.name == key)
    old = input_at(node, index)
    if old is not None and old.dtype is not None:
        dtype = old.dtype.numpy()
    else:
        dtype = np.dtype(np.float32 if "tensor(float)" in formal.types else np.int64)
    value = new_constant(names.fresh(f"{node.name}/{key}"), _converted(np.array(setting, np.float64), dtype))
    model.graph.register_initializer(value)
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)


def _attribute_value(setting: Any, kind: ir.AttributeType) -> Any:
    """Protobuf's Struct holds every number as a double, so the op's schema decides the type."""
    if kind.name in ("INTS", "FLOATS", "STRINGS"):
        if not isinstance(setting, list | tuple):
            raise ValueError("it must be a list")
        return [_attribute_value(item, ir.AttributeType[kind.name[:-1]]) for item in setting]
    if kind.name == "STRING" and isinstance(setting, str):
        return setting
    if kind.name == "FLOAT":
        return float(setting)
    if kind.name == "INT" and float(setting).is_integer():
        return int(setting)
    raise ValueError(f"it must be of type {kind.name}")
