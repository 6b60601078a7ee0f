"""A finding and its remedy as plain data, spelt for a config file and for the command line."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from qforge.config.overrides import quoted
from qforge.config.schema import LayerConfig
from qforge.config.tree import to_data

LAYER_CONFIGS = "quant.layer_configs"
_READ_AS_TEXT = re.compile(r"(?!(true|false|null|inf|nan)$)[a-z_/][\w/.]*", re.ASCII | re.IGNORECASE)
"""Text that Hydra takes without quotes, which would be hard to read inside the shell's quotes."""


@dataclass(frozen=True)
class Diagnosis:
    kind: str
    message: str
    settings: dict[str, Any] = field(default_factory=dict)
    """By dotted key. The entries of `LAYER_CONFIGS` go after the user's own."""


def as_data(diagnoses: Iterable[Diagnosis], own_layers: Iterable[LayerConfig]) -> list[dict[str, Any]]:
    """An override replaces a whole list, so each repeats the user's entries and those advised before it."""
    layers = entries_as_data(own_layers)
    found = []
    for diagnosis in diagnoses:
        layers += diagnosis.settings.get(LAYER_CONFIGS, [])
        overrides = [
            f"{key}={_override(layers if key == LAYER_CONFIGS else value)}"
            for key, value in diagnosis.settings.items()
        ]
        found.append(
            {
                "kind": diagnosis.kind,
                "message": diagnosis.message,
                "config": _file_lines(diagnosis.settings),
                "overrides": overrides,
            }
        )
    return found


def entries_as_data(entries: Iterable[LayerConfig]) -> list[dict[str, Any]]:
    """Only the fields that are set."""
    return [{key: value for key, value in to_data(entry).items() if value} for entry in entries]


def _file_lines(settings: dict[str, Any]) -> list[str]:
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    return [json.dumps({section: value}, ensure_ascii=False)[1:-1] for section, value in tree.items()]


def _override(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_override(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_override, value)) + "]"
    if not isinstance(value, str):
        return json.dumps(value)
    return value if _READ_AS_TEXT.fullmatch(value) else quoted(value.replace("${", r"\${"))
