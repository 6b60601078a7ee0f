"""An attribute's value, from the many ways in which people write one."""

import math
import re
from typing import Any

from qforge.config.formats import lenient_json
from qforge.config.formats.document import Malformed
from qforge.core.errors import UserError
from qforge.targets.ascend.operators.vocabulary import DTYPE_SPELLINGS

_LARGEST_FLOAT = 3.4028235e38
_AS_JSON = str.maketrans("{}()，、", "[][],,")


def attribute_value(written: Any, kind: str, where: str) -> Any:
    """`written` as a Python value of the attribute type `kind`."""
    try:
        return _convert(written, kind)
    except (ValueError, OverflowError, Malformed):
        raise UserError(f"{where}: {repr(written)[:60]} is not a value of type {kind}.") from None


def _convert(value: Any, kind: str) -> Any:
    if kind.startswith("list_"):
        return [_convert(item, kind.removeprefix("list_")) for item in _as_list(value, kind)]
    if isinstance(value, list | dict | None):
        raise ValueError
    text = str(value).strip()
    match kind:
        case "string" if "\ufffd" not in text:  # which marks bytes that were not UTF-8
            return str(value).encode().decode()  # a lone surrogate cannot be written to a file
        case "bool" if text.lower() in ("true", "1", "false", "0"):
            return text.lower() in ("true", "1")
        case "int" if -(2**63) <= (number := _whole_number(text)) < 2**63:
            return number
        case "float" if math.isinf(float(text)) or abs(float(text)) <= _LARGEST_FLOAT:
            return float(text)
        case "type" if len(dtypes := DTYPE_SPELLINGS.get(text.lower().removeprefix("dt_"), ())) == 1:
            return dtypes[0]
    raise ValueError


def _whole_number(text: str) -> int:
    return int(re.sub(r"\.0*$", "", text))


def _as_list(value: Any, kind: str) -> list[Any]:
    """Text may have C++'s braces, JSON's brackets or neither."""
    if isinstance(value, str):
        text = value.strip()
        if kind in ("list_string", "list_type"):
            words = re.findall(r'"([^"]*)"|([^\s,，\[\]{}"]+)', text)
            return [quoted or bare for quoted, bare in words]
        text = text.translate(_AS_JSON).lower()
        value = lenient_json.parse(text if text.startswith("[") else f"[{text}]").data
    if value == {}:
        return []
    return value if isinstance(value, list) else [value]
