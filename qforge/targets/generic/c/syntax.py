"""How types, numbers, names and text are spelt in C. A user's text is always escaped."""

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

from qforge.core.errors import UserError
from qforge.core.files import file_stems

LONGEST_STRING = 4000  # C99 promises 4095 characters in a literal, and as many in a line
_BYTES_A_LINE = 1000
_LONGEST_LABEL = 200

_STORED = {"bool": "uint8_t", "float16": "uint16_t", "float32": "float", "float64": "double"}
# `?` could start a trigraph and `*` could end a comment. Three digits keep an escape from taking in a digit
# after it.
_ESCAPES = np.array(
    [chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?*' else f"\\{byte:03o}" for byte in range(256)],
    "S4",
)


def stored_type(dtype: np.dtype) -> str:
    """The type of an array's elements. FP16 is stored as its bits."""
    if dtype.kind in "iu":
        return f"{dtype.name}_t"
    if dtype.name not in _STORED:
        raise UserError(f"compiler.emit_c: C has no type for {dtype.name}. Set it to false.")
    return _STORED[dtype.name]


def variable_type(dtype: np.dtype) -> str:
    return "float" if dtype == np.float16 else stored_type(dtype)


def number(value: float, dtype: np.dtype) -> str:
    if dtype.kind != "f":
        whole = int(value)
        return "INT64_MIN" if whole == -(2**63) else f"{whole}u" if whole >= 2**63 else str(whole)
    if not math.isfinite(value):
        return "-" * (math.copysign(1, value) < 0) + ("NAN" if math.isnan(value) else "INFINITY")
    return repr(float(value)) if dtype == np.float64 else f"{np.float32(value)!s}f"


def linear(indices: Sequence[str], strides: Sequence[int], start: int = 0) -> str:
    """start + Σ index · stride, without the terms that are 0."""
    terms = [
        index if stride == 1 else f"{f'({index})' if ' ' in index else index} * {stride}"
        for index, stride in zip(indices, strides, strict=True)
        if stride and index != "0"
    ]
    return " + ".join(terms + [str(start)] * bool(start)) or "0"


def string(content: bytes) -> str:
    """A literal, in lines that the compiler joins. It reads these far faster than a list of numbers."""
    escapes = _ESCAPES[np.frombuffer(content, np.uint8)]
    lines = (escapes[start : start + _BYTES_A_LINE] for start in range(0, len(content) or 1, _BYTES_A_LINE))
    return "\n".join('"' + line.tobytes().translate(None, b"\0").decode() + '"' for line in lines)


def text(value: str) -> str:
    """The initializer of a `char[]` that holds `value` in UTF-8, however long."""
    content = value.encode(errors="backslashreplace")
    if len(content) <= LONGEST_STRING:
        return string(content)
    return "{" + ",\n".join(f"'\\{byte:03o}'" for byte in content + b"\0") + "}"


def label(name: str) -> str:
    """A name for a message or a comment, as a literal of limited length."""
    return text(name if len(name) <= _LONGEST_LABEL else name[:_LONGEST_LABEL] + "...")


def identifiers(names: Iterable[str], prefix: str) -> dict[str, str]:
    """A distinct identifier for each name. The prefix keeps them clear of keywords and macros."""
    found: dict[str, str] = {}
    taken: set[str] = set()
    for name, stem in file_stems(names).items():
        identifier = prefix + stem.replace("-", "_")
        while identifier in taken:
            identifier += "_"
        taken.add(identifier)
        found[name] = identifier
    return found


def symbol_prefix(name: str) -> str:
    prefix = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:64]
    usable = prefix[:1].isalpha() and prefix.lower() != "main"  # main.c is taken
    return prefix if usable else f"model_{prefix}".rstrip("_")
