"""Whether a quantized model still does its job. See docs/reference/analysis.md."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from qforge.analysis.scores import Scores
from qforge.core.metric_names import is_error, merit
from qforge.tasks.classification import Classification
from qforge.tasks.detection import Detection
from qforge.tasks.task import Limits

Grade = Literal["good", "degraded", "broken"]

# A part's loss is its noise, in % of its own variance: 1% is 20 dB, and 25% is 6 dB.
_PART = Limits(0.4, 1, 25)
_PART_BESIDE_A_TASK = Limits(15, 25, math.inf)
_TOP1_POINTS = Limits(0.5, 1, 20)
_MAP_POINTS = Limits(0.5, 1, 10)
_METRIC_PERCENT = Limits(1.5, 3, 30)
_SUSPECT_GAIN = 10  # in %; rounding never helps that much, so the metric may be an error after all
_LEAST_SKILL = 0.15  # of the way from guessing to 100%
_LEAST_MAP50 = 5
_FEWEST_SAMPLES = 8


class Finding(NamedTuple):
    loss: float
    limits: Limits
    text: str

    @property
    def strain(self) -> float:
        return self.loss / self.limits.tolerated


@dataclass(frozen=True)
class Verdict:
    scores: Scores

    @cached_property
    def findings(self) -> list[Finding]:
        """The main finding comes first: the user's metric, or else the task's. Any others follow."""
        scores = self.scores
        own = list(_by_metric(scores))
        by_task = [] if own else [*_by_task(scores), *_by_labels(scores)]
        return [*own, *by_task, *_by_parts(scores, has_metric=bool(own))]

    @property
    def grade(self) -> Grade:
        if any(finding.loss > finding.limits.ruinous for finding in self.findings):
            return "broken"
        return "good" if self.headroom_db >= 0 and not self._wrong_labels else "degraded"

    @property
    def headroom_db(self) -> float:
        """How far the nearest loss is below what is tolerated; negative if it is above."""
        return _decibels(max((finding.strain for finding in self.findings), default=0))

    @property
    def safety_db(self) -> float:
        """The same, against the stricter levels that a search aims at."""
        return _decibels(max((finding.loss / finding.limits.aim for finding in self.findings), default=0))

    @property
    def has_ruined_part(self) -> bool:
        return any(part.loss > _PART.ruinous for part in _by_parts(self.scores, has_metric=False))

    @property
    def reason(self) -> str:
        scores = self.scores
        main, *others = self.findings or [Finding(0, _PART, "no output depends on the rounding")]
        worst = max(others, key=lambda finding: finding.strain, default=main)
        clauses = [main.text, *([worst.text] if worst is not main and worst.strain > 1 else [])]
        kind = "held-out" if scores.held_out else "calibration"
        reason = f"On {scores.samples} {kind} sample{'s' * (scores.samples != 1)}, {'; '.join(clauses)}."
        if scores.samples < _FEWEST_SAMPLES or not scores.held_out:
            reason += " These are too few unseen samples to tell for sure: give more files, or eval.dataset."
        return f"{self._wrong_labels} {reason}".strip()

    def as_metrics(self) -> dict[str, Any]:
        """The keys of `metrics.json`."""
        return {
            "verdict": self.grade,
            "reason": self.reason,
            "headroom_db": self.headroom_db,
            **self.scores.as_metrics(),
        }

    @property
    def _wrong_labels(self) -> str:
        scores = self.scores
        if scores.boxes and (skill := scores.boxes.boxes.exact.map50) < _LEAST_MAP50:
            return (
                f"The float model itself has an mAP50 of only {skill:.1f}, so the labels or the "
                "preprocessing are wrong: check the order of the classes, and the mean, std and colour order."
            )
        if not (scores.hits and isinstance(scores.task, Classification)):
            return ""
        guessing = 100 / scores.task.classes
        if scores.top1[0] >= guessing + _LEAST_SKILL * (100 - guessing):
            return ""
        return (
            f"The float model itself gets only {scores.top1[0]:.1f}% of the labels, so the labels or the "
            "preprocessing are wrong: check that labels count from 0, and the mean, std and colour order."
        )


def _decibels(ratio: float) -> float:
    return -10 * math.log10(max(ratio, 1e-10))


def _by_task(scores: Scores) -> Iterator[Finding]:
    if scores.task and scores.task_speaks:
        yield Finding(scores.task.loss(scores.tally), scores.task.limits, scores.task.describe(scores.tally))
    detector, outlines = scores.task, scores.outlines
    if isinstance(detector, Detection) and detector.layout.outline and outlines.count >= detector.fewest:
        text = f"the {detector.layout.outline.name} agree to {outlines.agreement:.1f}%"
        yield Finding(outlines.loss, detector.limits, text)


def _by_labels(scores: Scores) -> Iterator[Finding]:
    """Changed answers go either way by chance, so a loss within two standard errors is not counted."""
    if scores.hits:
        exact, quantized = scores.top1
        by_chance = 200 * math.sqrt(sum(a != b for a, b in scores.hits)) / len(scores.hits)
        text = f"top-1 falls from {exact:.1f}% to {quantized:.1f}%"
        yield Finding(exact - quantized - by_chance, _TOP1_POINTS, text)
    for name, each in scores.boxes.measured() if scores.boxes else ():
        text = f"{name} mAP falls from {each.exact.map:.1f} to {each.found.map:.1f} (±{each.margin:.1f})"
        yield Finding(each.loss - each.margin, _MAP_POINTS, text.strip())


def _by_metric(scores: Scores) -> Iterator[Finding]:
    """The first number, as a share of the float model's. An error rate is told by its name."""
    name, (exact, quantized) = next(iter(scores.metric.items()), ("", (None, None)))
    if exact is None or not math.isfinite(exact) or not (exact or is_error(name)):
        return  # a float score of zero, or none, cannot show a loss
    if quantized is None or not math.isfinite(quantized):
        yield Finding(100, _METRIC_PERCENT, f"{name} is not a number, against {exact:.4g} in float")
        return
    # An error rate near 0 doubles easily, so its rise is divided by at least 1/3.
    unit = max(abs(exact), 1 / 3) if is_error(name) else abs(exact)
    loss = 100 * (merit(name, exact) - merit(name, quantized)) / unit
    yield Finding(loss, _METRIC_PERCENT, f"{name} is {quantized:.4g}, against {exact:.4g} in float")
    if loss < -_SUSPECT_GAIN:
        yield from _by_task(scores) if scores.task_speaks else _by_parts(scores, has_metric=False)


def _by_parts(scores: Scores, has_metric: bool) -> Iterator[Finding]:
    """The worst part comes first. One that a task or metric covers counts only if it is ruined."""
    spoken_for = set(scores.task.reads if scores.task and scores.task_speaks else ())
    found = []
    for part in scores.parts:
        is_covered = has_metric or not spoken_for.isdisjoint((part.output, part.tensor))
        if not (is_covered and part.may_be_reordered):
            loss = scores.similarities[part.tensor].noise_percent
            where = repr(part.tensor) + f" in {part.output!r}" * (part.tensor != part.output)
            text = f"{where} has an SQNR of {_decibels(loss / 100):.1f} dB"
            found.append(Finding(loss, _PART_BESIDE_A_TASK if is_covered else _PART, text))
    yield from sorted(found, key=lambda finding: -finding.strain)
