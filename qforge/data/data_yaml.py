"""An Ultralytics `data.yaml`: where a dataset's photos are, and its classes. Its `download` is never run."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from qforge.core.errors import UserError
from qforge.core.files import read_limited, text_of
from qforge.data.archive import Archive
from qforge.data.names import listed_names

YAML_SUFFIXES = (".yaml", ".yml")
_LARGEST = 4 << 20
_MOST_TRIED = 4


@dataclass(frozen=True)
class Description:
    class_names: list[str] = field(default_factory=list)
    keypoint_shape: tuple[int, int] | None = None


def description_of(archive: Archive) -> Description:
    """Reads the dataset if it is a YAML file itself, or else a YAML file inside it."""
    if archive.path.suffix.lower() in YAML_SUFFIXES and archive.path.is_file():
        return _description(_load(archive.path), str(archive.path))
    files = [name for name in archive.names if name.lower().endswith(YAML_SUFFIXES)]
    for name in sorted(files, key=lambda name: name.count("/"))[:_MOST_TRIED]:
        if "names" in (text := archive.text(name)):
            return _description(_parse(text, archive.describe(name)), archive.describe(name))
    return Description()


def split_locations(path: Path, splits: Sequence[str]) -> list[Path]:
    """The folders or lists of the first of `splits` that is on this machine."""
    document, folder = _load(path), path.parent
    root = Path(os.path.expanduser(_spelling(document.get("path"))))  # noqa: PTH111 (never raises)
    # The file is often moved along with the data, so the path that it states may be out of date.
    roots = (folder / root, root, folder / root.name, folder / "datasets" / root.name, folder)
    missing = []
    for split in splits:
        value = document.get(split)
        written = list(filter(None, map(_spelling, value if isinstance(value, list) else [value])))
        found = [_located(each, roots) for each in written]
        if found and all(found):
            return list(filter(None, found))
        missing += [
            f"{split}: there is no {roots[0] / each}" for each in written if not _located(each, roots)
        ]
    if missing:
        raise UserError(f"{path}: {missing[0]}. Correct its `path`; nothing is downloaded.")
    raise UserError(f"{path} is not a dataset's description: it has no `val` entry that names the images.")


def _located(written: str, roots: Sequence[Path]) -> Path | None:
    spellings = (written, written.removeprefix("../"))  # Roboflow writes ../valid/images for valid/images
    return next((root / each for each in spellings for root in roots if (root / each).exists()), None)


def _spelling(value: object) -> str:
    return value.strip().replace("\\", "/") if isinstance(value, str) and value not in ("null", "~") else ""


def _load(path: Path) -> dict[str, object]:
    return _parse(text_of(read_limited(path, _LARGEST, "dataset description"), path), str(path))


def _parse(text: str, where: str) -> dict[str, object]:
    """Every value stays text, so that a class called `no` or `007` keeps its name."""
    if len(text) > _LARGEST:
        raise UserError(f"{where} is over {_LARGEST >> 20} MiB, the limit.")
    try:
        document = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{where} is not valid YAML: {error}") from None
    return {key.lower(): value for key, value in document.items()} if isinstance(document, dict) else {}


def _description(document: dict[str, object], where: str) -> Description:
    names = listed_names(document.get("names"))
    if isinstance(document.get("names"), dict | list) and document["names"] and not names:
        raise UserError(f"{where}: `names` must be a list, or be numbered from 0 without gaps.")
    match document.get("kpt_shape"):
        case None | "":
            return Description(names)
        case [str(count), "2" | "3" as size] if count.isdecimal() and len(count) < 6:
            return Description(names, (int(count), int(size)))
    raise UserError(f"{where}: `kpt_shape` must be a number of keypoints and 2 or 3, as in [17, 3].")
