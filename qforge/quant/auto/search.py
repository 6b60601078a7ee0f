"""Measure each node's noise, bisect for the cheapest mix that passes on unseen samples, then quantize it."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from qforge.config.schema import BuildConfig, LayerConfig
from qforge.core import events
from qforge.core.graph import Samples, name_of
from qforge.core.plan import QuantPlan
from qforge.core.scheme import Scheme
from qforge.engine.network import Network
from qforge.quant.auto.choices import Choices, Mix
from qforge.quant.auto.costs import Accountant, Spending
from qforge.quant.auto.drafts import Drafts
from qforge.quant.auto.frontier import Frontier
from qforge.quant.auto.goal import Goal, Scores, affordable_budgets, describe, read_goal
from qforge.quant.auto.holdout import Holdout, split
from qforge.quant.auto.sensitivity import Noise, measure_noise, noise_of
from qforge.quant.quantize import quantize
from qforge.quant.seeds import seeded

_NEGLIGIBLE = 0.01  # of the noise that the best mix has anyway
_SHOWN_NODES = 10


@dataclass(frozen=True)
class AutoResult:
    plan: QuantPlan
    layer_configs: list[LayerConfig]
    """The user's entries, then ours. In place of `quant.enable_auto`, they give the same plan."""
    report: dict[str, Any]


@dataclass(frozen=True)
class _Trial:
    mix: Mix
    scores: Scores
    spent: Spending


def choose_precision_mix(
    network: Network,
    samples: Samples,
    config: BuildConfig,
    scheme: Scheme,
    judge: Callable[[QuantPlan], float] | None,
    work_folder: Path,
) -> AutoResult:
    """Stands in for `quantize`. `judge` gives the user's metric."""
    return _Search(network, samples, config, scheme, judge, work_folder).run()


