"""The schema seen as a tree of settings, from which readers, flags and the manual are derived."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, is_dataclass
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import pydantic

from qforge.config.enums import TaskName
from qforge.config.schema import BuildConfig, HardwareType, QuantMethod
from qforge.core.errors import did_you_mean, is_near_miss

Place = tuple[str | int, ...]
"""Where a value is in a config: field names and list indices."""

OPEN_NAMES: dict[Place, type[Enum]] = {
    ("target_hardware",): HardwareType,
    ("quant", "calibration_method"): QuantMethod,
    ("eval", "task"): TaskName,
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
    doc: str = ""
    minimum: float | None = None
    maximum: float | None = None
    choices: Sequence[Any] | None = None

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
        settings[field.name] = Setting(kind, value_kind, is_list, is_optional, default, **field.metadata)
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
    if elsewhere := _namesakes(key):
        return f" Did you mean {' or '.join(map(repr, elsewhere))}?"
    siblings = [*_siblings(key), *(() if "." in key else groups)]
    return did_you_mean(key.rpartition(".")[2], siblings) if siblings else did_you_mean(key, dict(walk()))


def is_near_a_setting(place: Place) -> bool:
    """Whether an unknown key looks like a mistyped setting, which it would be unsafe to ignore."""
    key, name = dotted(place), str(place[-1])
    if name.startswith(("_", "#", "$", "/")) or name in ("name", "type"):  # commented out, or a label
        return False
    return bool(_namesakes(key)) or is_near_miss(name, _siblings(dotted((*place[:-1], ""))))


def _siblings(key: str) -> list[str]:
    parent = key.rpartition(".")[0].replace(".sub_configs", "")
    return [other.rpartition(".")[2] for other, _ in walk() if other.rpartition(".")[0] == parent]


def _namesakes(key: str) -> list[str]:
    """The settings of other sections that have its name, or its singular or plural."""
    parent, _, name = key.rpartition(".")
    parts = ((other, *other.rpartition(".")) for other, _ in walk())
    return [
        other for other, where, _, own in parts if where != parent and own.rstrip("s") == name.rstrip("s")
    ]


def dotted(place: Place) -> str:
    return ".".join(part for part in place if isinstance(part, str))


def spell(place: Place) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).removeprefix(".")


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


def from_data(section: Any, data: Mapping[str, Any]) -> Any:
    """The inverse of `to_data`; absent keys get defaults. For a user's data, call `settings_from`."""
    return adapter(section).validate_python(data)


@cache
def adapter(
    kind: Any, minimum: float | None = None, maximum: float | None = None
) -> "pydantic.TypeAdapter[Any]":
    """Pydantic's validator for a section, or for one value."""
    limits = pydantic.Field(ge=minimum, le=maximum, allow_inf_nan=False if kind is float else None)
    return pydantic.TypeAdapter(Annotated[kind, limits])
