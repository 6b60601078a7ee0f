"""Checks plain dicts and lists against the schema, whichever format they came from.

Pydantic checks each value. We walk the sections ourselves, in order to accept Pulsar2's spellings and to keep
only the keys that were set.
"""

import os
import re
import reprlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import pydantic

from qforge.config.formats.document import Bare
from qforge.config.schema import BuildConfig
from qforge.config.tree import (
    Place,
    Setting,
    adapter,
    dotted,
    from_data,
    nearest_settings,
    settings_of,
    spell,
)
from qforge.core.errors import UserError, did_you_mean

Problem = tuple[Place, str]

_MOST_PROBLEMS_SHOWN = 10
_PROTO_UNSET = ("DefaultDataType", "DefaultLayout")
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", dict: "names with values"}
_SWALLOWED_BACKSLASH = re.compile(r"\S[\a\b\t\n\v\f\r]+\S")  # as in "C:\new\test.onnx"
_UNREADABLE = re.compile("[\0\ufffd]")


def raise_problems(problems: Iterable[Problem], where: Callable[[Place], str] = lambda place: "") -> None:
    """Raises one error that lists the problems, if there are any. `where` gives a file and line."""
    lines = [f"{where(place)}{spell(place)}: {message}" for place, message in problems]
    if len(lines) > _MOST_PROBLEMS_SHOWN:
        lines[_MOST_PROBLEMS_SHOWN:] = [f"... and {len(lines) - _MOST_PROBLEMS_SHOWN} more."]
    if lines:
        raise UserError("\n".join(lines))


def no_such_setting(place: Place) -> str:
    return f"there is no such setting.{nearest_settings(dotted(place))}"


def settings_from(section: Any, data: Any, place: Place = ()) -> Any:
    """The dataclass `section` with the values in `data`. Messages name its fields as being under `place`."""
    conversion = Conversion()
    converted = conversion.section(data, section, place)
    unknown = [(at, no_such_setting(at)) for at in conversion.unknown_keys]
    raise_problems(
        conversion.problems + unknown + [(at, "needs a value.") for at in conversion.without_value]
    )
    return from_data(section, converted)


@dataclass
class Conversion:
    """Gives each value its setting's type and spelling, and collects all that is wrong."""

    problems: list[Problem] = field(default_factory=list)
    unknown_keys: list[Place] = field(default_factory=list)
    without_value: list[Place] = field(default_factory=list)

    def section(self, data: Any, kind: Any = BuildConfig, place: Place = ()) -> dict[str, Any]:
        if not isinstance(data, dict):
            self.problems.append((place, f"expected a group of settings, not {_shown(data)}."))
            return {}
        settings = settings_of(kind)
        converted = {}
        for key, value in data.items():
            name = _snake_case(str(key))
            if name not in settings:
                self.unknown_keys.append((*place, str(key)))
            elif value is None or value in _PROTO_UNSET:
                if not settings[name].is_optional:
                    self.without_value.append((*place, name))
            else:
                converted[name] = self._setting(value, settings[name], (*place, name))
        return converted

    def _setting(self, value: Any, setting: Setting, place: Place) -> Any:
        if not setting.is_list:
            return self._item(value, setting, place)
        # Pulsar2 accepts a single item in place of a list.
        items = value if isinstance(value, list) else [value]
        return [self._item(item, setting, (*place, index)) for index, item in enumerate(items)]

    def _item(self, value: Any, setting: Setting, place: Place) -> Any:
        if setting.is_section:
            return self.section(value, setting.kind, place)
        try:
            return _value(value, setting)
        except ValueError as error:
            self.problems.append((place, str(error)))
            return None


def _snake_case(key: str) -> str:
    """Protobuf's JSON also spells `input_configs` as `inputConfigs`."""
    return re.sub("(?<=[a-z])[A-Z]", lambda capital: f"_{capital[0].lower()}", key)


def _shown(value: Any) -> str:
    return reprlib.repr(str(value) if isinstance(value, str) else value)


def _value(value: Any, setting: Setting) -> Any:
    if setting.kind is Any:
        return _untyped(value)
    value = _validated(value, setting) if setting.kind in _KINDS else _text(value)
    if setting.kind is dict:
        convert = _text if setting.value_kind is str else _untyped
        return {str(key): convert(item) for key, item in value.items()}
    return _choice(value, setting.allowed) if setting.allowed else value


def _validated(value: Any, setting: Setting) -> Any:
    """Rewords pydantic's errors, whose "Input should" would be confused with the setting `input`."""
    problem = None
    if setting.kind is bool or not isinstance(value, bool):  # pydantic takes `true` for 1
        try:
            return adapter(setting.kind, setting.minimum, setting.maximum).validate_python(value)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]["type"]
    limits = {"greater_than_equal": f"least {setting.minimum}", "less_than_equal": f"most {setting.maximum}"}
    if problem in limits:
        raise ValueError(f"must be at {limits[problem]}, not {value}.")
    raise ValueError(f"expected {_KINDS[setting.kind]}, not {_shown(value)}.")


def _untyped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _untyped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_untyped(item) for item in value]
    return value.guess if isinstance(value, Bare) else value


def _text(value: Any) -> str:
    """Whole numbers are accepted too, since a tensor's name may be one."""
    if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike):
        raise ValueError(f"expected text, not {_shown(value)}.")
    if _UNREADABLE.search(str(value)):
        raise ValueError(f"{_shown(value)} is not readable text. Save the file as UTF-8.")
    if _SWALLOWED_BACKSLASH.search(str(value)):
        raise ValueError(f"{_shown(value)} holds a control character. In a path, write / for each backslash.")
    return str(value)


def _choice(value: Any, allowed: list[Any]) -> Any:
    for choice in allowed:
        if str(choice).lower() == str(value).strip().lower():
            return choice
    raise ValueError(not_one_of(str(value), [str(choice) for choice in allowed if choice != ""]))


def not_one_of(value: str, names: list[str]) -> str:
    return f"{_shown(value)} is not one of {', '.join(names)}.{did_you_mean(value, names)}"