class _Search:
    def __init__(
        self,
        network: Network,
        samples: Samples,
        config: BuildConfig,
        scheme: Scheme,
        judge: Callable[[QuantPlan], float] | None,
        work_folder: Path,
    ) -> None:
        self._network, self._samples, self._scheme, self._work_folder = network, samples, scheme, work_folder
        self._settings, self._seed = settings, seed = config.quant, config.seed
        self._goal = read_goal(settings.auto, scheme, has_judge=judge is not None)
        self._judge = judge if "metric" in self._goal.least else None
        self._choosing, self._judging = split(samples, settings.auto.holdout, bool(settings.state_pairs))
        self._choices = Choices(network.model.graph, settings, scheme)
        latency = scheme.latency_ms if "latency_ms" in self._goal.budgets else None  # it compiles the model
        self._accountant = Accountant(network.model, self._choices.floor, latency)
        self._drafts = Drafts(network, self._choices, self._choosing, settings, seed, work_folder)
        self._narrowest = self._accountant.of_plan(self._drafts.rough(self._choices.narrowest))
        self._budgets = affordable_budgets(self._goal, self._narrowest)
        self._holdout = Holdout(network, self._judging, settings.state_pairs)
        self._trials: list[_Trial] = []
        self._noise: Noise = {}

    def run(self) -> AutoResult:
        if self._choices.options:
            target, passed = self._search()
        else:
            events.warn("quant=auto has nothing to choose: every layer is set already, or as wide as can be.")
            target, passed = Goal({}, {}), [self._try({})]
        # The real plan is fitted afresh, on all the samples, so it may fail: then take the widest.
        for trial in (passed[0], *passed[1:][-1:]):
            settings = self._choices.settings_for(trial.mix)
            plan = quantize(
                self._network, self._samples, settings, self._scheme, self._seed, self._work_folder
            )
            if target.met_by(final := self._scores(plan)):
                break
        report = self._report(trial, final, plan)
        self._announce(trial, final, report)
        return AutoResult(plan, settings.layer_configs, report)

    def _search(self) -> tuple[Goal, list[_Trial]]:
        """What can be asked of the final plan, and the mixes that gave it, cheapest first."""
        auto = self._settings.auto
        with seeded(self._seed, "Sensitivity"):
            self._noise = measure_noise(
                self._network,
                self._choices,
                self._drafts,
                self._choosing,
                self._holdout.energies,
                auto.probes,
                self._settings.memory_budget_gb * 1e9 / 2,
            )
        frontier = Frontier(self._choices, self._drafts, self._accountant, self._noise, self._budgets)
        best = self._try(frontier.quietest())
        if not self._goal.least:
            return self._goal, [best]
        if self._goal.met_by(best.scores):
            return self._goal, self._bisect(frontier, best, self._goal)
        near_best = Goal({"sqnr_db": best.scores["sqnr_db"] - auto.slack_db}, {})
        passed = self._bisect(frontier, best, near_best)
        if lucky := [trial for trial in passed if self._goal.met_by(trial.scores)]:
            return self._goal, lucky
        return Goal({}, {}), passed

    def _bisect(self, frontier: Frontier, best: _Trial, target: Goal) -> list[_Trial]:
        """On the logarithm of the noise allowed beyond the best mix's."""
        least = frontier.noise(best.mix)
        safe = _NEGLIGIBLE * 10 ** (-best.scores["sqnr_db"] / 10)
        risky = frontier.noise(self._choices.narrowest) - least
        if not target.met_by(self._try(self._choices.narrowest).scores) and risky > safe:
            with events.progress("Trying mixes", self._settings.auto.tries) as advance:
                for _ in range(self._settings.auto.tries):
                    middle = math.sqrt(safe * risky)
                    mix = frontier.cheapest(least + middle)
                    if mix is None or target.met_by(self._try(mix).scores):
                        safe = middle
                    else:
                        risky = middle
                    advance(1)
        passed = [trial for trial in self._trials if target.met_by(trial.scores)]
        passed.sort(key=lambda trial: (trial.spent[frontier.currency], sum(map(sum, trial.mix.values()))))
        return self._with_margin(frontier, passed, target)

    def _with_margin(self, frontier: Frontier, passed: list[_Trial], target: Goal) -> list[_Trial]:
        """The cheapest mix to pass on few samples has often been lucky, to save next to nothing."""
        cheapest, margin = passed[0], self._settings.auto.margin
        if not margin or cheapest.mix == self._choices.narrowest:
            return passed
        safer = self._try(frontier.quieter(cheapest.mix, margin * cheapest.spent[frontier.currency]))
        if not target.met_by(safer.scores):
            return passed
        return [safer, *(trial for trial in passed[1:] if trial is not safer)]

    def _try(self, mix: Mix) -> _Trial:
        for trial in self._trials:
            if trial.mix == mix:
                return trial
        plan = self._drafts.fitted(mix)
        self._trials.append(trial := _Trial(mix, self._scores(plan), self._accountant.of_plan(plan)))
        events.scalar("auto/sqnr_db", trial.scores["sqnr_db"], len(self._trials))
        return trial

    def _scores(self, plan: QuantPlan) -> dict[str, float]:
        return asdict(self._holdout.fidelity(plan)) | ({"metric": self._judge(plan)} if self._judge else {})

    def _report(self, chosen: _Trial, final: Scores, plan: QuantPlan) -> dict[str, Any]:
        floors, spent = self._choices.narrowest, self._accountant.of_plan(plan)
        noise = {node: noise_of(node, widths, self._noise) for node, widths in floors.items()}
        noisiest = sorted((node for node in noise if noise[node]), key=lambda node: -noise[node])
        return {
            "goal": {**self._goal.least, **{f"max_{name}": most for name, most in self._budgets.items()}},
            "met": self._goal.met_by(chosen.scores) and self._goal.met_by(final),
            "held_out_samples": len(self._judging),
            "held_out": chosen.scores,
            "final": final,
            **spent,
            "relative_cost": spent["bit_operations"] / (self._narrowest["bit_operations"] or 1),
            "widened_layers": sum(chosen.mix[node] != floors[node] for node in floors),
            "most_sensitive": {
                name_of(node): {"sqnr_db": -10 * math.log10(noise[node])} for node in noisiest[:_SHOWN_NODES]
            },
            "tries": [{**trial.scores, **trial.spent} for trial in self._trials],
        }

    def _announce(self, chosen: _Trial, final: Scores, report: dict[str, Any]) -> None:
        names = list(self._goal.least) or ["sqnr_db"]
        reached = describe({name: min(chosen.scores[name], final[name]) for name in names})
        layers, share = report["widened_layers"], report["wide_macs"]
        outcome = f"{reached}, with {layers} layers widened and {share:.0%} of the MACs on wide inputs"
        if report["met"]:
            events.note(f"quant=auto reached {outcome}.")
            return
        if self._choices.options and self._trials[0].mix != self._choices.widest:
            budgets = ", ".join(f"max_{name}={most:g}" for name, most in self._budgets.items())
            advice = f"The budget ({budgets}) rules out wider types; a goal set by itself has none."
        else:
            advice = "No wider type is left: try more calibration data, a learned method, or FP32 layers."
        events.warn(
            f"quant=auto cannot reach {describe(self._goal.least)}. It settled for {outcome}. {advice}"
        )
