"""The search for a mix of types: while the goal is not met, it widens what gains most for its cost."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from qforge.config.schema import LayerConfig, QuantConfig
from qforge.core import events
from qforge.core.graph import Samples, name_of
from qforge.core.plan import QuantPlan
from qforge.core.scheme import Scheme
from qforge.engine.network import Network
from qforge.quant.auto.choices import Choices, Mix
from qforge.quant.auto.costs import Accountant, Spending
from qforge.quant.auto.drafts import Drafts
from qforge.quant.auto.goal import Goal, Scores, affordable_budgets, describe
from qforge.quant.auto.ladder import Ladder, Prices
from qforge.quant.auto.sensitivity import Noise, measure_noise, noise_of
from qforge.quant.probing import OutputWeights, Probe
from qforge.quant.protection.structure import USUAL_BITS
from qforge.quant.quantize import quantize

_RETRIES = 2
_NEAR_DB = 3.0
_CLOSE_ENOUGH = 0.025  # of the narrowest mix's cost
_SHOWN_NODES = 10


class Referee(Protocol):
    """What the search needs from `analysis.judge`, which it may not import."""

    samples: int
    weights: OutputWeights
    """Which errors in the outputs the search should lower."""

    def scores(self, plan: QuantPlan, quick: bool = False) -> Scores:
        """`quick` allows it to use only some of its samples."""


@dataclass(frozen=True)
class Outcome:
    plan: QuantPlan
    layer_configs: list[LayerConfig] = field(default_factory=list)
    """The user's entries, then ours."""
    widened: list[str] = field(default_factory=list)
    report: dict[str, Any] | None = None
    """For `quant=auto`."""


class _Try(NamedTuple):
    scores: Scores
    spent: Spending
    lender: QuantPlan | None
    """The plan that lent its weights. Tries are keyed on its id, which must not be reused."""


