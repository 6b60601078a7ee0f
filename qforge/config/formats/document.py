"""What every parser takes, returns or raises, and the limits that they share."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qforge.config.tree import Place, spell

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000
TOO_DEEP = f"values are nested more than {MAX_DEPTH} deep."


def odd_space_hint(text: str) -> str:
    """Text copied from a web page can have Unicode spaces that look normal, but break YAML and TOML."""
    odd = re.search("[\xa0\u3000]", text)
    line = odd and text.count("\n", 0, odd.start()) + 1
    return f" Line {line} has a no-break or full-width space; type it again." if line else ""


def located(path: Path, line: int) -> str:
    """The "file:line: " that starts a message. Line 0 means that the line is unknown."""
    return f"{path}:{line}: " if line else f"{path}: "


class Malformed(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


class Bare(str):
    """Unquoted YAML. `1.10` is a tensor's name or a number, depending on the setting that it is for."""

    guess: Any
    """What YAML takes it for."""


@dataclass
class Document:
    data: Any = None
    lines: dict[Place, int] = field(default_factory=dict)
    warnings: list[tuple[int, str]] = field(default_factory=list)
    _values: int = 0

    def mark(self, place: Place, line: int) -> None:
        """Notes where a value starts. Every value passes through here, so this is where limits apply."""
        self._values += 1
        if len(place) > MAX_DEPTH:
            raise Malformed(line, TOO_DEEP)
        if self._values > MAX_VALUES:
            raise Malformed(line, f"the file holds more than {MAX_VALUES:,} values.")
        self.lines[place] = line

    def repeated(self, place: Place, line: int) -> None:
        self.warnings.append((line, f"{spell(place)} is set twice; this later value is the one used."))

    def line_of(self, place: Place) -> int:
        """The line of the value, or else of the nearest thing that holds it."""
        while place and place not in self.lines:
            place = place[:-1]
        return self.lines.get(place, 1)
