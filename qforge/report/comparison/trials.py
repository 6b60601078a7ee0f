"""Finding the builds under some folders, whatever state they are in."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from qforge.core.build_files import CHECKPOINT_FOLDER, CONTEXT_FILE, PUBLISHING_FOLDER, STAGING_FOLDER
from qforge.core.errors import UserError
from qforge.report.figures import figures_of, settings_of, spelt

DEEPEST = 8
LARGEST_RECORD = 64 << 20

_TRIAL, _METRICS = "trial.json", "metrics.json"
_LEFT_BY_A_RUNNING_BUILD = {STAGING_FOLDER, CHECKPOINT_FOLDER, PUBLISHING_FOLDER}
_MALFORMED = (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError)


@dataclass(frozen=True)
class Trial:
    folder: Path
    state: str = "finished"
    """Or failed, unfinished or damaged. Only a finished one has settings and figures."""
    reason: str = ""
    overrides: dict[str, str] = field(default_factory=dict)
    """The overrides that its sweep gave it."""
    settings: dict[str, str] = field(default_factory=dict)
    """Its whole config."""
    sources: dict[str, str] = field(default_factory=dict)
    """The hashes of its model and data, by path."""
    figures: dict[str, float] = field(default_factory=dict)


class _Damaged(Exception):
    pass


def find_trials(roots: Iterable[Path]) -> list[Trial]:
    """In the order of their numbers. Folders that are not qforge's are passed over."""
    trials: dict[Path, Trial] = {}
    for root in roots:
        if not root.is_dir():
            raise UserError(f"{root} is not a folder.")
        found = [trial for folder, names in _folders(root) if (trial := _read(folder, names))]
        if not found:
            raise UserError(f"There is no qforge build in {root}, or in the {DEEPEST} levels under it.")
        for trial in found:
            trials.setdefault(trial.folder.resolve(), trial)
    return list(trials.values())


def _folders(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with the names in it. A build's folder may also hold a sweep."""
    for path, subfolders, files in os.walk(root):
        folder = Path(path)
        yield folder, subfolders + files
        may_descend = len(folder.relative_to(root).parts) < DEEPEST
        subfolders[:] = sorted((n for n in subfolders if may_descend and not n.startswith(".")), key=_natural)


def _natural(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _read(folder: Path, names: list[str]) -> Trial | None:
    trial = Trial(folder)
    try:
        record = _record(folder / _TRIAL) if _TRIAL in names else {}
        if is_swept := {"overrides", "status"} <= record.keys():
            trial = replace(trial, overrides=_overrides(record))
            if record["status"] != 0:  # any other files are an earlier sweep's
                reason = record.get("error") or f"Exit status {record['status']}."
                return replace(
                    trial, state="unfinished" if STAGING_FOLDER in names else "failed", reason=str(reason)
                )
        context = _record(folder / CONTEXT_FILE) if is_swept or CONTEXT_FILE in names else {}
        if is_swept or (isinstance(versions := context.get("versions"), dict) and "qforge" in versions):
            return _finished(trial, context, _record(folder / _METRICS))
    except _Damaged as error:
        return replace(trial, state="damaged", reason=str(error))
    if _LEFT_BY_A_RUNNING_BUILD.intersection(names):
        return replace(trial, state="unfinished", reason="It is still running, or was interrupted.")
    return None


def _record(path: Path) -> dict[str, Any]:
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            raise _Damaged(f"{path.name} is missing.")
        if path.stat().st_size > LARGEST_RECORD:
            raise _Damaged(f"{path.name} is over the limit of {LARGEST_RECORD >> 20} MiB.")
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise _Damaged(f"{path.name} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise _Damaged(f"{path.name} is not JSON.") from error
    if not isinstance(data, dict):
        raise _Damaged(f"{path.name} is not a JSON object.")
    return data


def _overrides(record: dict[str, Any]) -> dict[str, str]:
    typed = record["overrides"]
    if not isinstance(typed, list) or not all(isinstance(each, str) for each in typed):
        raise _Damaged(f"The overrides in {_TRIAL} are not a list of texts.")
    return {key.lstrip("+"): value for key, _, value in (each.partition("=") for each in typed)}


def _finished(trial: Trial, context: dict[str, Any], metrics: dict[str, Any]) -> Trial:
    try:
        settings = {key: spelt(value) for key, value in settings_of(context["config"]).items()}
        sources = {path: str(digest) for path, digest in context["input_hashes"].items()}
        seconds = timedelta(seconds=sum(context["seconds"].values())).total_seconds()  # refuses NaN
    except _MALFORMED as error:
        raise _Damaged(f"{CONTEXT_FILE} is not as qforge writes it.") from error
    try:
        figures = figures_of(metrics) | {"seconds": seconds}
    except _MALFORMED as error:
        raise _Damaged(f"{_METRICS} is not as qforge writes it.") from error
    return replace(trial, settings=settings, sources=sources, figures=figures)
