"""A debug case: one launch of a kernel, with its data. Reads both forms that ascendebug has."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from qforge.core import events
from qforge.core.errors import did_you_mean
from qforge.targets.ascend.operators import vocabulary
from qforge.targets.ascend.operators.attribute_values import attribute_value
from qforge.targets.ascend.operators.json_file import Field

MAX_CASE_BYTES = 2 << 30
MAX_TENSORS = 256
MAX_RANK = 16
MAX_BLOCKS = 65535

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES: dict[str, np.dtype] = {
    **{name: np.dtype(name) for name in ("bool", *_INTEGERS, "float16", "float32", "float64")},
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}
_DTYPE_NICKNAMES = {
    "int": "int32",
    "double": "float64",
    "bf16": "bfloat16",
    **dict.fromkeys(("half", "fp16"), "float16"),
    **dict.fromkeys(("float", "fp32", "floa32"), "float32"),  # the vendor's own table has floa32
}
_CASE_KEYS = ("op_type", "data_script", "gen_data", "kernel_info")
_TENSOR_KEYS = ("name", "dtype", "param_type", "shape", "data_file", "data_value", "format")


@dataclass(frozen=True)
class CaseTensor:
    where: str
    name: str
    dtype: str
    shape: tuple[int, ...]
    format: str
    is_output: bool
    data_file: str
    """An input's data or an output's golden data, as written in the case; may be empty."""
    value: float | None
    """A scalar input's value."""

    @property
    def size(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


@dataclass(frozen=True)
class Parameter:
    """One argument of the kernel. An optional input that is left out has no tensors."""

    name: str
    dtype: str | None
    tensors: tuple[CaseTensor, ...]
    is_output: bool
    is_list: bool = False


@dataclass(frozen=True)
class CaseAttribute:
    name: str
    type: str
    value: Any


@dataclass(frozen=True)
class Case:
    path: Path
    op_type: str
    parameters: tuple[Parameter, ...]
    attributes: tuple[CaseAttribute, ...]
    fixed_order: bool
    gen_data: bool
    data_script: str
    kernel_name: str
    kernel_sources: tuple[str, ...]
    kernel_includes: tuple[str, ...]
    blocks: int | None

    @property
    def tensors(self) -> list[CaseTensor]:
        return [tensor for parameter in self.parameters for tensor in parameter.tensors]

    def describe(self) -> str:
        lines = [
            f"{self.op_type}: a debug case in the {'fixed-order' if self.fixed_order else 'params'} form"
        ]
        for tensor in self.tensors:
            content = (
                f"{list(tensor.shape)} {tensor.data_file}" if tensor.value is None else f"= {tensor.value}"
            )
            lines.append(
                f"  {'output' if tensor.is_output else 'input '}  {tensor.name} {tensor.dtype} {content}"
            )
        lines += [f"  attr    {each.name} {each.type} = {each.value!r}" for each in self.attributes]
        return "\n".join(map(str.rstrip, lines))


def read_case(root: Field) -> Case:
    fixed_order = not root.has("params")
    root.warn_of_other_keys((*_CASE_KEYS, *(("inputs", "outputs", "attrs") if fixed_order else ("params",))))
    op_type = _identifier(root["op_type"])
    if fixed_order:
        if not root["inputs"].value and not root["outputs"].value:
            raise root.error("a case needs `params`, or else `inputs` and `outputs`.")
        parameters = [
            _parameter(entry, side) for side in ("inputs", "outputs") for entry in root[side].items()
        ]
    else:
        parameters = [_parameter(entry, None) for entry in root["params"].items()]
    kernel = root["kernel_info"]
    if kernel.value is None:
        kernel = Field(root.path, root.document, kernel.place, {})
    kernel.warn_of_other_keys(("kernel_source", "kernel_name", "kernel_includes", "block_num"))
    blocks = kernel["block_num"]
    if blocks.value is not None and (
        isinstance(blocks.value, bool) or blocks.value not in range(1, MAX_BLOCKS + 1)
    ):
        raise blocks.expected(f"a whole number from 1 to {MAX_BLOCKS}")
    case = Case(
        root.path,
        op_type,
        tuple(parameters),
        tuple(map(_attribute, root["attrs"].items() if fixed_order else ())),
        fixed_order,
        root["gen_data"].flag(),
        root["data_script"].text(""),
        _identifier(kernel["kernel_name"]) if kernel["kernel_name"].value else vocabulary.snake_case(op_type),
        tuple(kernel["kernel_source"].texts()),
        tuple(kernel["kernel_includes"].texts()),
        blocks.value and int(blocks.value),
    )
    _check_whole(case, root)
    return case


def _check_whole(case: Case, root: Field) -> None:
    if not case.tensors or len(case.tensors) > MAX_TENSORS:
        raise root.error(f"a case has from 1 to {MAX_TENSORS} tensors, not {len(case.tensors)}.")
    if sum(tensor.size for tensor in case.tensors) > MAX_CASE_BYTES:
        raise root.error(f"the tensors take over {MAX_CASE_BYTES >> 30} GiB, the limit for a case.")
    inputs = {tensor.name: tensor for tensor in case.tensors if not tensor.is_output}
    for tensor in case.tensors:
        twin = inputs.get(tensor.name, tensor) if tensor.is_output else tensor
        if (twin.dtype, twin.shape) != (tensor.dtype, tensor.shape):
            raise root.error(f"{tensor.name} is changed in place, so both entries need one dtype and shape.")
        if not (tensor.is_output or tensor.data_file or tensor.value is not None or case.gen_data):
            raise root.error(f"the input {tensor.name} needs a data_file or a data_value, or gen_data: true.")
    if case.data_script and not case.gen_data:
        events.warn(f"{root['data_script'].where}: the script is not run, as gen_data is false.")


def _identifier(field: Field) -> str:
    if not vocabulary.is_identifier(field.text()):
        raise field.expected("a C identifier")
    return field.text()


def _parameter(entry: Field, side: str | None) -> Parameter:
    """`side` is the list that the entry stands in, in the fixed-order form."""
    if isinstance(entry.value, list):
        tensors = tuple(_tensor(item, side) for item in entry.items())
        if len({tensor.is_output for tensor in tensors}) != 1 or any(t.value is not None for t in tensors):
            raise entry.error("a tensor list holds one or more tensors, all inputs or all outputs.")
        return Parameter(tensors[0].name, tensors[0].dtype, tensors, tensors[0].is_output, is_list=True)
    if side and _is_left_out(entry):
        dtype = _dtype(entry["dtype"]) if entry["dtype"].value else None
        return Parameter(entry["name"].text(), dtype, (), side == "outputs")
    tensor = _tensor(entry, side)
    return Parameter(tensor.name, tensor.dtype, (tensor,), tensor.is_output)


def _is_left_out(entry: Field) -> bool:
    optional = _choice(entry["param_type"], ("required", "optional"), "required") == "optional"
    left_out = (
        entry["shape"].value is None and not entry["data_file"].value and entry["data_value"].value is None
    )
    # The vendor's pages give `ignore` opposite meanings, so the entry's data decides.
    if entry["ignore"].flag() and not optional:
        raise entry["ignore"].error("only an optional tensor can be ignored.")
    if entry["ignore"].flag() and not left_out:
        events.warn(f"{entry['ignore'].where}: the tensor has a shape, so it is passed; null leaves it out.")
    return optional and left_out


def _tensor(entry: Field, side: str | None) -> CaseTensor:
    entry.warn_of_other_keys((*_TENSOR_KEYS, *(("ignore", "value_depend") if side else ())))
    name, dtype = entry["name"].text(), _dtype(entry["dtype"])
    is_output = side == "outputs" if side else _choice(entry["param_type"], ("input", "output")) == "output"
    data_file, scalar = entry["data_file"].text(""), entry["data_value"]
    if scalar.value is None:
        return CaseTensor(
            entry.where, name, dtype, _shape(entry["shape"]), _format(entry), is_output, data_file, None
        )
    if is_output:
        raise scalar.error("only an input can have a data_value.")
    if data_file or entry["shape"].value not in (None, []):
        raise scalar.error("a scalar has a null shape and no data_file.")
    return CaseTensor(entry.where, name, dtype, (), "ND", False, "", _scalar(scalar, dtype))


def _choice(field: Field, options: tuple[str, str], default: str | None = None) -> str:
    word = str(field.value or default).strip().lower()
    if word not in options:
        raise field.expected(" or ".join(options))
    return word


def _dtype(field: Field) -> str:
    name = field.text().lower()
    if (dtype := _DTYPE_NICKNAMES.get(name, name)) not in DTYPES:
        raise field.error(
            f"{name[:60]!r} is not one of {', '.join(DTYPES)}.{did_you_mean(name[:60], DTYPES)}"
        )
    return dtype


def _format(entry: Field) -> str:
    name = entry["format"].text("ND").lower()
    if (found := vocabulary.FORMATS.get("fractal_nz" if name == "nz" else name)) is None:
        raise entry["format"].expected("ND or NZ")
    return found


def _shape(field: Field) -> tuple[int, ...]:
    lengths = field.value
    if not isinstance(lengths, list) or not all(
        type(n) in (int, float) and 0 <= n <= MAX_CASE_BYTES and n == int(n) for n in lengths
    ):
        raise field.expected("a list of lengths, or null beside a data_value")
    if len(lengths) > MAX_RANK:
        raise field.error(f"a tensor has at most {MAX_RANK} axes.")
    return tuple(map(int, lengths))


def _scalar(field: Field, dtype: str) -> float:
    if dtype == "bool":
        return int(attribute_value(field.value, "bool", field.where))
    value = field.value
    if dtype in _INTEGERS:
        limits = np.iinfo(dtype)
        if type(value) not in (int, float) or not limits.min <= value <= limits.max or value != int(value):
            raise field.expected(f"a whole number that fits {dtype}")
        return int(value)
    if type(value) not in (int, float) or not abs(value) <= float(ml_dtypes.finfo(DTYPES[dtype]).max):
        raise field.expected(f"a number that fits {dtype}")
    return float(DTYPES[dtype].type(float(value)))


def _attribute(entry: Field) -> CaseAttribute:
    entry.warn_of_other_keys(("name", "dtype", "value"))
    kind = vocabulary.attribute_type(entry["dtype"].text())
    if kind not in ("int", "float", "bool", "string", "list_int", "list_float", "list_bool"):
        raise entry["dtype"].expected("int, float, bool, string, list_int, list_float or list_bool")
    value = entry["value"]
    return CaseAttribute(entry["name"].text(), kind, attribute_value(value.value, kind, value.where))
