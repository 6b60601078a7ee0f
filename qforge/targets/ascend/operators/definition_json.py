"""The JSON form of operator definitions, as msopgen reads it."""

import json
from pathlib import Path
from typing import Any

from qforge.core import events
from qforge.core.files import write_text
from qforge.targets.ascend.operators.definition import OperatorDefinition, TensorDefinition
from qforge.targets.ascend.operators.definition_rules import (
    AttributeDraft,
    OperatorDraft,
    TensorDraft,
    split_names,
)
from qforge.targets.ascend.operators.json_file import Field


def read_drafts(root: Field) -> list[OperatorDraft]:
    return [_operator(entry) for entry in root.items()]


def write_definition(definition: OperatorDefinition, path: Path) -> None:
    entry = {
        "op": definition.op_type,
        "language": "cpp",
        "input_desc": [_tensor_entry(tensor) for tensor in definition.inputs],
        "output_desc": [_tensor_entry(tensor) for tensor in definition.outputs],
        "attr": [
            {"name": attribute.name, "param_type": attribute.param_type, "type": attribute.type}
            | ({} if attribute.default is None else {"default_value": attribute.default})
            for attribute in definition.attributes
        ],
    }
    write_text(path, json.dumps([entry], indent=4) + "\n")


def _tensor_entry(tensor: TensorDefinition) -> dict[str, Any]:
    return {
        "name": tensor.name,
        "param_type": tensor.param_type,
        "format": tensor.formats,
        "type": tensor.dtypes,
    }


def _operator(entry: Field) -> OperatorDraft:
    entry.warn_of_other_keys(("op", "language", "input_desc", "output_desc", "attr"))
    name = entry["op"].text()
    if not entry.has("output_desc"):
        raise entry["output_desc"].expected("a list of outputs")
    return OperatorDraft(
        entry.where,
        name,
        [_tensor(tensor) for tensor in entry["input_desc"].items()],
        [_tensor(tensor) for tensor in entry["output_desc"].items()],
        [_attribute(attribute) for attribute in entry["attr"].items()],
    )


def _tensor(entry: Field) -> TensorDraft:
    independent = entry.has("data_type_list") and not entry.has("type")
    dtypes = "data_type_list" if independent else "type"
    formats = "format_list" if entry.has("format_list") and not entry.has("format") else "format"
    entry.warn_of_other_keys(("name", "param_type", dtypes, formats))
    if independent:
        events.warn(
            f"{entry.where}: each type of data_type_list is combined with each type of the other tensors. "
            "msopgen would drop this tensor."
        )
    return TensorDraft(
        entry.where,
        entry["name"].text(),
        entry["param_type"].text("required"),
        split_names(",".join(entry[dtypes].texts())),
        split_names(",".join(entry[formats].texts())),
        independent,
    )


def _attribute(entry: Field) -> AttributeDraft:
    entry.warn_of_other_keys(("name", "param_type", "type", "default_value"))
    return AttributeDraft(
        entry.where,
        entry["name"].text(),
        entry["param_type"].text("required"),
        entry["type"].texts(),
        entry["default_value"].value,
    )
