"""Writing a frozen TensorFlow graph with TensorBoard's copy of its protos."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tensorboard.compat.proto import graph_pb2, types_pb2

FLOAT, INT32 = types_pb2.DT_FLOAT, types_pb2.DT_INT32
_TYPE_ATTRIBUTES = frozenset({"T", "dtype", "Tidx", "Tshape", "Tperm", "Tpaddings", "Index"})
# gxnpuc names the fields of its C structs after the nodes.
_C_KEYWORD = re.compile(
    "auto|bool|break|case|char|const|continue|default|do|double|else|enum|extern|false|float|for|goto|if|"
    "inline|int|long|register|restrict|return|short|signed|sizeof|static|struct|switch|true|typedef|union|"
    "unsigned|void|volatile|while"
)
_LONGEST_NAME = 80


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]


class GraphDef:
    """Nodes are named after `scope`, in a form that both TensorFlow and C accept."""

    def __init__(self) -> None:
        self.proto: Any = graph_pb2.GraphDef()
        self.scope = ""
        self._taken: set[str] = set()

    def reserve(self, wanted: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", wanted).strip("_")[-_LONGEST_NAME:]
        if not stem[:1].isalpha() or _C_KEYWORD.fullmatch(stem):
            stem = f"t_{stem}"
        name, count = stem, 1
        while name.lower() in self._taken:  # APUS's header has a macro in upper case for each
            count += 1
            name = f"{stem}_{count}"
        self._taken.add(name.lower())
        return name

    def add(
        self, op: str, inputs: Sequence[Tensor], result: Sequence[int], name: str = "", **attributes: Any
    ) -> Tensor:
        """A node with one output of the shape `result`. A given `name` must have been reserved."""
        node = self.proto.node.add(name=name or self.reserve(f"{self.scope}_{op}"), op=op)
        node.input.extend(tensor.name for tensor in inputs)
        for key, value in ({"T": FLOAT} | attributes if inputs else attributes).items():
            _set(node.attr[key], key, value)
        return Tensor(node.name, tuple(int(size) for size in result))

    def placeholder(self, name: str, shape: Sequence[int]) -> Tensor:
        return self.add("Placeholder", [], shape, name, dtype=FLOAT, shape=shape)

    def constant(self, values: np.ndarray | float, role: str = "constant") -> Tensor:
        array = np.asarray(values, "<f4")
        name = self.reserve(f"{self.scope}_{role}")
        return self.add("Const", [], array.shape, name, dtype=FLOAT, value=array)

    def integers(self, values: Any) -> Tensor:
        array = np.asarray(values, "<i4")
        return self.add("Const", [], array.shape, dtype=INT32, value=array)


def _set(attribute: Any, key: str, value: Any) -> None:
    if key in _TYPE_ATTRIBUTES:
        attribute.type = value
    elif key == "shape":
        _set_shape(attribute.shape, value)
    elif isinstance(value, np.ndarray):
        attribute.tensor.dtype = FLOAT if value.dtype.kind == "f" else INT32
        attribute.tensor.tensor_content = value.tobytes()
        _set_shape(attribute.tensor.tensor_shape, value.shape)
    elif isinstance(value, bool):
        attribute.b = value
    elif isinstance(value, int):
        attribute.i = value
    elif isinstance(value, str):
        attribute.s = value.encode()
    else:
        attribute.list.i.extend(map(int, value))


def _set_shape(proto: Any, shape: Sequence[int]) -> None:
    proto.SetInParent()
    for size in shape:
        proto.dim.add(size=int(size))
