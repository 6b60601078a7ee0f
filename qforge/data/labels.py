"""The class of each evaluation sample, from a label file or from the folder that it lies in."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qforge.core import events
from qforge.core.errors import UserError
from qforge.data.archive import Archive
from qforge.data.arrays import read_array
from qforge.data.companions import SAMPLE_WORDS
from qforge.data.data_yaml import YAML_SUFFIXES
from qforge.data.datasets import LIST_SUFFIXES
from qforge.data.label_table import read_label_table
from qforge.data.members import first_folders, split_of
from qforge.data.names import words

_OF_ALL = re.compile(r"(labels?|ground_?truth|gt)\.(txt|csv|tsv)")
_OF_A_SPLIT = re.compile(r"(val|valid|validation|test)([-_](labels?|list|map))?\.(txt|csv|tsv)")
_ROW_OF_A_STACK = re.compile(r".*\[[0-9]+\]\.np[yz]")
_NUMBERED_PART = re.compile(
    r"(s|sample|batch|part|shard|chunk|fold|set|run|session|take|day|cam|camera|scene|seq|sequence|vid|video"
    r"|clip)[-_ ]?[0-9]+|(19|20)[0-9]{2}[-_.]?[01][0-9][-_.]?[0-3][0-9]([-_ t].*)?"
)


@dataclass(frozen=True)
class Labels:
    by_member: dict[str, int]
    origin: str = ""
    selects: bool = False
    """Whether the file also says which members to use, as val.txt does."""
    folders: int = 0
    """How many class folders there are, if the labels are only their positions."""

    def of(self, members: Sequence[str]) -> list[int]:
        for name in members:
            if name not in self.by_member:
                raise UserError(f"{self.origin} has no row for {name}. A row reads `{name} 3`.")
        return [self.by_member[name] for name in members]


def find_labels(archive: Archive, members: Sequence[str], class_names: Sequence[str] = ()) -> Labels | None:
    if archive.path.suffix.lower() in (*YAML_SUFFIXES, ".json"):
        return None
    if _ROW_OF_A_STACK.fullmatch(members[0]) and (labels := _in_order(archive, members)):
        return labels
    for file in _label_files(archive):
        where = archive.describe(file)
        if found := read_label_table(archive.text(file), where, members, class_names):
            selects = not _OF_ALL.fullmatch(posixpath.basename(file).lower())
            if selects and len(found) < len(members):
                events.note(f"Evaluating on the {len(found):,} of {len(members):,} files that {where} lists.")
            return Labels(found, where, selects)
    return _from_folders(archive, members, class_names)


def _label_files(archive: Archive) -> list[str]:
    if archive.path.suffix.lower() in LIST_SUFFIXES and archive.path.is_file():
        return [name for name in archive.names if posixpath.basename(name) == archive.path.name]
    ranked = []
    for name in archive.names:
        base = posixpath.basename(name).lower()
        if _OF_ALL.fullmatch(base) or _OF_A_SPLIT.fullmatch(base):
            ranked.append((bool(_OF_A_SPLIT.fullmatch(base)), base.startswith("test"), name.count("/"), name))
    return [name for *_, name in sorted(ranked)][:4]


def _in_order(archive: Archive, members: Sequence[str]) -> Labels | None:
    """Labels as a plain list in order, for an array of stacked samples, whose rows have no names."""
    for file in archive.names:
        base, where = posixpath.basename(file).lower(), archive.describe(file)
        if base in ("labels.npy", "label.npy"):
            values = read_array(next(archive.read([file])), where).ravel()
            if values.dtype.kind == "f" and (values != np.rint(values)).any():
                return None
        elif _OF_ALL.fullmatch(base) and re.fullmatch(r"(\s*[0-9]{1,9}\b)+\s*", text := archive.text(file)):
            values = np.array(text.split(), np.int64)
        else:
            continue
        if len(values) != len(members) or values.min() < 0:
            events.warn(f"No accuracy is measured: {where} is not one class number for each sample.")
            return None
        return Labels(dict(zip(members, map(int, values), strict=True)))
    return None


def _from_folders(archive: Archive, members: Sequence[str], class_names: Sequence[str]) -> Labels | None:
    folders = first_folders(members)
    classes = sorted(set(folders))  # as torchvision numbers them, so 10 before 2
    known = {tuple(words(name)): index for index, name in enumerate(class_names)}
    if "" in classes:
        if len(classes) > 1:
            loose = members[folders.index("")]
            events.warn(f"No accuracy is measured: {archive.describe(loose)} is outside the class folders.")
        return None
    counted = 0
    if all(tuple(words(name)) in known for name in classes):
        label_of = {name: known[tuple(words(name))] for name in classes}
    elif all(re.fullmatch("[0-9]{1,7}", name) for name in classes):
        label_of = {name: int(name) for name in classes}
    elif 2 * sum(map(_is_no_class, classes)) > len(classes):
        events.note(f"The folders of {archive.path}, such as {classes[0]}, are not taken for classes.")
        return None
    elif any(re.search("[\udc80-\udcff]", name) for name in classes):
        events.warn(f"No accuracy is measured: the names of the folders in {archive.path} are not UTF-8.")
        return None
    else:
        label_of, counted = {name: index for index, name in enumerate(classes)}, len(classes)
        events.note(f"Labels from class folders: {classes[0]} is 0, {classes[-1]} is {len(classes) - 1}.")
    return Labels(
        {name: label_of[folder] for name, folder in zip(members, folders, strict=True)}, folders=counted
    )


def _is_no_class(folder: str) -> bool:
    said = {word for word in words(folder) if not word.isdigit()}
    return bool(
        split_of(folder) or (said and said <= SAMPLE_WORDS) or _NUMBERED_PART.fullmatch(folder.lower())
    )
