"""The schema seen as a tree of settings, from which readers, flags and the manual are derived."""

from collections.abc import Iterator, Sequence
from dataclasses import MISSING, dataclass, fields, is_dataclass
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from qforge.config.schema import BuildConfig, HardwareType, QuantMethod
from qforge.core.errors import did_you_mean

Place = tuple[str | int, ...]
"""Where a value is in a config: field names and list indices."""

OPEN_NAMES: dict[Place, type[Enum]] = {
    ("target_hardware",): HardwareType,
    ("quant", "calibration_method"): QuantMethod,
}
"""Text settings that plug-ins may add values to, with the values that are built in."""


@dataclass(frozen=True)
class Setting:
    kind: Any
    """The type of the value; for a list, of one item; `dict` for a mapping with free keys."""
    value_kind: Any
    """For a mapping with free keys, the type of its values."""
    is_list: bool
    is_optional: bool
    default: Any
    doc: str
    minimum: float | None
    maximum: float | None
    choices: Sequence[Any] | None

    @property
    def is_section(self) -> bool:
        return is_dataclass(self.kind)

    @property
    def allowed(self) -> list[Any]:
        """The values to choose from; empty if any will do."""
        if self.choices:
            return list(self.choices)
        return [member.value for member in self.kind] if issubclass(self.kind, Enum) else []


@cache
def settings_of(section: Any) -> dict[str, Setting]:
    hints = get_type_hints(section)
    settings = {}
    for field in fields(section):
        kind, value_kind = hints[field.name], None
        is_optional = isinstance(kind, UnionType)
        if is_optional:
            (kind,) = set(get_args(kind)) - {NoneType}
        is_list = get_origin(kind) is list
        if is_list:
            (kind,) = get_args(kind)
        elif get_origin(kind) is dict:
            kind, value_kind = dict, get_args(kind)[1]
        default = field.default if field.default_factory is MISSING else field.default_factory()
        about: dict[str, Any] = {
            "doc": "",
            "minimum": None,
            "maximum": None,
            "choices": None,
            **field.metadata,
        }
        settings[field.name] = Setting(kind, value_kind, is_list, is_optional, default, **about)
    return settings


def walk(section: Any = BuildConfig, *, into_lists: bool = True) -> Iterator[tuple[str, Setting]]:
    """Every setting under its dotted name, each section before what it holds."""
    for name, setting in settings_of(section).items():
        yield name, setting
        if setting.is_section and setting.kind is not section and (into_lists or not setting.is_list):
            for inner_name, inner in walk(setting.kind, into_lists=into_lists):
                yield f"{name}.{inner_name}", inner


def nearest_settings(key: str, groups: Sequence[str] = ()) -> str:
    """A hint for an unknown dotted key, which may be misspelt or in the wrong section."""
    known = dict(walk())
    parent, _, name = key.rpartition(".")
    elsewhere = [other for other in known if other.rpartition(".")[2] == name and other != key]
    if elsewhere:
        return f" Did you mean {' or '.join(map(repr, elsewhere))}?"
    siblings = [other.rpartition(".")[2] for other in known if other.rpartition(".")[0] == parent]
    siblings += [] if parent else groups
    return did_you_mean(name, siblings) if siblings else did_you_mean(key, known)


def spell(place: Place) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place).removeprefix(".")


def to_data(value: Any) -> Any:
    """A config, or a part of one, as the dicts, lists and scalars that JSON and YAML can hold."""
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: to_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_data(item) for item in value]
    if hasattr(value, "tolist"):  # NumPy arrays and scalars
        return value.tolist()
    return value.value if isinstance(value, Enum) else value


def from_data(section: Any, data: dict[str, Any]) -> Any:
    """The inverse of `to_data`, for data that has been through `Conversion`. Absent keys get defaults."""
    values = {}
    for name, value in data.items():
        setting = settings_of(section)[name]
        if setting.is_list and value is not None:
            values[name] = [_typed(setting, item) for item in value]
        else:
            values[name] = _typed(setting, value)
    return section(**values)


def _typed(setting: Setting, value: Any) -> Any:
    if setting.is_section:
        return from_data(setting.kind, value)
    return setting.kind(value) if value is not None and issubclass(setting.kind, Enum) else value
