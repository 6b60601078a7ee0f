"""One trial, wherever a launcher runs it, and its record in `trial.json`."""

import json
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from qforge.config.composition import ConfigFiles
from qforge.config.schema import BuildConfig
from qforge.core import events
from qforge.core.build_files import CONTEXT_FILE
from qforge.core.errors import UserError
from qforge.core.files import replacing
from qforge.core.marks import mark, refuse_replacing
from qforge.sweep import worker
from qforge.sweep.objectives import score
from qforge.sweep.resources import Share

TRIAL_FILE, LOG_FILE = "trial.json", "console.log"
_CRASHED, _CHECK_FAILED = 1, 3


class Outcome(NamedTuple):
    status: int
    error: str | None = None


@dataclass(frozen=True)
class Frontend:
    """What a sweep needs from the command-line layer. All of it is pickled for other processes."""

    build: Callable[[BuildConfig], object]
    attempt: Callable[[Callable[[], object]], Outcome]
    """Runs something, and shows its failure to the user."""
    terminal: events.Sink


@dataclass(frozen=True)
class Trial:
    """What `trial.json` holds."""

    number: int
    overrides: list[str]
    sweep: str
    """An id that separates this sweep's trials from those that an earlier one left in the folder."""
    status: int = _CRASHED
    error: str | None = "The trial has not finished."
    """Why it failed. With a status of 0, why the verdict is `broken`."""

    def save(self, folder: Path) -> None:
        with replacing(folder / TRIAL_FILE) as path:
            path.write_text(json.dumps(asdict(self), indent=2) + "\n", encoding="utf-8")
            mark(path)

    @classmethod
    def load(cls, folder: Path) -> "Trial | None":
        """None if there is no record, or someone else's file of that name."""
        try:
            return cls(**json.loads((folder / TRIAL_FILE).read_bytes()))
        except (OSError, ValueError, TypeError, RecursionError):
            return None


def refuse_replacing_records(folder: Path) -> None:
    refuse_replacing([folder / TRIAL_FILE, folder / LOG_FILE], unmarked_are_ours=bool(Trial.load(folder)))


def read_metrics(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "metrics.json").read_bytes())


def require_search_split(config: BuildConfig) -> None:
    """A search must not see the samples that are reported, or its luck on them would look like a gain."""
    if not config.eval.dataset and config.model.source != "demo":
        raise UserError(
            "A search needs eval.dataset: samples apart from the calibration set. They need no labels."
        )
    if not config.eval.search_share:
        raise UserError("A search scores on samples of its own: set eval.search_share, such as 0.5.")


@dataclass(frozen=True)
class TrialRunner:
    """Hydra's task function. Launchers pickle it."""

    sweep: str
    frontend: Frontend
    files: ConfigFiles
    share: Share
    searched: list[str]
    """The objectives to return to the sweeper; none for a grid."""
    shows_console: bool
    """False for parallel trials, which write their console output to a file instead."""

    def __call__(self, composed: DictConfig) -> float | list[float] | None:
        hydra = HydraConfig.get()
        folder = Path(hydra.runtime.output_dir)
        trial = Trial(hydra.job.num, self.files.typed_overrides(), self.sweep)
        refuse_replacing_records(folder)
        trial.save(folder)  # so that a kill cannot leave an earlier trial's record
        configs: list[BuildConfig] = []
        values: list[float] = []
        attempt = self.frontend.attempt
        with events.listening(self.frontend.terminal):
            gap = "\n" if self.shows_console else ""
            events.note(f"{gap}Trial {trial.number}: {' '.join(trial.overrides)}")
            outcome = attempt(lambda: configs.append(self._config(composed, folder)))
            if not outcome.status:
                outcome = self._build(configs[0], hydra.runtime.cwd)
            if not outcome.status and self.searched:
                scoring = attempt(lambda: values.extend(self._objectives(folder)))
                outcome = scoring if scoring.status else outcome
            replace(trial, status=outcome.status, error=outcome.error).save(folder)
            if not self.shows_console:
                ending = f"failed: {outcome.error}" if outcome.status else f"is done. {outcome.error or ''}"
                events.note(f"Trial {trial.number} {ending}".rstrip())
        return values[0] if len(values) == 1 else values or None  # Optuna counts None as a failure

    def _config(self, composed: DictConfig, folder: Path) -> BuildConfig:
        config = self.files.finish(composed, output_dir=str(folder))
        if self.searched:
            require_search_split(config)
        # They belong to the sweep, and a single build would warn that they are unused.
        config.eval.objectives = []
        return config

    def _build(self, config: BuildConfig, cwd: str) -> Outcome:
        log = None if self.shows_console else Path(config.output_dir, LOG_FILE)
        with self.share.environment(config.quant.device) as environment:
            try:
                outcome = worker.run(partial(_build_here, self.frontend, config, log), environment, cwd)
            except worker.WorkerDied as death:
                outcome = Outcome(_CRASHED, str(death))
                if self.shows_console:
                    events.warn(str(death))
            # Only ending the process undoes the side effects of users' code, or frees all of a GPU's memory.
            runs_users_code = config.plugins or config.eval.metric
            if runs_users_code or config.quant.device != "cpu" or outcome.status == _CRASHED:
                worker.stop()
        return outcome

    def _objectives(self, folder: Path) -> list[float]:
        metrics = read_metrics(folder)
        if "search" not in metrics:
            raise UserError("The build scored no search split. Check eval.dataset and eval.search_share.")
        return list(score(metrics, self.searched).values())


def _build_here(frontend: Frontend, config: BuildConfig, log: Path | None) -> Outcome:
    context = Path(config.output_dir, CONTEXT_FILE)
    earlier = context.exists() and context.stat().st_ino
    with ExitStack() as stack:
        if log:
            log.unlink(missing_ok=True)  # which also removes its old mark
            stack.callback(mark, log)
            stream = stack.enter_context(
                log.open("w", buffering=1, encoding="utf-8", errors="backslashreplace")
            )
            stack.enter_context(redirect_stdout(stream))
            stack.enter_context(redirect_stderr(stream))
        outcome = frontend.attempt(partial(frontend.build, config))
    # A build that fails a check after publishing its files, as with a broken verdict, still has figures that
    # count as the trial's result.
    has_published = context.exists() and context.stat().st_ino != earlier
    return outcome._replace(status=0) if outcome.status == _CHECK_FAILED and has_published else outcome
