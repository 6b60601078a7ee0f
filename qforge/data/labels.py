"""The class of each evaluation sample, from `labels.txt` or from the folder that it lies in."""

import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence

from qforge import events
from qforge.data import text
from qforge.data.archive import Archive
from qforge.data.members import relative_names
from qforge.errors import UserError

_LABEL_FILES = ("labels.txt", "labels.csv", "labels.tsv")
_PADDING = " \t,;:|\"'\u3000\u00a0，；"
_LONGEST_ROW = 4096
# Not 1.000 or 1.500, where the point may be a thousands mark.
_LAST_NUMBER = re.compile(rf"[{_PADDING}]\+?([0-9]{{1,9}})(?:\.00?)?$")


def class_folders(members: Sequence[str]) -> list[str]:
    """Each member's first folder below those that all share; "" if it has none."""
    return [name.partition("/")[0] if "/" in name else "" for name in relative_names(members)]


def find_labels(archive: Archive, members: Sequence[str], chosen: Sequence[str]) -> list[int] | None:
    """The labels of `chosen`, some or all of the archive's samples `members`."""
    files = [name for name in archive.names if posixpath.basename(name).lower() in _LABEL_FILES]
    if not files:
        labels = _from_folders(archive, members)
        return [labels[name] for name in chosen] if labels else None
    file = min(files, key=lambda name: name.count("/"))
    labels = _from_file(archive, file, members)
    for name in chosen:
        if name not in labels:
            raise UserError(f"{archive.describe(file)} has no row for {name}. A row reads `{name} 3`.")
    return [labels[name] for name in chosen]


def _from_folders(archive: Archive, members: Sequence[str]) -> dict[str, int]:
    folders = class_folders(members)
    classes = sorted(set(folders))
    if "" in classes:
        if len(classes) > 1:
            loose = members[folders.index("")]
            events.warn(f"No accuracy is measured: {archive.describe(loose)} is outside the class folders.")
        return {}
    if all(re.fullmatch("[0-9]{1,9}", name) for name in classes):
        label_of = {name: int(name) for name in classes}
    else:
        label_of = {name: index for index, name in enumerate(classes)}
        events.note(f"Labels from class folders: {classes[0]} is 0, {classes[-1]} is {len(classes) - 1}.")
    return {name: label_of[folder] for name, folder in zip(members, folders, strict=True)}


def _from_file(archive: Archive, file: str, members: Sequence[str]) -> dict[str, int]:
    (content,) = archive.read([file])
    member_of = _spellings(members)
    labels: dict[str, int] = {}
    strays: list[str] = []
    for number, line in enumerate(text.decode(content).splitlines(), start=1):
        row = line[:_LONGEST_ROW].strip(_PADDING)
        if not row or row.startswith("#"):
            continue
        where = f"{archive.describe(file)}, line {number}"
        row = re.split(r"\s#\s", row)[0].rstrip(_PADDING)
        match = _LAST_NUMBER.search(row)
        written = row[: match.start()].rstrip(_PADDING) if match else ""
        member = next((member_of[key] for key in _endings(written) if key in member_of), None)
        if match and member:
            if labels.setdefault(member, int(match[1])) != int(match[1]):
                raise UserError(f"{where}: {written} has the label {labels[member]} on an earlier line.")
        elif any(_is_file_name(word, member_of) for word in re.split(f"[{_PADDING}]", row)):
            raise UserError(f"{where}: expected a file's name and then its class number, not {row[:80]!r}.")
        elif labels or match:  # what comes before the first row is a heading
            strays.append(f"line {number}, {row[:80]!r}")
    if strays:
        events.warn(f"{archive.describe(file)}: {len(strays)} rows name no sample, such as {strays[0]}.")
    return labels


def _spellings(members: Sequence[str]) -> dict[str, str]:
    """Each way to name one member alone: with or without its ending and its leading folders."""
    short = [
        (key, name)
        for name in members
        for path in (name, posixpath.splitext(name)[0])
        for key in _endings(path)
    ]
    uses = Counter(key for key, _ in short)
    return {key: name for key, name in short if uses[key] == 1} | {name: name for name in members}


def _endings(path: str) -> Iterator[str]:
    """The path, then the same in one case with ever fewer folders."""
    name = text.member_name(path)
    yield name
    parts = unicodedata.normalize("NFKC", name).casefold().split("/")
    for start in range(len(parts)):
        if (ending := "/".join(parts[start:])) != name:
            yield ending


def _is_file_name(word: str, member_of: dict[str, str]) -> bool:
    return "." in word and any(key in member_of for key in _endings(word))
