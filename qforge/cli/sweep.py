"""`qforge -m`: runs a sweep, and says which trials won and which failed."""

import shlex
import sys
from collections.abc import Callable, Sequence

from qforge.cli.commands import start_build
from qforge.cli.terminal import BAD_INPUT, CHECK_FAILED, DONE, OUR_BUG, Terminal, exit_status
from qforge.config.composition import Composer
from qforge.core.errors import CheckFailed, UserError
from qforge.sweep.objectives import describe, pareto_front, reported, score
from qforge.sweep.session import Sweep, run_sweep
from qforge.sweep.trial import Frontend, Outcome, Trial, read_metrics


def sweep(composer: Composer) -> int:
    result = run_sweep(composer, Frontend(start_build, _attempt, Terminal()))
    statuses = {trial.number: trial.status for trial in result.trials.values()}
    if DONE in statuses.values():
        _print_best(result, composer.arguments_for_one_build())
        print(f"\nTo see all the trials: {shlex.join(['qforge', 'compare', str(result.folder)])}", flush=True)
    if failed := [str(number) for number, status in statuses.items() if status != DONE]:
        print(f"{len(failed)} of {len(statuses)} trials failed: {', '.join(failed)}.", file=sys.stderr)
    built = [trial for trial in result.trials.values() if trial.status == DONE]
    if broken := [str(trial.number) for trial in built if trial.error]:
        print(f"{len(broken)} of {len(statuses)} trials are broken: {', '.join(broken)}.", file=sys.stderr)
    otherwise = CHECK_FAILED if broken and len(broken) == len(built) else DONE
    return next(
        (status for status in (OUR_BUG, BAD_INPUT, CHECK_FAILED) if status in statuses.values()), otherwise
    )


def _attempt(action: Callable[[], object]) -> Outcome:
    messages: list[str] = []

    def noting_its_error() -> None:
        try:
            action()
        except Exception as error:
            explains_itself = isinstance(error, UserError | CheckFailed | OSError)
            messages.append(str(error) if explains_itself else f"{type(error).__name__}: {error}")
            raise

    return Outcome(exit_status(noting_its_error), *messages)


def _print_best(result: Sweep, arguments: Sequence[str]) -> None:
    done = {trial.number: (folder, trial) for folder, trial in result.trials.items() if trial.status == DONE}
    metrics = {number: read_metrics(folder) for number, (folder, _) in done.items()}
    scores = {}
    for number in done:
        try:
            scores[number] = score(metrics[number], result.objectives)
        except UserError as error:
            Terminal().warn(f"Trial {number} is not ranked. {error}")
    if len({tuple(figures) for figures in scores.values()}) != 1:
        return  # no trial has a score, or some have top-1 where others have SQNR
    print("\nThe best trial:" if len(result.objectives) == 1 else "\nThe trials that no other beats:")
    for number in pareto_front(scores):
        folder, trial = done[number]
        figures = describe(scores[number])
        if "search" in metrics[number]:
            accuracy = reported(metrics[number], result.objectives[:1])
            figures += f" on the search split; {describe(accuracy)} on the reported one"
        print(f"  Trial {number}, in {folder}: {figures}\n    {_command(trial, arguments)}")


def _command(trial: Trial, arguments: Sequence[str]) -> str:
    the_sweeps = ("output_dir=", "eval.objectives=")
    overrides = [override for override in trial.overrides if not override.startswith(the_sweeps)]
    return shlex.join(["qforge", *arguments, *overrides, f"output_dir=outputs/trial-{trial.number}"])
