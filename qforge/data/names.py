"""The names of files and classes, as people and other systems spell them."""

import re
import unicodedata


def member_name(path: str) -> str:
    """One spelling for a path, whichever system wrote it."""
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").split("/")
    return "/".join(part for part in parts if part not in ("", "."))


def natural_order(name: str) -> tuple[str, str]:
    """A sort key that puts `frame_2` before `frame_10`: each number is preceded by its length."""
    return re.sub("0*([0-9]+)", lambda number: f"{len(number[1]):04}{number[1]}", name), name


def words(name: str) -> list[str]:
    """`trainMasks_v2` is `train`, `masks`, `v` and `2`."""
    return re.findall(r"\d+|[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def listed_names(value: object) -> list[str]:
    """Class names from a list, or from a table by class number; empty for anything else."""
    if isinstance(value, dict):
        by_number = {str(key): name for key, name in value.items()}
        value = [by_number.get(str(number)) for number in range(len(value))]
    if isinstance(value, list | tuple) and all(isinstance(name, str | int | float) for name in value):
        return [str(name) for name in value]
    return []
