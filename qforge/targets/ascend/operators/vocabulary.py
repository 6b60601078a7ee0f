"""The names that operator definitions use for chips, types and layouts, and their spellings."""

import re

from qforge.core.errors import UserError

DEFAULT_CHIP = "ascend910b"
ARCHITECTURES = {"ascend310p": 2002, "ascend910b": 2201, "ascend310b": 3002}

_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_REAL = ("float16", "float32", "double", *_INTEGERS)
_QUANTIZED = ("qint8", "qint16", "qint32", "quint8", "quint16")
_NUMBERS = (*_REAL, "complex32", "complex64", "complex128", "qint8", "qint32", "quint8", "int2")
_BASIC = (*_NUMBERS, "qint16", "quint16")
DTYPES = (*_BASIC, "bool", "string", "resource", "bfloat16", "uint1")

DTYPE_SPELLINGS: dict[str, tuple[str, ...]] = {
    **{dtype: (dtype,) for dtype in DTYPES},
    **dict.fromkeys(("float", "fp32"), ("float32",)),
    **dict.fromkeys(("half", "fp16"), ("float16",)),
    "bf16": ("bfloat16",),
    "float64": ("double",),
    "realnumbertype": _REAL,
    "numbertype": _NUMBERS,
    "quantizedtype": _QUANTIZED,
    "basictype": _BASIC,
    "indexnumbertype": ("int32", "int64"),
    "all": (*_BASIC, "bfloat16", "bool", "string", "resource"),
}
"""In lower case. A group stands for several types."""

_FORMAT_NAMES = """
    ND NCHW NHWC HWCN CHWN NC1HWC0 NC1HWC0_C04 NC1C0HWPAD NHWC1C0 FSR_NCHW C1HWNC0 C1HWNCoC0 NC1KHKWHWC0
    FRACTAL_Z FRACTAL_Z_C04 FRACTAL_Z_G FRACTAL_Z_3D FRACTAL_Z_3D_TRANSPOSE FRACTAL_NZ FRACTAL_ZZ
    FRACTAL_ZN_LSTM FRACTAL_DECONV FRACTAL_DECONV_TRANSPOSE FRACTAL_DECONV_SP_STRIDE_TRANS
    FRACTAL_DECONV_SP_STRIDE8_TRANS BN_WEIGHT FILTER_HWCK HASHTABLE_LOOKUP_LOOKUPS HASHTABLE_LOOKUP_KEYS
    HASHTABLE_LOOKUP_VALUE HASHTABLE_LOOKUP_OUTPUT HASHTABLE_LOOKUP_HITS MD NCDHW NDHWC DHWCN DHWNC NDC1HWC0
    CN NC FRACTAL_ZN_RNN NULL
"""
FORMATS = {name.lower(): name for name in _FORMAT_NAMES.split()}

MINDSPORE_DTYPES = {
    "BOOL": "bool",
    **{f"{dtype[0].upper()}{dtype.partition('int')[2]}": dtype for dtype in _INTEGERS},
    "F16": "float16",
    "F32": "float32",
    "F64": "double",
}
MINDSPORE_LAYOUTS = {
    "Default": "ND",
    "None": "ND",
    "5HD": "NC1HWC0",
    "FracZ": "FRACTAL_Z",
    "FracNZ": "FRACTAL_NZ",
    "FracZNLSTM": "FRACTAL_ZN_LSTM",
    **{name: name for name in ("NCHW", "NHWC", "HWCN", "NDHWC", "C1HWNCoC0")},
}
MINDSPORE_SPELLINGS = {
    f"{short}_{layout}".lower(): (dtype, format_name)
    for short, dtype in MINDSPORE_DTYPES.items()
    for layout, format_name in MINDSPORE_LAYOUTS.items()
}
"""MindSpore names a type and a layout in one word, such as I8_NHWC."""

_PLAIN_ATTRIBUTES = ("int", "float", "bool", "string", "type", "tensor")
ATTRIBUTE_TYPES = (*_PLAIN_ATTRIBUTES, *(f"list_{name}" for name in _PLAIN_ATTRIBUTES), "list_list_int")


def attribute_type(spelling: str) -> str | None:
    """Takes `ListInt` for `list_int`, and a tensor's type such as `int32` for the kind of its values."""
    word = spelling.lower()
    by_letters = {name.replace("_", ""): name for name in ATTRIBUTE_TYPES}
    if found := by_letters.get(re.sub("str$", "string", word.replace("_", ""))):
        return found
    dtypes = MINDSPORE_SPELLINGS[word][:1] if word in MINDSPORE_SPELLINGS else DTYPE_SPELLINGS.get(word, ())
    if len(dtypes) != 1 or dtypes[0] not in (*_REAL, "bool"):
        return None
    return "bool" if dtypes[0] == "bool" else "int" if dtypes[0] in _INTEGERS else "float"


def is_identifier(name: str) -> bool:
    return name.isascii() and name.isidentifier() and len(name) <= 128


def snake_case(op_type: str) -> str:
    """CANN derives file and kernel names this way: Conv2D is conv2_d, LSTMCell is lstm_cell."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", op_type).lower()


def ge_type(dtype: str) -> str:
    """The type's name in CANN's host code."""
    return "ge::DT_" + {"float32": "FLOAT", "float64": "DOUBLE", "bfloat16": "BF16"}.get(dtype, dtype.upper())


def chip_family(name: str) -> str:
    """Also takes one chip's name, as in Ascend910B3 or msopgen's ai_core-ascend310p1."""
    family = re.sub(r"^ai_core-|[1-4]$", "", name.lower())
    if family not in ARCHITECTURES:
        raise UserError(f"The chip {name!r} is not of the families {', '.join(ARCHITECTURES)}.")
    return family