class Search:
    def __init__(
        self,
        network: Network,
        samples: Samples,
        settings: QuantConfig,
        scheme: Scheme,
        goal: Goal,
        referee: Referee,
        seed: int,
        work_folder: Path,
    ) -> None:
        self._network, self._samples, self._settings, self._scheme = network, samples, settings, scheme
        self._goal, self._referee, self._seed, self._work_folder = goal, referee, seed, work_folder
        self._choices = Choices(network.model.graph, settings, scheme)
        self._drafts = Drafts(network, self._choices, samples, settings, referee.weights)
        latency = scheme.latency_ms if "latency_ms" in goal.budgets else None  # it compiles the model
        self._accountant = Accountant(network.model, self._choices.floor, latency, scheme.one_type_an_op)
        self._budgets = affordable_budgets(goal, self._narrowest) if goal.budgets else {}
        self._noise: Noise = {}
        self._tries: dict[tuple[object, ...], _Try] = {}
        self._budget_binds = False

    def run(self) -> Outcome:
        """Chooses a mix from drafts, then quantizes it in full. If that falls short, it chooses again."""
        settings, goal = self._settings, self._goal
        if not self._choices.options:
            if settings.enable_auto:
                events.warn(
                    "quant=auto has nothing to choose: every layer is set already, or as wide as can be."
                )
            return self._outcome({}, self._quantize({}))
        self._drafts.observe_for_every_mix()  # now, or widening anything would take a second calibration
        plan = self._quantize(mix := self._first_mix())
        # If the user chose narrow weights, wider activations would not win back what those lose.
        may_retry = goal.least and (settings.enable_auto or settings.weight_bits >= USUAL_BITS)
        for _ in range(_RETRIES if may_retry else 0):
            if goal.met_by(self._referee.scores(plan)) or (wider := self._next_mix(mix, plan)) is None:
                break
            mix, plan = wider, self._quantize(wider)
        return self._outcome(mix, plan)

    def _quantize(self, mix: Mix) -> QuantPlan:
        given = self._network, self._samples, self._settings, self._scheme
        annotation = self._drafts.calibrated(mix)
        return quantize(*given, self._seed, self._work_folder, annotation, self._referee.weights)

    def _first_mix(self) -> Mix:
        """The drafts here have float weights, which cost nothing and score close to the solver's."""
        goal, floor = self._goal, self._choices.narrowest
        if not goal.least:
            ladder = self._ladder(sees_weights=True)
            return ladder.mix(len(ladder.rungs))
        scores = self._drafted(floor)
        # A near miss on a few samples may be chance, so check all of them before paying for wider types.
        if goal.is_default and -_NEAR_DB < scores["headroom_db"] < 0:
            scores = self._referee.scores(self._drafts.calibrated(floor).plan)
        if goal.met_by(scores):
            return floor
        return self._climb(self._ladder(sees_weights=False), self._drafted)

    def _next_mix(self, failed: Mix, plan: QuantPlan) -> Mix | None:
        """None if no wider mix would do much better."""
        real, drafted = self._referee.scores(plan), self._drafted(failed)
        weights_matter_most = drafted[self._yardstick] - real[self._yardstick] > _NEAR_DB

        def scores(mix: Mix) -> Scores:
            if weights_matter_most:
                return self._drafted(mix, plan)
            # The plan's weights were fitted to noisier inputs, and would hide the gain from wider ones. So
            # use float weights, and subtract what quantizing them lost last time.
            return {
                key: value - max(drafted[key] - real[key], 0) for key, value in self._drafted(mix).items()
            }

        wider = self._climb(self._ladder(weights_matter_most), scores)
        return wider if wider != failed and self._improves(scores(wider), real) else None

    def _drafted(self, mix: Mix, lender: QuantPlan | None = None) -> Scores:
        """Scores a draft with the weights of `lender`, or else with float weights on a few samples."""
        if (key := (id(lender), *mix.values())) not in self._tries:
            annotation = self._drafts.calibrated(mix)
            plan = self._drafts.borrowing(mix, lender.weights) if lender else annotation.plan
            scores = self._referee.scores(plan, quick=lender is None)
            self._tries[key] = _Try(scores, self._accountant.of_mix(annotation), lender)
            events.scalar("auto/sqnr_db", scores["sqnr_db"], len(self._tries))
        return self._tries[key].scores

    def _climb(self, ladder: Ladder, scores: Callable[[Mix], Scores]) -> Mix:
        with events.progress("Trying wider types", self._settings.auto.tries) as advance:
            height = self._lowest_passing(ladder, lambda height: scores(ladder.mix(height)), advance)
        return ladder.mix(height, self._settings.auto.margin * (1 + ladder.costs[height]) * bool(height))

    def _improves(self, new: Scores, old: Scores) -> bool:
        key = self._yardstick
        return self._goal.met_by(new) or new[key] > old[key] + self._settings.auto.slack_db

    @property
    def _yardstick(self) -> str:
        return "safety_db" if "headroom_db" in self._goal.least else "sqnr_db"

    def _lowest_passing(
        self, ladder: Ladder, scores: Callable[[int], Scores], advance: events.Advance
    ) -> int:
        """Bisects on the square root of the cost, as the answer is usually among the cheap mixes."""
        costs, target = ladder.costs, self._goal.aim
        low, high = 0, len(ladder.rungs)
        if not target.met_by(best := scores(high)):
            key, self._budget_binds = self._yardstick, ladder.is_cut_short
            near_best = Goal({key: best[key] - self._settings.auto.slack_db})
            target = Goal({**self._goal.least, **near_best.least}) if self._goal.met_by(best) else near_best
            if not best["intact"]:
                return high if self._improves(best, scores(0)) else 0
            if target.met_by(scores(0)):
                return 0
        for _ in range(self._settings.auto.tries):
            if high - low < 2 or costs[high] - costs[low] < _CLOSE_ENOUGH:
                break
            halfway = ((math.sqrt(costs[low]) + math.sqrt(costs[high])) / 2) ** 2
            middle = min(max(bisect_left(costs, halfway), low + 1), high - 1)
            low, high = (low, middle) if target.met_by(scores(middle)) else (middle, high)
            advance(1)
        return high

    def _ladder(self, sees_weights: bool) -> Ladder:
        if not self._noise:
            probe = Probe(self._network, self._samples, self._settings, self._referee.weights)
            self._noise = self._network.retrying(
                lambda: measure_noise(probe, self._choices, self._drafts, self._settings)
            )
        noise = {
            source: each for source, each in self._noise.items() if sees_weights or source.part != "weight"
        }
        room, caution = {name: budget - self._narrowest[name] for name, budget in self._budgets.items()}, 1
        # Prices leave out the nodes that only move data, so the room shrinks until the real plan fits.
        while True:
            ladder = Ladder(self._choices, self._prices, noise, room)
            spent = self._spent(ladder.mix(len(ladder.rungs))) if room else {}
            excess = {name: spent[name] - most for name, most in self._budgets.items() if spent[name] > most}
            if not excess:
                return ladder
            for name, amount in excess.items():
                priced = sum(rung.spends[name] for rung in ladder.rungs)
                room[name] = min(room[name], priced) - amount * caution
            caution *= 2

    @cached_property
    def _prices(self) -> Prices:
        model, estimate = self._network.model, self._scheme.latency_ms
        latency_ms = (lambda mix: estimate(model, self._drafts.rough(mix))) if estimate else None
        return Prices(self._choices, self._accountant, self._narrowest, latency_ms)

    @cached_property
    def _narrowest(self) -> Spending:
        return self._spent(self._choices.narrowest)

    def _spent(self, mix: Mix) -> Spending:
        return self._accountant.of_plan(self._drafts.rough(mix))

    def _outcome(self, mix: Mix, plan: QuantPlan) -> Outcome:
        widened = [name_of(node) for node, widths in self._choices.narrowest.items() if mix[node] != widths]
        report = self._report(plan, len(widened)) if self._settings.enable_auto else None
        return Outcome(plan, self._choices.settings_for(mix).layer_configs, widened, report)

    def _report(self, plan: QuantPlan, widened: int) -> dict[str, Any]:
        final, spent, goal = self._referee.scores(plan), self._accountant.of_plan(plan), self._goal
        noise = {
            node: noise_of(node, widths, self._noise) for node, widths in self._choices.narrowest.items()
        }
        noisiest = sorted((node for node in noise if noise[node]), key=lambda node: -noise[node])
        reached = describe({name: final[name] for name in goal.least or ["sqnr_db"]})
        share = spent["wide_macs"]
        outcome = f"{reached}, with {widened} layers widened and {share:.0%} of the MACs on wide inputs"
        if goal.met_by(final):
            events.note(f"quant=auto reached {outcome}.")
        else:
            events.warn(
                f"quant=auto cannot reach {describe(goal.least) or 'a working model'}. "
                f"It settled for {outcome}. {self._advice(final)}"
            )
        return {
            "goal": {**goal.least, **{f"max_{name}": most for name, most in self._budgets.items()}},
            "met": goal.met_by(final),
            "held_out_samples": self._referee.samples,
            "held_out": final,
            "final": final,
            **spent,
            "relative_cost": spent["bit_operations"] / (self._narrowest["bit_operations"] or 1),
            "widened_layers": widened,
            "most_sensitive": {
                name_of(n): {"sqnr_db": -10 * math.log10(noise[n])} for n in noisiest[:_SHOWN_NODES]
            },
            "tries": [{**each.scores, **each.spent} for each in self._tries.values()],
        }

    def _advice(self, final: Scores) -> str:
        ruined = "" if final["intact"] else "A part of the output is ruined. "
        if self._budget_binds and not self._goal.met_by(
            self._referee.scores(self._drafts.rough(self._choices.widest))
        ):
            self._budget_binds = False
        if self._budget_binds:
            budgets = ", ".join(f"max_{name}={most:g}" for name, most in self._budgets.items())
            return f"{ruined}The widest types would reach it, but the budget ({budgets}) rules them out."
        return f"{ruined}Wider types would not reach it: try more data, a learned method, or FP32 layers."
