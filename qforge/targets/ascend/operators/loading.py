"""Opening an operator file, whatever its name says that it is."""

from enum import StrEnum
from pathlib import Path

from qforge.core.errors import UserError
from qforge.targets.ascend.operators import definition_json
from qforge.targets.ascend.operators.case import Case, read_case
from qforge.targets.ascend.operators.definition import OperatorDefinition
from qforge.targets.ascend.operators.definition_rules import finish
from qforge.targets.ascend.operators.json_file import Field, parse_json, read_operator_file

_ZIP, _OLD_OFFICE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


class _Kind(StrEnum):
    """The JSON files of Ascend's tools, several of which have the same top-level keys."""

    DEFINITION = "an operator definition, for `qforge op generate`"
    DEBUG_CASE = "a debug case, for `qforge op debug`"
    SINGLE_OPERATOR = "an ATC single-operator file, for `atc --singleop` (its tensors have a shape)"
    SYSTEM_TEST = "an msopst test case (it has a case_name)"


def load_definitions(path: str | Path) -> list[OperatorDefinition]:
    """The operators that a JSON file or an Excel workbook defines."""
    return _definitions(_open(Path(path)))


def load_case(path: Path) -> Case:
    root = parse_json(path, read_operator_file(path))
    _require_kind(root, _Kind.DEBUG_CASE)
    return read_case(root)


def describe_file(path: Path) -> str:
    """Checks a definition or a debug case, and says what it holds. Runs nothing."""
    opened = _open(path)
    if isinstance(opened, Field) and _kind_of(opened) is _Kind.DEBUG_CASE:
        return read_case(opened).describe()
    return "\n".join(definition.describe() for definition in _definitions(opened))


def _open(path: Path) -> Field | list[OperatorDefinition]:
    content = read_operator_file(path)
    if content.startswith(_OLD_OFFICE):
        raise UserError(f"{path} is an .xls or a password-protected workbook. Save it as a plain .xlsx.")
    if not content.startswith(_ZIP):
        return parse_json(path, content)
    from qforge.targets.ascend.operators import definition_excel  # openpyxl is slow to import

    return finish(definition_excel.read_drafts(path, content))


def _definitions(opened: Field | list[OperatorDefinition]) -> list[OperatorDefinition]:
    if not isinstance(opened, Field):
        return opened
    _require_kind(opened, _Kind.DEFINITION)
    return finish(definition_json.read_drafts(opened))


def _kind_of(root: Field) -> _Kind | None:
    if any(root.has(key) for key in ("op_type", "params", "kernel_info")):
        return _Kind.DEBUG_CASE
    operators = [entry for entry in root.items() if isinstance(entry.value, dict)]
    if any(entry.has("case_name") for entry in operators):
        return _Kind.SYSTEM_TEST
    sides = [entry[side] for entry in operators for side in ("input_desc", "output_desc")]
    if any(tensor.has("shape") for side in sides for tensor in side.items()):
        return _Kind.SINGLE_OPERATOR
    if any(entry.has(key) for entry in operators for key in ("op", "input_desc", "output_desc")):
        return _Kind.DEFINITION
    return None


def _require_kind(root: Field, wanted: _Kind) -> None:
    found = _kind_of(root)
    if found is None:
        raise UserError(f"{root.path} is neither an operator definition (`op`) nor a debug case (`op_type`).")
    if found is not wanted:
        raise UserError(f"{root.path} is {found}. It is not {wanted.partition(',')[0]}.")
