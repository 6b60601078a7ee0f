"""Which files of a dataset go to which input, and which of them make up one sample."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace

from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.files import file_stems
from qforge.data.archive import Archive
from qforge.data.arrays import NUMPY_SUFFIXES, RAW_SUFFIXES, holds_one_array
from qforge.data.members import relative_names
from qforge.data.samples import Source


class InputNames:
    """Finds an input's name in a path: `a/7.npy`, `7/a.npy`, `7_a.npy`, `a_7.npy` or `a.npy`."""

    def __init__(self, inputs: Sequence[str]) -> None:
        self._inputs = {stem.casefold(): name for name, stem in file_stems(inputs).items()}
        self._inputs |= {name.casefold(): name for name in inputs}
        longest_first = "|".join(map(re.escape, sorted(self._inputs, key=len, reverse=True)))
        self._pattern = re.compile(rf"(?<![^/_. -])({longest_first})(?![^/_. \[-])")

    def split(self, path: str) -> tuple[str | None, str]:
        """The input that the path names, and the rest, which names the sample."""
        stem = posixpath.splitext(path)[0].casefold()
        found = max(reversed(list(self._pattern.finditer(stem))), key=lambda at: len(at[1]), default=None)
        if found is None:
            return None, stem
        return self._inputs[found[1]], (stem[: found.start()] + stem[found.end() :].lstrip("/_. -")).strip(
            "/_. -"
        )


def files_by_input(archive: Archive, files: list[str], sharing: Sequence[str]) -> dict[str, list[str]] | None:
    """The files that are named after each of the inputs that share them; None if they are not."""
    # A single name such as `x` may be a class, so only array files with exactly that name count.
    if len(sharing) == 1:
        stem = file_stems(sharing)[sharing[0]]
        wanted = {stem + suffix for suffix in (*NUMPY_SUFFIXES, *RAW_SUFFIXES)}
        own = [name for name in files if posixpath.basename(name) in wanted]
        folders = {posixpath.dirname(name) for name in files}
        return {sharing[0]: own} if len(own) >= len(folders) else None
    names = InputNames(sharing)
    owners = [names.split(name)[0] for name in relative_names(files)]
    found = {
        input_name: [name for name, owner in zip(files, owners, strict=True) if owner == input_name]
        for input_name in sharing
    }
    if all(found.values()):
        return found
    example = next((name for name, owner in zip(files, owners, strict=True) if owner), None)
    if example and holds_one_array(example, *archive.read([example])):
        lacking = next(name for name in sharing if not found[name])
        raise UserError(f"{archive.path} has files such as {example}, but none for the input {lacking!r}.")
    return None


def paired(sources: list[Source], inputs: Sequence[str]) -> list[Source]:
    """The same sources, with the members that make up one sample at the same place in each."""
    if all(source.members == sources[0].members for source in sources):
        return sources
    names = InputNames(inputs)
    tables = [_by_sample_name(source, names) for source in sources]
    shared = [key for key in tables[0] if all(key in table for table in tables)]
    counts = {len(table) for table in tables}
    paths = " and ".join(dict.fromkeys(str(source.archive.path) for source in sources))
    if not shared:
        if len(counts) > 1:
            raise UserError(f"Cannot pair the files of {paths}: they share no name, and differ in number.")
        events.warn(f"The files of {paths} share no name, so they are paired in name order.")
        return sources
    if len(shared) < max(counts):
        lone = next(key for table in tables for key in table if not all(key in other for other in tables))
        events.warn(
            f"Using the {len(shared)} samples that every input has in {paths}; {lone!r}, for one, is not."
        )
    return [
        replace(source, members=[table[key] for key in shared])
        for source, table in zip(sources, tables, strict=True)
    ]


def _by_sample_name(source: Source, names: InputNames) -> dict[str, str]:
    """`rgb/7.jpg` in one archive goes with `depth/7.npy` in another."""
    table: dict[str, str] = {}
    for name, relative in zip(source.members, relative_names(source.members), strict=True):
        twin = table.setdefault(names.split(relative)[1], name)
        if twin != name:
            raise UserError(f"Cannot pair by name: {twin} and {source.archive.describe(name)} share theirs.")
    return table
