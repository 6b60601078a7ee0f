"""Runs a whole sweep: checks it, hands it to Hydra, and collects the trials' records."""

import logging
import os
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from hydra.core.utils import env_override
from omegaconf import DictConfig

from qforge.config.composition import Composer
from qforge.config.schema import COSTS
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.files import cache_folder
from qforge.core.locking import locked
from qforge.core.marks import mark, refuse_replacing, unmark
from qforge.sweep import worker
from qforge.sweep.launchers import Launch, launcher_name, launching
from qforge.sweep.trial import (
    TRIAL_FILE,
    Frontend,
    Trial,
    TrialRunner,
    refuse_replacing_records,
    require_search_split,
)

_OPTUNAS_BATCH = 2  # the plug-in's default for n_jobs
_DECIDE_THE_SPLIT = {"file", "model", "input", "experiment", "eval.dataset", "eval.search_share"}


@dataclass(frozen=True)
class Sweep:
    folder: Path
    trials: dict[Path, Trial]
    """By their folders, in order."""
    objectives: list[str]


def run_sweep(composer: Composer, frontend: Frontend) -> Sweep:
    hydra, searches = composer.hydra, composer.hydra.sweeper._target_.endswith("OptunaSweeper")
    folder, name = composer.sweep_folder(), uuid.uuid4().hex
    with events.listening(frontend.terminal):
        objectives = composer.objectives()
        if searches and not _DECIDE_THE_SPLIT & composer.varied_keys():
            require_search_split(composer.common_config())
    batch = _batch_size(composer, searches)
    with (
        locked(folder, "sweep"),
        _keeping_users_files(folder),
        launching(hydra, composer.device, batch) as launch,
    ):
        searched = objectives if searches else []
        overrides = launch.overrides + (_for_optuna(composer, objectives, launch, batch) if searches else [])
        runner = TrialRunner(name, frontend, composer.files, launch.share, searched, launch.workers == 1)
        try:
            composer.sweep(runner, folder, overrides)
        except UserError:
            raise
        except Exception as error:
            if not (searches and _is_how_optuna_ends(error, _trials_of(name, folder).values())):
                if searches and isinstance(error, ValueError):
                    raise UserError(f"Optuna cannot search this space: {error}") from None
                if launcher_name(hydra) == "BasicLauncher":
                    raise
                # A job was cancelled, or a cluster did not start. Ray raises a bare Exception for that.
                raise UserError(f"Hydra's {launcher_name(hydra)} stopped: {error}") from None
        finally:
            worker.stop()
        sweep = Sweep(folder, _trials_of(name, folder), objectives)
    if stale := len(list(folder.rglob(TRIAL_FILE))) - len(sweep.trials):
        frontend.terminal.warn(f"{folder} also holds {stale} of an earlier sweep's trials.")
    return sweep


def _batch_size(composer: Composer, searches: bool) -> int | None:
    """How many trials the user told the sweeper to start at once."""
    sweeper: DictConfig = composer.hydra.sweeper
    for key in ("n_trials", "n_jobs", "max_batch_size"):
        if sweeper.get(key) is not None and sweeper[key] < 1:
            raise UserError(f"hydra.sweeper.{key} must be at least 1, not {sweeper[key]}.")
    if not searches:
        return sweeper.get("max_batch_size")
    chosen = sweeper.n_jobs != _OPTUNAS_BATCH or composer.was_typed("hydra.sweeper.n_jobs")
    return sweeper.n_jobs if chosen else None


def _for_optuna(composer: Composer, objectives: list[str], launch: Launch, batch: int | None) -> list[str]:
    for key, reason in {
        "direction": "eval.objectives decides it",
        "max_failure_rate": "a failed trial never stops a sweep",
    }.items():
        if composer.was_typed(f"hydra.sweeper.{key}"):
            raise UserError(f"hydra.sweeper.{key} cannot be set: {reason}.")
    if composer.hydra.sweeper.storage:
        raise UserError("hydra.sweeper.storage cannot be set: Optuna 2's databases fail with SQLAlchemy 2.")
    # Optuna imports matplotlib if it is there, which would write a list of fonts to the home folder.
    with env_override({"MPLCONFIGDIR": os.environ.get("MPLCONFIGDIR") or str(cache_folder() / "matplotlib")}):
        import optuna

    # Silence Optuna, since qforge reports the failed and the best trials itself.
    optuna.logging.set_verbosity(logging.WARNING)
    logging.getLogger("hydra_plugins.hydra_optuna_sweeper").setLevel(logging.ERROR)
    directions = ",".join("minimize" if name in COSTS else "maximize" for name in objectives)
    unseeded = dict(composer.hydra.sweeper.sampler).get("seed", 0) is None  # the grid sampler takes none
    return [
        *(["hydra.sweeper.sampler.seed=${seed}"] if unseeded else []),
        f"hydra.sweeper.direction=[{directions}]",
        "hydra.sweeper.max_failure_rate=1.0",
        f"hydra.sweeper.n_jobs={batch or launch.workers or _OPTUNAS_BATCH}",
    ]


def _is_how_optuna_ends(error: Exception, trials: Collection[Trial]) -> bool:
    """Optuna raises after its last trial if none succeeded, or if a grid sampler's last one failed."""
    if isinstance(error, ValueError):
        return bool(trials) and all(trial.status for trial in trials)
    return isinstance(error, RuntimeError) and "`Study.stop`" in str(error)


@contextmanager
def _keeping_users_files(folder: Path) -> Iterator[None]:
    """Protects the user's files from Hydra, which overwrites anything named like its records."""
    records = [folder / "multirun.yaml", folder / "optimization_results.yaml"]
    is_ours = records[0].is_file() and b"\ntarget_hardware:" in records[0].read_bytes()
    refuse_replacing(records, unmarked_are_ours=is_ours)
    for trial in folder.iterdir():
        if trial.name.isdecimal():
            refuse_replacing_records(trial)
    for path in records:
        unmark(path)  # otherwise a killed sweep would leave the old hash on the new text
    try:
        yield
    finally:
        for path in records:
            mark(path)


def _trials_of(sweep: str, folder: Path) -> dict[Path, Trial]:
    """Optuna's sweeper returns nothing, so the records are read from the disk."""
    found = ((path.parent, Trial.load(path.parent)) for path in folder.rglob(TRIAL_FILE))
    ours = [(place, trial) for place, trial in found if trial and trial.sweep == sweep]
    return dict(sorted(ours, key=lambda item: item[1].number))
