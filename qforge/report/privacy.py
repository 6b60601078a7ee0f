"""A report is meant to be mailed, so it names files without the folders that they lie in."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_PATH_KEYS = ("input", "dataset", "_dir", "_path")


class PathHider:
    """Takes the paths to hide from the config, since a node's name can look just like a path."""

    def __init__(self, config: dict[str, Any]) -> None:
        paths = [Path(text) for text in _paths_in(config, "")]
        forms = {form for path in paths for form in (path, path.absolute(), Path(os.path.realpath(path)))}
        folders = {str(path.parent) for path in forms if path.is_absolute()} | {
            str(Path.cwd()),
            str(Path.home()),
        }
        spellings = {
            each
            for folder in folders - {os.sep}
            for each in (folder, json.dumps(folder, ensure_ascii=False)[1:-1])
        }
        self._folders = sorted(spellings, key=len, reverse=True)

    def __call__(self, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: self(value) for key, value in data.items()}
        if isinstance(data, list):
            return [self(value) for value in data]
        for folder in self._folders if isinstance(data, str) else ():
            data = data.replace(folder + os.sep, "…" + os.sep)
        return data


def _paths_in(data: Any, key: str) -> Iterator[str]:
    if isinstance(data, dict):
        for name, value in data.items():
            yield from _paths_in(value, str(name))
    elif isinstance(data, list):
        for value in data:
            yield from _paths_in(value, key)
    elif isinstance(data, str) and data and (key.endswith(_PATH_KEYS) or _is_a_file(data)):
        yield data


def _is_a_file(text: str) -> bool:
    return os.path.isabs(text) and os.path.exists(text)  # noqa: PTH110, PTH117  (Path raises on odd text)
