"""Reading a JSON file so that every complaint names the line and the field."""

import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qforge.config.formats import lenient_json
from qforge.config.formats.document import MAX_BYTES, Document, Malformed
from qforge.config.tree import Place, spell
from qforge.core import events
from qforge.core.errors import UserError, did_you_mean
from qforge.core.files import read_limited, text_of


@dataclass(frozen=True)
class Field:
    """A value and where it stands. A key that is absent is a field whose value is None."""

    path: Path
    document: Document
    place: Place
    value: Any

    @property
    def where(self) -> str:
        line = f"{self.path}:{self.document.line_of(self.place)}"
        return f"{line}: {spell(self.place)}" if self.place else line

    def error(self, message: str) -> UserError:
        return UserError(f"{self.where}: {message}")

    def expected(self, wanted: str) -> UserError:
        found = "nothing" if self.value is None else json.dumps(self.value, ensure_ascii=False)[:60]
        return self.error(f"expected {wanted}, found {found}.")

    def __getitem__(self, key: str) -> "Field":
        if not isinstance(self.value, dict):
            raise self.expected("an object")
        return replace(self, place=(*self.place, key), value=self.value.get(key))

    def has(self, key: str) -> bool:
        return isinstance(self.value, dict) and key in self.value

    def items(self) -> list["Field"]:
        """A list's items. A lone value is a list of one, and nothing is a list of none."""
        if not isinstance(self.value, list):
            return [] if self.value is None else [self]
        return [replace(self, place=(*self.place, i), value=item) for i, item in enumerate(self.value)]

    def text(self, default: str | None = None) -> str:
        if default is not None and self.value in (None, ""):
            return default
        if not isinstance(self.value, str) or not self.value.strip() or not self.value.strip().isprintable():
            raise self.expected("a line of text")
        return self.value.strip()

    def texts(self) -> list[str]:
        return [item.text() for item in self.items() if item.value != ""]

    def flag(self) -> bool:
        if not isinstance(self.value, bool | None):
            raise self.expected("true or false")
        return bool(self.value)

    def warn_of_other_keys(self, known: Collection[str]) -> None:
        for key in self.value if isinstance(self.value, dict) else ():
            if key not in known:
                events.warn(f"{self[key].where}: this key is ignored.{did_you_mean(key, known)}")


def read_operator_file(path: Path) -> bytes:
    return read_limited(path, MAX_BYTES, "operator file")


def parse_json(path: Path, content: bytes) -> Field:
    try:
        document = lenient_json.parse(text_of(content, path))
    except Malformed as error:
        raise UserError(f"{path}:{error.line}: {error}") from None
    if document.data in (None, [], {}):
        raise UserError(f"{path} is empty.")
    for line, message in document.warnings:
        events.warn(f"{path}:{line}: {message}")
    return Field(path, document, (), document.data)
