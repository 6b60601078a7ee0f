"""Turning `key=value` arguments, as people type them, into what Hydra's grammar accepts."""

import re
from enum import Enum

from hydra.core.override_parser.types import Quote, QuotedString

from qforge.config.tree import Setting, nearest_settings, walk
from qforge.core.errors import UserError

GROUPS = ("model", "quant", "target", "experiment", "sweep")
_TEXT_KEYS = ("config", "hydra.sweep.dir", "hydra.run.dir")
_SWEEP_FUNCTION = re.compile(r"(choice|range|interval|glob|sort|shuffle|tag)\(.*\)")
_COMMA_OUTSIDE_INTERPOLATION = re.compile(r",(?![^{]*\})")
_PLAIN_ITEMS = re.compile(r"""[^][{}'"]+""")


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def as_typed(override: str) -> str:
    """The override without the quotes that `for_hydra` adds."""
    left, _, value = override.partition("=")
    setting = dict(walk()).get(left)
    plain = re.fullmatch(r"""'([^'"\\]+)'""", value)
    is_text = setting and setting.kind is str and not setting.is_list
    return f"{left}={plain[1]}" if is_text and plain and plain[1] != "null" else override


def for_hydra(argument: str, *, sweeping: bool, groups: list[str]) -> str:
    """Quotes text values, whose `;`, spaces or Chinese Hydra would reject, and refuses unknown keys."""
    left, equals, value = argument.partition("=")
    key = key_of(argument)
    _require_indices(key)
    if left.startswith("~"):
        return left if key in groups else argument  # Hydra takes only a name as a deleted group's value
    if not equals:
        raise UserError(f"{argument!r} is not of the form key=value.")
    if key in _TEXT_KEYS:
        return f"{key}={_text(value, sweeping and key == 'config')}"
    if key in groups and not value.startswith("{"):
        if not value.isascii():
            raise UserError(f"{argument}: Hydra takes only ASCII names for the options of a group.")
        # Our groups are all in the defaults list, so they need no `+`.
        return f"{key if key in GROUPS else left}={value}"
    if re.match("hydra[./]", key) or "@" in key:
        return argument

    settings = dict(walk())
    name = re.sub(r"\.\d+(?=\.|$)|\[\d+\]", "", key)
    left = re.sub(r"\[(\d+)\]", r".\1", left)
    for mapping, setting in settings.items():
        if setting.kind is dict and name.startswith(f"{mapping}."):  # a mapping that takes any key
            return f"++{left.lstrip('+')}={_text(value, sweeping) if setting.value_kind is str else value}"
    if name not in settings:
        raise UserError(f"{key}: there is no such setting.{nearest_settings(name, [*groups, 'config'])}")
    if settings[name].kind is dict:
        return f"++{left.lstrip('+')}={value}"
    whole_list = settings[name].is_list and not left[-1].isdigit()
    return f"{left}={_value(value, settings[name], whole_list, sweeping)}"


def _require_indices(key: str) -> None:
    settings, parts = dict(walk()), re.sub(r"\[(\d+)\]", r".\1", key).split(".")
    for end in range(1, len(parts)):
        outer = settings.get(".".join(part for part in parts[:end] if not part.isdecimal()))
        if outer and outer.is_list and not (parts[end - 1].isdecimal() or parts[end].isdecimal()):
            entry = ".".join([*parts[:end], "0", *parts[end:]])
            raise UserError(f"{key}: {parts[end - 1]} is a list. Say which entry, as in {entry}.")


def _value(value: str, setting: Setting, whole_list: bool, sweeping: bool) -> str:
    if value == "null" and setting.is_optional:
        return value
    if issubclass(setting.kind, Enum):
        spellings = {member.name.lower(): member.name for member in setting.kind}
        return ",".join(spellings.get(item.lower(), item) for item in value.split(","))
    if not whole_list:
        return _text(value, sweeping) if setting.kind is str else value
    bracketed = value.startswith("[") and value.endswith("]")
    items = value[1:-1] if bracketed else value
    if not _PLAIN_ITEMS.fullmatch(items) or (sweeping and not bracketed):
        return value
    if setting.kind is str:
        items = ",".join(quoted(item.strip()) for item in items.split(","))
    return f"[{items}]"


def _text(value: str, sweeping: bool) -> str:
    already_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    if already_quoted or (sweeping and _SWEEP_FUNCTION.fullmatch(value)):
        return value
    return ",".join(map(quoted, _COMMA_OUTSIDE_INTERPOLATION.split(value) if sweeping else [value]))
