"""Declaring a setting once: its default, its meaning and its valid values."""

import copy
from collections.abc import Sequence
from dataclasses import field
from typing import Any


def setting(
    default: Any,
    doc: str,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    choices: Sequence[Any] | None = None,
) -> Any:
    """A dataclass field from which validation, the flags' help and the manual are all derived."""
    metadata = {"doc": doc, "minimum": minimum, "maximum": maximum, "choices": choices}
    if type(default).__hash__ is None:
        return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def changed_fields(section: object) -> dict[str, Any]:
    """Those of a section's settings that are not at their defaults."""
    defaults = vars(type(section)())
    return {name: value for name, value in vars(section).items() if value != defaults[name]}
