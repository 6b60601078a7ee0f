"""The Excel form of operator definitions: the sheet `Op`, with a row for each tensor or attribute."""

import io
import itertools
import warnings
import zipfile
from pathlib import Path
from typing import Any

import openpyxl

from qforge.core import events
from qforge.core.errors import UserError, did_you_mean
from qforge.targets.ascend.operators.attribute_values import attribute_value
from qforge.targets.ascend.operators.definition_rules import (
    AttributeDraft,
    OperatorDraft,
    TensorDraft,
    split_names,
)

MAX_UNPACKED_BYTES = 16 << 20
MAX_ROWS = 10_000
_MAX_COLUMNS = 64
_NEEDED_COLUMNS = ("Op", "Classify", "Name", "Type", "Required")
_COLUMNS = (*_NEEDED_COLUMNS, "TypeRange", "Attr_Default_value", "Format", "Doc", "Group")
_CLASSES = ("INPUT", "DYNAMIC_INPUT", "OUTPUT", "DYNAMIC_OUTPUT", "ATTR", "REQUIRED_ATTR")


def read_drafts(path: Path, content: bytes) -> list[OperatorDraft]:
    rows = _rows(path, content)
    header_row, columns = _header(path, rows)
    drafts: list[OperatorDraft] = []
    for number, cells in enumerate(rows[header_row:], header_row + 1):
        row = {name: cells[columns[name]] if name in columns else "" for name in _COLUMNS}
        explains_columns = number == header_row + 1 and not row["Classify"].isascii()
        if explains_columns or not any(row[name] for name in ("Op", "Classify", "Name")):
            continue
        where = f"{path}, row {number}"
        # Op is merged down over an operator's rows, so it reads as empty in all but the first.
        if row["Op"] and not (drafts and _continues(drafts[-1], row)):
            drafts.append(OperatorDraft(where, row["Op"], counts_may_differ=True))
        if not drafts:
            raise UserError(f"{where}: Op is empty, and no row above names an operator.")
        if row["Classify"] or row["Name"]:
            _add_row(drafts[-1], row, where)
    if not drafts:
        raise UserError(f"{path}: the sheet Op has no operator below its header.")
    for draft in drafts:
        _fill_missing_types(draft)
    return drafts


def _rows(path: Path, content: bytes) -> list[list[str]]:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise UserError(f"{path} unpacks to over {MAX_UNPACKED_BYTES >> 20} MiB, the limit.")
            if any(member.compress_type > zipfile.ZIP_DEFLATED for member in archive.infolist()):
                raise zipfile.BadZipFile("it is not compressed as Excel does it")  # so its size has no bound
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it skips
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            sheet = next((sheet for sheet in book.worksheets if sheet.title.strip().lower() == "op"), None)
            if sheet is None:
                raise UserError(f"{path} has no sheet named Op, only {', '.join(book.sheetnames)}.")
            sheet.reset_dimensions()  # some programs save a wrong size
            rows = sheet.iter_rows(max_col=_MAX_COLUMNS, values_only=True)
            kept = [list(map(_text, row)) for row in itertools.islice(rows, MAX_ROWS)]
            if any(any(row) for row in itertools.islice(rows, 1 << 20)):
                raise UserError(f"{path} has over {MAX_ROWS:,} rows, the limit.")
            return kept
    except UserError:
        raise
    except Exception as error:  # a damaged workbook fails in zipfile, zlib, the XML parser or openpyxl
        raise UserError(f"{path} is not a readable .xlsx workbook: {error}") from None


def _text(cell: Any) -> str:
    return "" if cell is None else str(cell).strip()


def _letters(title: str) -> str:
    return "".join(filter(str.isalpha, title.lower()))


def _header(path: Path, rows: list[list[str]]) -> tuple[int, dict[str, int]]:
    """The header's row number, and the position of each column that it has."""
    for number, row in enumerate(rows, 1):
        titles = list(map(_letters, row))
        if "op" in titles and "classify" in titles:
            columns = {name: titles.index(_letters(name)) for name in _COLUMNS if _letters(name) in titles}
            if missing := [name for name in _NEEDED_COLUMNS if name not in columns]:
                raise UserError(f"{path}, row {number}: the header lacks {', '.join(missing)}.")
            for position, title in enumerate(row):
                if title and position not in columns.values():
                    hint = did_you_mean(title, set(_COLUMNS) - set(columns))
                    events.warn(f"{path}, row {number}: the column {title!r} is ignored.{hint}")
            return number, columns
    raise UserError(f"{path}: the sheet Op has no header row ({', '.join(_NEEDED_COLUMNS)}, ...).")


def _continues(draft: OperatorDraft, row: dict[str, str]) -> bool:
    """Whether a row that names its operator belongs to the one above, as when Op is not merged."""
    starts_over = bool(draft.outputs) and any(tensor.name == row["Name"] for tensor in draft.inputs[:1])
    return draft.name == row["Op"] and not (starts_over and row["Classify"].upper().endswith("INPUT"))


def _add_row(draft: OperatorDraft, row: dict[str, str], where: str) -> None:
    role = row["Classify"].upper()
    if role not in _CLASSES:
        raise UserError(f"{where}: Classify must be one of {', '.join(_CLASSES)}, not {row['Classify']!r}.")
    required = attribute_value(row["Required"] or True, "bool", f"{where}: Required")
    param_type = "required" if required or role == "REQUIRED_ATTR" else "optional"
    if role.endswith("ATTR"):
        default = row["Attr_Default_value"] or None
        if default and len(default) > 1 and default[0] == default[-1] == '"' and default.count('"') == 2:
            default = default[1:-1]
        draft.attributes.append(
            AttributeDraft(where, row["Name"], param_type, split_names(row["Type"]), default)
        )
        return
    if row["Type"].lower() not in ("tensor", ""):
        raise UserError(f"{where}: the Type of an input or output is tensor, not {row['Type']!r}.")
    (draft.inputs if role.endswith("INPUT") else draft.outputs).append(
        TensorDraft(
            where,
            row["Name"],
            "dynamic" if role.startswith("DYNAMIC") else param_type,
            split_names(row["TypeRange"]),
            split_names(row["Format"]),
        )
    )


def _fill_missing_types(draft: OperatorDraft) -> None:
    """TypeRange may be left empty."""
    tensors = draft.inputs + draft.outputs
    typed = next((tensor for tensor in tensors if tensor.dtypes), None)
    for tensor in tensors:
        if not tensor.dtypes:
            tensor.dtypes = typed.dtypes if typed else ["float32"]
            events.warn(f"{tensor.where}: TypeRange is empty; taken as {','.join(tensor.dtypes)}.")
