"""The mixes worth trying: within the budgets, each is the cheapest for its predicted noise."""

from collections.abc import Mapping
from itertools import compress

import numpy as np

from qforge.quant.auto.choices import Choices, Mix
from qforge.quant.auto.costs import Accountant, Spending, macs
from qforge.quant.auto.drafts import Drafts
from qforge.quant.auto.knapsack import Limit, pick
from qforge.quant.auto.sensitivity import Noise, noise_of

_TIE = 1e-6  # of the dearest option, for each bit: what buys nothing is not widened
_ROUNDING = 1e-3


class Frontier:
    def __init__(
        self,
        choices: Choices,
        drafts: Drafts,
        accountant: Accountant,
        noise: Noise,
        budgets: Mapping[str, float],
    ) -> None:
        """`budgets` are by key of `Spending`, and the narrowest mix keeps them."""
        self._choices, self._drafts, self._accountant, self._budgets = choices, drafts, accountant, budgets
        self._options = [(node, widths) for node, options in choices.options.items() for widths in options]
        self._noise = np.array([noise_of(node, widths, noise) for node, widths in self._options])
        floors = choices.narrowest
        prices = [
            (accountant.of_option(node, widths), accountant.of_option(node, floors[node]))
            for node, widths in self._options
        ]
        self._extra = {
            name: np.array([own[name] - low[name] for own, low in prices]) for name in prices[0][0]
        }
        spent = self._spent(floors)
        self._room = {name: budget - spent[name] for name, budget in budgets.items()}
        if "latency_ms" in budgets:
            self._extra["latency_ms"] = self._extra_latency(spent["latency_ms"])
        self.currency = "latency_ms" if "latency_ms" in budgets else "bit_operations"
        """The key of `Spending` by which a mix is cheap."""
        cost = self._extra[self.currency]
        added_bits = np.array([sum(widths) - sum(floors[node]) for node, widths in self._options])
        self._cost = cost / (cost.max() or 1) + _TIE * added_bits

    def noise(self, mix: Mix) -> float:
        return float(self._noise[self._picked(mix)].sum())

    def quietest(self) -> Mix:
        """The widest mix if the budgets allow it: it also covers noise that no gradient shows."""
        if not self._overspent(self._choices.widest):
            return self._choices.widest
        return self._quietest([]) or self._choices.narrowest

    def quieter(self, mix: Mix, extra_cost: float) -> Mix:
        cost = self._extra[self.currency]
        return self._quietest([(cost, cost[self._picked(mix)].sum() + extra_cost)]) or mix

    def cheapest(self, allowed_noise: float) -> Mix | None:
        return self._solve(self._cost, [(self._noise, allowed_noise)])

    def _picked(self, mix: Mix) -> list[bool]:
        return [mix[node] == widths for node, widths in self._options]

    def _quietest(self, limits: list[Limit]) -> Mix | None:
        quietest = self._solve(self._noise, limits)
        return quietest and (self.cheapest(self.noise(quietest) * (1 + _ROUNDING)) or quietest)

    def _solve(self, objective: np.ndarray, limits: list[Limit]) -> Mix | None:
        """Prices leave out the nodes that only move data, so the room shrinks until the real plan fits."""
        counts = [len(options) for options in self._choices.options.values()]
        room, caution = dict(self._room), 1
        while True:
            picked = pick(counts, objective, [*limits, *((self._extra[name], room[name]) for name in room)])
            if picked is None:
                return None
            mix = dict(self._options[index] for index in picked)
            if not (overspent := self._overspent(mix)):
                return mix
            for name, excess in overspent.items():
                room[name] = min(room[name], self._extra[name][picked].sum()) - excess * caution
            caution *= 2

    def _overspent(self, mix: Mix) -> dict[str, float]:
        if not self._budgets:
            return {}
        spent = self._spent(mix)
        return {name: spent[name] - budget for name, budget in self._budgets.items() if spent[name] > budget}

    def _spent(self, mix: Mix) -> Spending:
        return self._accountant.of_plan(self._drafts.rough(mix))

    def _extra_latency(self, narrowest_ms: float) -> np.ndarray:
        """Bit-operations at two rates, as products and other ops run on different engines.

        Each rate comes from the estimate for a plan with all the nodes of its kind widened.
        """
        operations, widest = self._extra["bit_operations"], self._choices.widest
        multiplies = np.array([macs(node) > 0 for node, _ in self._options])
        is_widest = np.array([widths == widest[node] for node, widths in self._options])
        extra = np.zeros(len(operations))
        for kind in (multiplies, ~multiplies):
            if added := operations[kind & is_widest].sum():
                mix = self._choices.narrowest | dict(compress(self._options, kind & is_widest))
                extra[kind] = operations[kind] / added * max(self._spent(mix)["latency_ms"] - narrowest_ms, 0)
        return extra
