"""Turns a file, overrides or flags into a checked `BuildConfig`."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from qforge.config.config_file import read_config_file
from qforge.config.conversion import Conversion, raise_problems
from qforge.config.methods import with_default_method
from qforge.config.schema import BuildConfig
from qforge.config.validation import finish


def load_config(
    path: str | Path | None = None, overrides: Sequence[str] = (), *, config_dir: str | Path | None = None
) -> BuildConfig:
    """The config that `qforge config=PATH OVERRIDES...` would build.

    `path` is a Pulsar2 config file. `overrides` are as on the command line, such as
    `["quant=adaround", "quant.weight_bits=4"]`, and may come first if there is no file.
    `config_dir` holds groups of your own. With no model and no file, this is the demo's config.
    """
    from qforge.config.composition import composing  # Hydra is slow to import

    if isinstance(path, list | tuple):
        path, overrides = None, [*path, *overrides]
    arguments = [overrides] if isinstance(overrides, str) else list(overrides)
    with composing(arguments, file=path, config_dir=config_dir) as composer:
        return composer.single_run()


def load_with_flags(
    path: str | Path | None, flags: Mapping[str, Any], *, find_files: bool = True
) -> BuildConfig:
    """As in Pulsar2, `flags` (by dotted name) override the file.

    Without `find_files`, no path but that of the file itself is looked at.
    """
    file = None if path is None else read_config_file(path)
    typed: dict[str, Any] = {}
    for key, value in flags.items():
        _section_for(key, typed)[key.rpartition(".")[2]] = value
    conversion = Conversion()
    typed = conversion.section(typed)
    raise_problems(conversion.problems, lambda place: "--")
    if "source" in typed.get("model", {}):
        typed.setdefault("input", "")
    elif "input" in typed:
        typed.setdefault("model", {})["source"] = ""
    settings = with_default_method(_merged(file.settings if file else {}, typed))
    return finish(settings, file, find_files=find_files)


def _section_for(key: str, data: dict[str, Any]) -> dict[str, Any]:
    for name in key.split(".")[:-1]:
        data = data.setdefault(name, {})
    return data


def _merged(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    merged = deepcopy(base)
    for name, value in top.items():
        merged[name] = _merged(merged.get(name, {}), value) if isinstance(value, dict) else value
    return merged
