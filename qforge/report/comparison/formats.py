"""A comparison as Markdown, as CSV and as a page. In each, a user's text stays text."""

import base64
import csv
import io
import os
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from rich.cells import cell_len

from qforge.core.files import spreadsheet_text
from qforge.report.comparison.pareto import Pareto
from qforge.report.comparison.table import Table
from qforge.report.comparison.trials import Trial
from qforge.report.figures import describe
from qforge.report.rendering import render

# An underscore inside a word is not markup.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def as_markdown(table: Table, figures: Sequence[str]) -> str:
    """Aligned, so that it reads in a terminal too. A column that would say nothing is left out."""
    rows = table.rows
    columns = [([key, *(row.short_settings[key] for row in rows)], False) for key in table.settings]
    if any(len(row.seeds) > 1 for row in rows):
        columns.append((["Seeds", *(str(len(row.seeds)) for row in rows)], True))
    columns += [([describe(name).title, *(row.shown(name) for row in rows)], True) for name in figures]
    if any(row.status for row in rows):
        columns.append((["Not counted", *(row.status for row in rows)], False))
    lines = zip(*(_markdown_column(cells, is_number) for cells, is_number in columns), strict=True)
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def as_csv(table: Table) -> str:
    """Every figure, unrounded. The byte-order mark makes Excel read it as UTF-8."""
    figures = [name + part for name in table.figures for part in ("", "_std")]
    lines: list[list[str | float | None]] = [[*table.settings, "seeds", *figures, "not_counted", "folders"]]
    for row in table.rows:
        numbers = (number for name in table.figures for number in row.spread(name) or (None, None))
        folders = " ".join(str(trial.folder) for trial in row.trials)
        lines.append([*row.settings.values(), len(row.seeds), *numbers, row.status, folders])
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_csv_cell, line) for line in lines)
    return "\ufeff" + text.getvalue()


def as_page(table: Table, figures: Sequence[str], pareto: Pareto | None, folder: Path) -> str:
    """Its links to the builds' reports are relative to `folder`."""

    def report_of(trial: Trial) -> str:
        report = trial.folder / "report.html"
        if trial.state != "finished" or not report.is_file():
            return ""
        return quote(os.fsencode(Path(os.path.relpath(report.resolve(), folder.resolve())).as_posix()))

    return render(
        "compare.html",
        table=table,
        figures=figures,
        pareto=pareto,
        on_front={point.row.number for point in pareto.front} if pareto else set(),
        labels=pareto.labels if pareto else {},
        troubled=[trial for trial in table.trials if trial.state != "finished"],
        csv=base64.b64encode(as_csv(table).encode()).decode(),
        describe=describe,
        report_of=report_of,
    )


def printable(text: str) -> str:
    """On one line, and with nothing that a terminal would obey or that UTF-8 cannot hold."""
    return "".join(c if c.isprintable() else " " if c.isspace() else ascii(c)[1:-1] for c in text)


def _markdown_column(cells: list[str], is_number: bool) -> list[str]:
    cells = [_MARKUP.sub(r"\\\g<0>", printable(cell)) for cell in cells]
    width = max(3, *map(cell_len, cells))
    gaps = [" " * (width - cell_len(cell)) for cell in cells]
    header, *body = (gap + cell if is_number else cell + gap for cell, gap in zip(cells, gaps, strict=True))
    return [header, "-" * (width - 1) + (":" if is_number else "-"), *body]


def _csv_cell(cell: str | float | None) -> str | float | None:
    if not isinstance(cell, str) or re.fullmatch(r"-\d+(\.\d+)?", cell, re.ASCII):
        return cell
    return spreadsheet_text(printable(cell))
