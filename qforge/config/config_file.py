"""Reads a Pulsar2 config file, in any of its formats, or a gxnpuc one, and returns what it sets."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qforge.config.conversion import Conversion, no_such_setting, raise_problems
from qforge.config.formats import lenient_json, prototxt, toml_text, yaml_text
from qforge.config.formats.document import MAX_BYTES, Document, Malformed, located
from qforge.config.gx_file import as_our_settings, is_gxnpuc_config
from qforge.config.schema import BuildConfig
from qforge.config.tree import Place, is_near_a_setting, spell, to_data
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.files import read_limited, text_of

_PARSERS = {
    **dict.fromkeys((".json", ".jsonc", ".json5"), lenient_json.parse),
    **dict.fromkeys((".yaml", ".yml"), yaml_text.parse),
    ".toml": toml_text.parse,
    **dict.fromkeys((".prototxt", ".pbtxt", ".textproto", ".txtpb"), prototxt.parse),
}
_RUNS_CODE: tuple[Place, ...] = (("plugins",), ("eval", "metric"), ("gx", "compiler"), ("rockchip", "python"))
_MOST_UNKNOWN_KEYS = 100
_STANDARD_INPUT = Path("<stdin>")


@dataclass(frozen=True)
class ConfigFile:
    path: Path
    settings: dict[str, Any]
    """Only what the file sets, already checked value by value."""
    document: Document

    def where(self, place: Place) -> str:
        return located(self.path, self.document.line_of(place))


def read_config_file(path: str | Path) -> ConfigFile:
    """`-` stands for standard input, which holds JSON or YAML."""
    path = _STANDARD_INPUT if str(path) == "-" else Path(path)
    document = _parse(path)
    conversion = Conversion()
    file = ConfigFile(path, _without_blanks(conversion.section(document.data)), document)
    if len(conversion.unknown_keys) > _MOST_UNKNOWN_KEYS:
        raise UserError(f"{path} has more than {_MOST_UNKNOWN_KEYS} unknown keys. Is it a build config?")
    for line, message in document.warnings:
        events.warn(located(path, line) + message)
    for place in conversion.unknown_keys:
        if is_near_a_setting(place):
            conversion.problems.append((place, no_such_setting(place)))
        else:  # it may be the user's own note, or a key from another version of Pulsar2
            events.warn(f"{file.where(place)}{spell(place)} is ignored: there is no such setting.")
    for place in conversion.without_value:
        events.warn(f"{file.where(place)}{spell(place)} has no value, so its default is used.")
    # Configs get downloaded and passed around, so reading one must never run code.
    forbidden = [
        (place, "this runs code, so only the command line, a Hydra config or Python may set it.")
        for place in _RUNS_CODE
        if value_at(file.settings, place) not in (None, value_at(to_data(BuildConfig()), place))
    ]
    raise_problems([*conversion.problems, *forbidden], file.where)
    return file


def value_at(data: Any, place: Place) -> Any:
    """None where there is no such value."""
    try:
        for key in place:
            data = data[key]
    except (LookupError, TypeError):
        return None
    return data


def _read(path: Path) -> bytes:
    if path is not _STANDARD_INPUT:
        return read_limited(path, MAX_BYTES, "config file")
    content = sys.stdin.buffer.read(MAX_BYTES + 1) if sys.stdin else b""
    if len(content) > MAX_BYTES:
        raise UserError(f"The config on standard input is over {MAX_BYTES >> 20} MiB, the limit.")
    return content


def _parse(path: Path) -> Document:
    text = text_of(_read(path), path)
    parse = _PARSERS.get(path.suffix.lower())
    if path is _STANDARD_INPUT:
        parse = lenient_json.parse if text.lstrip().startswith(("{", "//", "/*")) else yaml_text.parse
    try:
        document = (parse or lenient_json.parse)(text)
        if isinstance(document.data, dict) and is_gxnpuc_config(document):
            document = as_our_settings(document)
    except Malformed as error:
        hint = "" if parse else " It was read as JSON; other formats must end in .yaml, .toml or .prototxt."
        raise UserError(f"{located(path, error.line)}{error}{hint}") from None
    if document.data is None:
        raise UserError(f"The config file {path} is empty.")
    if not isinstance(document.data, dict):
        raise UserError(f"{path}:1: a config file holds named settings, not a list or a single value.")
    return document


def _without_blanks(settings: dict[str, Any]) -> dict[str, Any]:
    """To Pulsar2, `"output_name": ""` is the same as leaving it out."""
    return {name: value for name, value in settings.items() if value != ""}
