"""A plug-in's own settings, which are checked against its dataclass just as qforge's are."""

from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from typing import Any

from qforge.config.conversion import raise_problems, settings_from
from qforge.config.tree import settings_of
from qforge.core.errors import UserError, did_you_mean


def options_from(plugin_settings: dict[str, Any], name: str, schema: type) -> Any:
    """An instance of `schema`, with the values that `quant.plugin_settings.<name>` gives."""
    if not is_dataclass(schema) or any(f.default is f.default_factory is MISSING for f in fields(schema)):
        raise UserError(f"The Options of {name} must be a dataclass that has a default for every field.")
    place, given, known = (
        ("quant", "plugin_settings", name),
        plugin_settings.get(name, {}),
        settings_of(schema),
    )
    unknown = [key for key in given if key not in known] if isinstance(given, dict) else []
    raise_problems(((*place, key), f"there is no such setting.{did_you_mean(key, known)}") for key in unknown)
    options = settings_from(schema, given, place)
    raise_problems(
        ((*place, key), f"there is no file {path}.") for key, path in files_in(options) if not path.is_file()
    )
    return options


def files_in(options: Any) -> Iterator[tuple[str, Path]]:
    """The options of type `Path`, each under its name."""
    for key, value in vars(options).items() if options else ():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, Path):
                yield key, item
            elif is_dataclass(item):
                yield from ((f"{key}.{inner}", path) for inner, path in files_in(item))
