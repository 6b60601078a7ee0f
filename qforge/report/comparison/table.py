"""One row for each combination of the settings that differ, with its seeds averaged."""

import hashlib
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from qforge.core.errors import UserError, did_you_mean
from qforge.report.comparison.trials import Trial
from qforge.report.figures import describe

_NO_COLUMN = ("seed", "output_dir", "work_dir")
_HANDED_OUT = ("quant.device",)  # a sweep gives these to whichever trial comes next
_NOTICEABLE = 1.02
_CONTENTS = "model and data"


class Spread(NamedTuple):
    mean: float
    deviation: float | None
    """The sample standard deviation, from two seeds on."""


@dataclass(frozen=True)
class Row:
    number: int
    settings: dict[str, str]
    trials: list[Trial]

    @cached_property
    def seeds(self) -> list[Trial]:
        """One finished trial for each seed. A repeated seed would only make the spread look smaller."""
        return list({t.settings.get("seed"): t for t in self.trials if t.state == "finished"}.values())

    @property
    def status(self) -> str:
        """Empty if all went well."""
        states = Counter(trial.state for trial in self.trials if trial.state != "finished")
        return ", ".join(f"{count} {state}" for state, count in states.items())

    @property
    def short_settings(self) -> dict[str, str]:
        """The settings, with the long random numbers of a search rounded to four digits."""
        return {
            key: f"{float(value):.4g}" if re.fullmatch(r"-?\d+\.\d{9,}(e[-+]?\d+)?", value) else value
            for key, value in self.settings.items()
        }

    def spread(self, figure: str) -> Spread | None:
        values = [trial.figures[figure] for trial in self.seeds if figure in trial.figures]
        if not values:
            return None
        return Spread(statistics.mean(values), statistics.stdev(values) if len(values) > 1 else None)

    def shown(self, figure: str) -> str:
        form = describe(figure).form
        match self.spread(figure):
            case Spread(mean, deviation):
                return f"{mean:{form}} ± {deviation:{form}}" if deviation else f"{mean:{form}}"
        return ""


class Table:
    def __init__(self, trials: Sequence[Trial]) -> None:
        self.trials = trials
        self.settings = _columns(trials)
        groups = enumerate(_grouped(trials, self.settings), start=1)
        self.rows = [
            Row(n, {key: _value(group[0], key) for key in self.settings}, group) for n, group in groups
        ]
        self.figures = sorted(_keys(trial.figures for trial in trials), key=_reading_order)

    def chosen(self, figures: Sequence[str]) -> list[str]:
        """`figures`, once they are known to exist; or else the usual ones."""
        for name in figures:
            if name not in self.figures:
                known = f" They have {', '.join(self.figures) or 'none'}."
                raise UserError(
                    f"No build has the figure {name!r}.{did_you_mean(name, self.figures) or known}"
                )
        usual = [name for name in self.figures if not describe(name).is_minor]
        return list(figures) or usual

    def varies(self, cost: str) -> bool:
        means = [spread.mean for row in self.rows if (spread := row.spread(cost))]
        return bool(means) and max(means) > _NOTICEABLE * min(means)


def _columns(trials: Sequence[Trial]) -> list[str]:
    """The overrides that differ; then whatever else tells apart two builds that would share a row."""
    finished = [trial for trial in trials if trial.state == "finished"]
    known = [trial for trial in trials if trial.overrides or trial.settings]
    typed = [key for key in _keys(trial.overrides for trial in trials) if key not in _NO_COLUMN]
    columns = [key for key in typed if _differs(known, key)]
    others = [
        key for key in _keys(trial.settings for trial in finished) if key not in (*_NO_COLUMN, *_HANDED_OUT)
    ]
    for candidates in (others, [_CONTENTS]):
        groups = _grouped(finished, columns)
        columns += [key for key in candidates if any(_differs(group, key) for group in groups)]
    return columns


def _grouped(trials: Iterable[Trial], columns: Sequence[str]) -> list[list[Trial]]:
    """Trials of which nothing is known stay together, apart from the rest."""
    groups: dict[object, list[Trial]] = {}
    for trial in trials:
        key = (
            tuple(_value(trial, column) for column in columns) if trial.overrides or trial.settings else None
        )
        groups.setdefault(key, []).append(trial)
    return list(groups.values())


def _value(trial: Trial, key: str) -> str:
    if key == _CONTENTS and trial.sources:
        return hashlib.sha256(ascii(list(trial.sources.values())).encode()).hexdigest()[:8]
    if key == "target" and key not in trial.overrides:  # a group, which no config records
        return trial.settings.get("target_hardware", "").lower()
    return trial.overrides.get(key, trial.settings.get(key, ""))


def _differs(trials: Iterable[Trial], key: str) -> bool:
    return len({_value(trial, key) for trial in trials}) > 1


def _keys(mappings: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))


def _reading_order(figure: str) -> tuple[bool, bool]:
    return describe(figure).is_cost, figure.startswith("search.")
