"""Telling apart the JSON files of Ascend's tools, several of which have the same top-level keys."""

from enum import StrEnum

from qforge.core.errors import UserError
from qforge.targets.ascend.operators.json_file import Field


class FileKind(StrEnum):
    DEFINITION = "an operator definition, for `qforge op generate`"
    DEBUG_CASE = "a debug case, for `qforge op debug`"
    SINGLE_OPERATOR = "an ATC single-operator file, for `atc --singleop` (its tensors have a shape)"
    SYSTEM_TEST = "an msopst test case (it has a case_name)"


def kind_of(root: Field) -> FileKind | None:
    if any(root.has(key) for key in ("op_type", "params", "kernel_info")):
        return FileKind.DEBUG_CASE
    operators = [entry for entry in root.items() if isinstance(entry.value, dict)]
    if any(entry.has("case_name") for entry in operators):
        return FileKind.SYSTEM_TEST
    sides = [entry[side] for entry in operators for side in ("input_desc", "output_desc")]
    if any(tensor.has("shape") for side in sides for tensor in side.items()):
        return FileKind.SINGLE_OPERATOR
    if any(entry.has(key) for entry in operators for key in ("op", "input_desc", "output_desc")):
        return FileKind.DEFINITION
    return None


def require_kind(root: Field, wanted: FileKind) -> None:
    found = kind_of(root)
    if found is None:
        raise UserError(f"{root.path} is neither an operator definition (`op`) nor a debug case (`op_type`).")
    if found is not wanted:
        raise UserError(f"{root.path} is {found}. It is not {wanted.partition(',')[0]}.")
