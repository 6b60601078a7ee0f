"""Opening an operator file, whatever its name says that it is."""

from pathlib import Path

from qforge.core.errors import UserError
from qforge.targets.ascend.operators import definition_json
from qforge.targets.ascend.operators.case import read_case
from qforge.targets.ascend.operators.definition import OperatorDefinition
from qforge.targets.ascend.operators.definition_rules import finish
from qforge.targets.ascend.operators.file_kinds import FileKind, kind_of, require_kind
from qforge.targets.ascend.operators.json_file import Field, parse_json, read_operator_file

_ZIP, _OLD_OFFICE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


def load_definitions(path: str | Path) -> list[OperatorDefinition]:
    """The operators that a JSON file or an Excel workbook defines."""
    return _definitions(_open(Path(path)))


def describe_file(path: Path) -> str:
    """Checks a definition or a debug case, and says what it holds. Runs nothing."""
    opened = _open(path)
    if isinstance(opened, Field) and kind_of(opened) is FileKind.DEBUG_CASE:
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
    require_kind(opened, FileKind.DEFINITION)
    return finish(definition_json.read_drafts(opened))
