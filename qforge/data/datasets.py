"""What a dataset's path may be: an archive or a folder, one file of arrays, or a file that names others."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.files import read_limited, text_of
from qforge.data.archive import MAX_MEMBER_BYTES, Archive, Files, files_in, local_path, naming, open_archive
from qforge.data.data_yaml import YAML_SUFFIXES, split_locations
from qforge.data.members import EVALUATION_SPLITS, SAMPLE_SUFFIXES
from qforge.data.names import member_name

LIST_SUFFIXES = (".txt", ".csv", ".tsv")
_SUFFIX = "|".join(map(re.escape, SAMPLE_SUFFIXES))
_PATH = re.compile(rf"[^,;\t\"]*?(?:{_SUFFIX})(?![^\s,;\"])", re.IGNORECASE)
_LONGEST_ROW = 1024


def open_dataset(location: str, splits: Sequence[str]) -> Archive:
    """`splits` are the parts of a `data.yaml` to prefer."""
    path = local_path(location)
    suffix = path.suffix.lower()
    with naming(str(path)):
        if path.is_file() and suffix in LIST_SUFFIXES:
            return Files(path, by_full_name([*listed_files(path), path]))
        if path.is_file() and suffix in YAML_SUFFIXES:
            places = split_locations(path, (*splits, *EVALUATION_SPLITS))
            files = [
                file for at in places for file in (files_in(at).values() if at.is_dir() else listed_files(at))
            ]
            return Files(path, by_full_name(files) if files else {})
        if path.is_file() and suffix == ".json":
            return Files(path, by_full_name([*_coco_images(path), path]))
        if path.is_file() and suffix in SAMPLE_SUFFIXES and suffix != ".npz":  # an .npz is a zip file
            return Files(path, {path.name: path})
    return open_archive(location)


def by_full_name(files: list[Path]) -> dict[str, Path]:
    """Names each file by its path below the folder that all of them share."""
    full = [Path(os.path.abspath(file)) for file in files]  # noqa: PTH100 (links must stay as they are)
    shared = os.path.commonpath([file.parent for file in full])
    return {member_name(file.relative_to(shared).as_posix()): file for file in full}


def listed_files(path: Path) -> list[Path]:
    """A row's path starts at the list's folder, at the images' folder beside it, or at the current one."""
    rows = list(_listed(path))
    if not rows:
        raise UserError(f"{path} names no images and no .npy, .npz or .bin files.")
    folder = path.parent
    bases = (folder, folder / path.stem, folder / "images", folder / "images" / path.stem, Path())
    base = next((base for base in bases if _located(rows[0][1], base)), folder)
    files = []
    for number, written in rows:
        if (file := _located(written, base)) is None:
            advice = " Save the list as UTF-8." * ("\ufffd" in written)
            raise UserError(f"{path}, line {number}: there is no file {base / written}.{advice}")
        files.append(file)
    return files


def coco_document(text: str, where: str) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} is not valid JSON: {error}.") from None
    if not isinstance(document, dict) or not isinstance(document.get("images"), list):
        raise UserError(f"{where} is not in COCO's format: it has no list of `images`.")
    return document


def _coco_images(path: Path) -> list[Path]:
    """The listed images that exist here. annotations/instances_val2017.json has them in val2017/."""
    document = coco_document(text_of(read_limited(path, MAX_MEMBER_BYTES, "dataset"), path), str(path))
    names = [
        str(image.get("file_name")).replace("\\", "/")
        for image in document["images"]
        if isinstance(image, dict)
    ]
    folder, split = path.absolute().parent, path.stem.rpartition("_")[2]
    for base in (
        above / below
        for above in (folder, folder.parent)
        for below in ("", split, f"images/{split}", "images", "data")
    ):
        if files := [base / name for name in names if (base / name).is_file()]:
            if len(files) < len(names):
                events.warn(
                    f"{len(names) - len(files):,} of the {len(names):,} images of {path} are not in {base}."
                )
            return files
    raise UserError(f"The images of {path} are not beside it. Give a folder that holds both them and it.")


def _listed(path: Path) -> Iterator[tuple[int, str]]:
    content = text_of(read_limited(path, MAX_MEMBER_BYTES, "list"), path)
    for number, line in enumerate(content.splitlines(), start=1):
        if not line.lstrip().startswith("#") and (found := _PATH.search(line[:_LONGEST_ROW])):
            yield number, found[0].strip().replace("\\", "/")


def _located(written: str, base: Path) -> Path | None:
    """The row may start with a label."""
    spellings = (written, re.sub(r"^[0-9]+\s+", "", written))
    return next((base / spelling for spelling in spellings if (base / spelling).is_file()), None)
