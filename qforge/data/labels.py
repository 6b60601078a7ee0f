"""The class of each evaluation sample, from `labels.txt` or from the folder that it lies in."""

import posixpath
import re
from collections.abc import Sequence

from qforge.core import events
from qforge.core.errors import UserError
from qforge.data import text
from qforge.data.archive import Archive
from qforge.data.members import first_folders, relative_names

_LABEL_FILES = ("labels.txt", "labels.csv", "labels.tsv")
_PADDING = " \t,;:|\"'\u3000\u00a0，；"
_LONGEST_ROW = 4096
# Not 1.000 or 1.500, where the point may be a thousands mark.
_LAST_NUMBER = re.compile(rf"[{_PADDING}]\+?([0-9]{{1,9}})(?:\.00?)?$")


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
    folders = first_folders(members)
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
    spellings = _Spellings(members)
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
        member = spellings.find(written)
        if match and member:
            if labels.setdefault(member, int(match[1])) != int(match[1]):
                raise UserError(f"{where}: {written} has the label {labels[member]} on an earlier line.")
        elif any("." in word and spellings.find(word) for word in re.split(f"[{_PADDING}]", row)):
            raise UserError(f"{where}: expected a file's name and then its class number, not {row[:80]!r}.")
        elif labels or match:  # what comes before the first row is a heading
            strays.append(f"line {number}, {row[:80]!r}")
    if strays:
        events.warn(f"{archive.describe(file)}: {len(strays)} rows name no sample, such as {strays[0]}.")
    return labels


class _Spellings:
    """Finds the member that a row means, whatever its case, ending and leading folders."""

    def __init__(self, members: Sequence[str]) -> None:
        self._relative = dict(zip(members, relative_names(members), strict=True))
        self._meanings: dict[str, set[str]] = {}
        for name in members:
            for tail in (*_tails(name), *_tails(posixpath.splitext(name)[0])):
                self._meanings.setdefault(tail, set()).add(name)

    def find(self, written: str) -> str | None:
        path = text.member_name(written)
        if path in self._relative:
            return path
        for dropped, tail in enumerate(_tails(path)):
            if len(meanings := self._meanings.get(tail, set())) == 1:
                (name,) = meanings
                # /home/me/val/cat/1.jpg is cat/1.jpg, but dog/1.jpg is not.
                if not dropped or tail.count("/") >= self._relative[name].count("/"):
                    return name
        return None


def _tails(path: str) -> list[str]:
    parts = path.casefold().split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
