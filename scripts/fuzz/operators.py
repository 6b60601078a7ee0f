"""Ascend operator definitions, as JSON and as workbooks, and debug cases."""

import io
import json
import zipfile
from copy import deepcopy
from functools import cache, partial
from pathlib import Path
from random import Random
from typing import Any

import openpyxl

from qforge.targets.ascend.operators import describe_file
from scripts.fuzz.datasets import zipped
from scripts.fuzz.mutations import as_bytes, change_bytes, change_data, change_text
from scripts.fuzz.trial import Read, Subject

_DEFINITION = {
    "op": "ScaleCustom",
    "input_desc": [
        {"name": "x", "param_type": "required", "type": ["fp16", "fp32"], "format": ["ND", "NCHW"]},
        {"name": "k", "data_type_list": ["int32", "int64"], "format_list": ["ND"]},
    ],
    "output_desc": [{"name": "y", "type": "fp16,fp32"}],
    "attr": [
        {"name": f"a{index}", "param_type": "optional", "type": kind, "default_value": value}
        for index, (kind, value) in enumerate(
            [("float", 0.5), ("list_int", "{1, 2}"), ("string", "s"), ("listListInt", [[1]]), ("bool", True)]
        )
    ],
}
_TENSOR = {"name": "x", "dtype": "half", "param_type": "input", "shape": [2, 8], "data_file": "x.bin"}
_CASE = {
    "op_type": "Add",
    "gen_data": False,
    "kernel_info": {"kernel_source": "k.cpp", "kernel_name": "add", "kernel_includes": [], "block_num": 8},
    "params": [
        _TENSOR,
        [_TENSOR | {"name": "y", "param_type": "output", "format": "NZ"}],
        {"name": "n", "dtype": "uint32", "param_type": "input", "shape": None, "data_value": 8},
        {"name": "f", "dtype": "bf16", "param_type": "input", "data_value": 0.5},
    ],
}
_FIXED_ORDER_CASE = {
    "op_type": "Add",
    "inputs": [_TENSOR | {"param_type": "required"}, {"name": "b", "param_type": "optional", "ignore": True}],
    "outputs": [_TENSOR | {"param_type": "required"}],
    "attrs": [{"name": "a", "dtype": "list_int", "value": [1]}, {"name": "s", "dtype": "float", "value": 1}],
}
_ROWS = [
    ["Op", "Classify", "Name", "Type", "TypeRange", "Required", "Attr_Default_value", "Format"],
    ["Scale", "INPUT", "x", "tensor", "fp16,fp32", True, None, "ND"],
    [None, "OUTPUT", "y", "tensor", None, True, None, "ND"],
    [None, "ATTR", "k", "list_int", None, False, "{1, 2}", None],
]


def _json(samples: list[Any], random: Random, folder: Path) -> Read:
    text = json.dumps(change_data(deepcopy(random.choice(samples)), random))
    return _checking(
        folder / "op.json", as_bytes(change_text(text, random) if random.random() < 0.2 else text)
    )


@cache
def _workbook_parts() -> dict[str, bytes]:
    book = openpyxl.Workbook()
    sheet = book.create_sheet("Op")
    for row in _ROWS:
        sheet.append(row)
    book.save(stream := io.BytesIO())
    with zipfile.ZipFile(stream) as file:
        return {name: file.read(name) for name in file.namelist()}


def _workbook(random: Random, folder: Path) -> Read:
    parts = dict(_workbook_parts())
    name = random.choice([name for name in parts if "sheet2" in name or "Strings" in name or "book" in name])
    pieces = parts[name].decode().split(">")
    at = random.choice([index for index, piece in enumerate(pieces) if '="' in piece or piece[:1] != "<"])
    pieces[at] = change_text(pieces[at], random)
    content = zipped(parts | {name: as_bytes(">".join(pieces))})
    return _checking(folder / "op.xlsx", change_bytes(content, random) if random.random() < 0.1 else content)


def _checking(path: Path, content: bytes) -> Read:
    path.write_bytes(content)
    return partial(describe_file, path)


SUBJECTS: dict[str, Subject] = {
    "definition": partial(_json, [[_DEFINITION]]),
    "case": partial(_json, [_CASE, _FIXED_ORDER_CASE]),
    "workbook": _workbook,
}
