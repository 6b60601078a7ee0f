"""A text file with a row for each sample: its name and its class, in either order, among other columns."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass

from qforge.core import events
from qforge.core.errors import UserError
from qforge.data.members import relative_names
from qforge.data.names import member_name, words

_DELIMITERS = "\t,;|，；"
_PADDING = f" :\"'\u3000\u00a0{_DELIMITERS}"
_TOKEN = re.compile(f"[^{_PADDING}]+")
_LONGEST_ROW, _MOST_TOKENS = 4096, 24
# Not 1.000 or 1.500, where the point may be a thousands mark.
_WHOLE_NUMBER = re.compile(r"\+?([0-9]{1,9})(?:\.00?)?")
_OTHER_COLUMNS = re.compile(rf"[0-9\s]+|.*[{_DELIMITERS}][\s\"']*")
_HEADINGS = ("label", "labels", "class", "classes", "target", "category", "cls", "gt", "y", "标签", "类别")


@dataclass(frozen=True)
class _Row:
    number: int
    text: str
    member: str
    cells: list[str]
    """The name's own cell is empty."""


def read_label_table(
    content: str, where: str, members: Sequence[str], class_names: Sequence[str]
) -> dict[str, int]:
    """Each member's class. Empty if the file holds something else, such as captions, or a plain list."""
    rows, heading, strays = _rows(content, Spellings(members))
    if unreadable := next((stray for stray in strays if "\ufffd" in stray), None):
        raise UserError(f"{where}, {unreadable}: this is not readable text. Save the file as UTF-8.")
    labels = _label_column(rows, heading, class_names, where)
    if 2 * labels.count(None) > len(labels) or not labels:
        if any(heading or len(row.cells) > 1 for row in rows):
            events.warn(f"{where} is not used: rows such as {rows[0].text[:80]!r} give no class number.")
        elif not rows and strays:
            events.warn(f"{where} is not used: rows such as {strays[0]} name no sample.")
        return {}
    found: dict[str, int] = {}
    for row, label in zip(rows, labels, strict=True):
        line = f"{where}, line {row.number}"
        if label is None:
            raise UserError(f"{line}: expected a file's name and its class number, not {row.text[:80]!r}.")
        if found.setdefault(row.member, label) != label:
            raise UserError(f"{line}: {row.member} has the label {found[row.member]} on an earlier line.")
    if strays:
        events.warn(f"{where}: {len(strays)} rows name no sample, such as {strays[0]}.")
    return found


def _rows(content: str, spellings: "Spellings") -> tuple[list[_Row], list[str], list[str]]:
    """The rows that name a sample, the cells of the heading above them, and the other rows."""
    rows: list[_Row] = []
    heading: list[str] = []
    strays: list[str] = []
    for number, line in enumerate(content.splitlines(), start=1):
        text = re.split(r"\s#\s", line[:_LONGEST_ROW])[0].strip(_PADDING)
        if not text or text.startswith("#"):
            continue
        if found := _find_name(text, spellings):
            member, start, end = found
            delimited = bool(re.search(f"[{_DELIMITERS}]", text[:start] + text[end:]))
            cells = [*_cells(text[:start], delimited), "", *_cells(text[end:], delimited)]
            rows.append(_Row(number, text, member, cells))
        elif rows or any(map(_WHOLE_NUMBER.fullmatch, _TOKEN.findall(text)[-1:])):
            strays.append(f"line {number}, {text[:80]!r}")
        else:
            heading = _cells(text, bool(re.search(f"[{_DELIMITERS}]", text)))
    return rows, heading, strays


def _cells(text: str, delimited: bool) -> list[str]:
    parts = re.split(f"[{_DELIMITERS}]", text) if delimited else _TOKEN.findall(text)
    return [cell for part in parts if (cell := part.strip(_PADDING))]


def _find_name(text: str, spellings: "Spellings") -> tuple[str, int, int] | None:
    """A name may hold spaces. One without its ending must come first or last, as it may look like a label."""
    tokens = list(_TOKEN.finditer(text))[:_MOST_TOKENS]
    endings = [token for token in tokens if re.search(r"\.[^\W\d]\w*$", token[0])]
    spans = [
        (first.start(), last.end()) for last in endings for first in tokens if first.start() < last.end()
    ]
    if not endings and len(tokens) > 1:
        spans = [(0, last.end()) for last in reversed(tokens[:-1])]
        if not _WHOLE_NUMBER.fullmatch(text[tokens[1].start() :]):
            spans.append((tokens[1].start(), len(text)))
    best = None
    for start, end in spans:
        member = spellings.find(text[start:end])
        # A name's leading folders do not count, so `3 val/a.jpg` is found with and without its label.
        if member and (best is None or (member == best[0] and _OTHER_COLUMNS.fullmatch(text[:start]))):
            best = member, start, end
    return best


def _label_column(
    rows: list[_Row], heading: list[str], class_names: Sequence[str], where: str
) -> list[int | None]:
    known = {tuple(words(name)): index for index, name in enumerate(class_names)}
    numbers = [[int(at[1]) for cell in row.cells if (at := _WHOLE_NUMBER.fullmatch(cell))] for row in rows]

    def label_in(cells: list[str]) -> int | None:
        number = _WHOLE_NUMBER.fullmatch(cells[0]) if len(cells) == 1 else None
        return int(number[1]) if number else known.get(tuple(words(" ".join(cells))))

    # Counted from the end, since an index column may have no title.
    for column, title in enumerate(heading, start=-len(heading)):
        if set(words(title)) & set(_HEADINGS):
            labels = [
                label_in(row.cells[column:][:1]) if len(row.cells) >= len(heading) else None for row in rows
            ]
            if 2 * labels.count(None) < len(labels):
                return labels
    if len(rows) > 1 and all(len(row.cells) > 2 and row.cells[0].isdigit() for row in rows):
        firsts = [found[0] for found in numbers if found]
        if firsts in (list(range(len(rows))), list(range(1, len(rows) + 1))):  # the rows are numbered
            numbers = [found[1:] for found in numbers]
    for row, found in zip(rows, numbers, strict=True):
        # If most rows have more than three numbers, they are boxes and not classes.
        if len(set(found)) > 1 and 2 * sum(len(each) > 3 for each in numbers) <= len(rows):
            raise UserError(
                f"{where}, line {row.number}: {row.text[:80]!r} has several numbers that could be its class. "
                "Keep one, or add a heading that calls its column `label`."
            )
        if len(set(found)) > 1:
            return [None] * len(rows)
    return [
        found[0] if found else label_in([cell for cell in row.cells if cell and not cell.isdigit()] or [""])
        for row, found in zip(rows, numbers, strict=True)
    ]


class Spellings:
    """Finds the member that a name means, whatever its case, ending and leading folders."""

    def __init__(self, members: Sequence[str]) -> None:
        self._relative = dict(zip(members, relative_names(members), strict=True))
        self._meanings: dict[str, set[str]] = {}
        for name in members:
            for tail in (*_tails(name), *_tails(posixpath.splitext(name)[0])):
                self._meanings.setdefault(tail, set()).add(name)

    def find(self, written: str) -> str | None:
        path = member_name(written)
        if path in self._relative:
            return path
        for dropped, tail in enumerate(_tails(path)):
            if len(meanings := self._meanings.get(tail, set())) == 1:
                (name,) = meanings
                # /home/me/val/cat/1.jpg is cat/1.jpg, but dog/1.jpg is not.
                if not dropped or tail.count("/") >= self._relative[name].count("/"):
                    return name
        return None


def _tails(path: str) -> list[str]:
    parts = path.casefold().split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
