"""Filling in the templates, and writing a set of files all or not at all."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from qforge.core.errors import UserError
from qforge.core.files import replacing
from qforge.core.messages import explaining_os_errors
from qforge.core.templates import templates_in


def cpp_literal(value: Any) -> str:
    match value:
        case bool():
            return str(value).lower()
        case int():
            return "INT64_MIN" if value == -(2**63) else str(value)
        case float():
            return f"{value!r}f" if math.isfinite(value) else f"{'-' * (value < 0)}__builtin_inff()"
        case str():
            # Octal escapes end after three digits, where hexadecimal ones would swallow what follows.
            plain = set(range(32, 127)) - set(b'"\\?')
            return '"' + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in value.encode()) + '"'
    return "{" + ", ".join(map(cpp_literal, value)) + "}"


_ENVIRONMENT = templates_in(Path(__file__).with_name("templates"), cpp=cpp_literal)


def render(template: str, **values: Any) -> str:
    return _ENVIRONMENT.get_template(f"{template}.j2").render(values)


def write_files(folder: Path, files: Mapping[str, str | bytes]) -> None:
    """No file takes its place until all are written."""
    for path in (folder / name for name in files):
        if path.is_dir() or any(parent.exists() and not parent.is_dir() for parent in path.parents):
            raise UserError(f"Cannot write {path}: something else is in the way.")
    with explaining_os_errors(f"Cannot write to {folder}"), ExitStack() as stack:
        for name, content in files.items():
            partial = stack.enter_context(replacing(folder / name))
            partial.write_bytes(content.encode() if isinstance(content, str) else content)
            if name.endswith(".sh"):
                partial.chmod(0o755)
