"""TOML. The standard parser keeps no lines, so a second pass finds them from headers and keys."""

import re
import tomllib
from collections import Counter
from typing import Any

from qforge.config.formats.document import TOO_DEEP, Document, Malformed, odd_space_hint
from qforge.config.tree import Place

# The standard parser takes time quadratic in the length of a dotted key.
_ENDLESS_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){64}""")
_HEADER = re.compile(r"""\s*+(\[\[?)([\w."' -]+)\]""")
_ASSIGNMENT = re.compile(r"""\s*+([\w."' -]+)=""")


def parse(text: str) -> Document:
    if endless := _ENDLESS_KEY.search(text):
        raise Malformed(text.count("\n", 0, endless.start()) + 1, TOO_DEEP)
    try:
        data = tomllib.loads(text)
    except ValueError as error:
        line = re.search(r"at line (\d+)", str(error))
        number = int(line[1]) if line else text.count("\n") + 1
        raise Malformed(number, f"{error}.{odd_space_hint(text)}") from None
    except RecursionError:
        raise Malformed(1, TOO_DEEP) from None
    document = Document(data or None, _find_lines(text))
    _mark(data, document, ())
    return document


def _mark(value: Any, document: Document, place: Place) -> None:
    document.mark(place, document.line_of(place))
    if isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            _mark(item, document, (*place, step))


def _find_lines(text: str) -> dict[Place, int]:
    lines: dict[Place, int] = {}
    tables_in_array: Counter[Place] = Counter()
    table: Place = ()
    for number, line in enumerate(text.split("\n"), 1):
        if header := _HEADER.match(line):
            table = ()
            for name in _names(header[2]):
                if table in tables_in_array:
                    table = (*table, tables_in_array[table] - 1)
                table = (*table, name)
                lines.setdefault(table, number)
            if header[1] == "[[":
                tables_in_array[table] += 1
                table = (*table, tables_in_array[table] - 1)
                lines[table] = number
        elif assignment := _ASSIGNMENT.match(line):
            lines.setdefault((*table, *_names(assignment[1])), number)
    return lines


def _names(dotted: str) -> list[str]:
    return [name.strip(" \"'") for name in dotted.split(".")]
