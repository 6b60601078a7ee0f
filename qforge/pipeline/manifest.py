"""Which files of an output folder a build wrote, and whether they are still as it wrote them."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from qforge.core.build_files import CONTEXT_FILE
from qforge.core.errors import UserError
from qforge.core.files import sha256_of, write_json

_HASHES = "file_hashes"
# Copying a folder gives each file a time this soon after the one before it. A user's edit comes later.
_COPY_SECONDS, _COPY_BYTES_A_SECOND = 0.2, 10**7


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def read_context(path: Path) -> dict[str, Any]:
    """A `CONTEXT_FILE`; empty if it is missing, damaged or another program's."""
    try:
        context = json.loads(path.read_bytes())
        is_ours = isinstance(context["files"], list) and isinstance(context.get(_HASHES, {}), dict)
        return {**context, "files": [str(name) for name in context["files"]]} if is_ours else {}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return {}


def record_hashes(stage: Path) -> None:
    """Adds the hash of each of a finished build's files to its context."""
    context = read_context(stage / CONTEXT_FILE)
    hashes = {name: sha256_of(stage / name) for name in context["files"]}
    context[_HASHES] = hashes | {CONTEXT_FILE: _hash_of_context(context)}
    write_json(context, stage / CONTEXT_FILE)


def has_hashes(context: dict[str, Any]) -> bool:
    return _HASHES in context


def altered(folder: Path, context: dict[str, Any], names: Iterable[str]) -> list[str]:
    """Those of the files that exist, and no longer have the hash that `context` records."""
    hashes = context.get(_HASHES, {})
    return [
        name
        for name in names
        if name in hashes
        and (folder / name).is_file()
        and hashes[name] != (_hash_of_context(context) if name == CONTEXT_FILE else sha256_of(folder / name))
    ]


def refuse_losing_files(folder: Path, written: Iterable[str]) -> None:
    """Refuses if replacing the files in `written`, or removing the last build's, would lose user work."""
    context = read_context(folder / CONTEXT_FILE)
    ours = (
        [name for name in (*context["files"], CONTEXT_FILE) if (folder / name).is_file()] if context else []
    )
    changed = altered(folder, context, ours) if has_hashes(context) else _newer_than_their_build(folder, ours)
    problems = [f"{folder / name} has been changed since qforge wrote it." for name in changed]
    for name in sorted({*written, CONTEXT_FILE} - {*ours}):
        path = folder / name
        if path.is_dir() or any(parent.is_file() for parent in path.parents):
            raise UserError(f"output_dir: something else is in the way of {path}.")
        if path.exists() or path.is_symlink():
            problems.append(f"{path} is no part of a qforge build in that folder.")
    if problems:
        raise UserError(
            "\n  ".join(["output_dir: this build would replace or remove your work:", *problems])
            + "\nRename what you want to keep and delete the rest, or choose another output_dir."
        )


def _hash_of_context(context: dict[str, Any]) -> str:
    rest = {key: value for key, value in context.items() if key != _HASHES}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def _newer_than_their_build(folder: Path, names: list[str]) -> list[str]:
    """Release 0.1.0 recorded no hashes. It wrote the context last, so the dates tell what was edited."""
    found = {name: (folder / name).stat() for name in names}
    written, newer = found[CONTEXT_FILE].st_mtime if found else 0, []
    for name, status in sorted(found.items(), key=lambda item: item[1].st_mtime):
        if status.st_mtime > written + _COPY_SECONDS + status.st_size / _COPY_BYTES_A_SECOND:
            newer.append(name)
        else:
            written = max(written, status.st_mtime)
    return newer
