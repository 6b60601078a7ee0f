"""The mixes worth trying: within the budgets, each is the cheapest for its predicted noise."""

from collections.abc import Mapping

import numpy as np

from qforge.quant.auto.choices import Choices, Mix
from qforge.quant.auto.costs import Accountant, Spending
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
        """`budgets` are by field of `Spending`, and the narrowest mix keeps them."""
        self._choices, self._drafts, self._accountant, self._budgets = choices, drafts, accountant, budgets
        self._options = [(node, widths) for node, options in choices.options.items() for widths in options]
        self._noise = np.array([noise_of(node, widths, noise) for node, widths in self._options])
        floors = choices.narrowest
        extras = [
            np.subtract(accountant.of_option(node, widths), accountant.of_option(node, floors[node]))
            for node, widths in self._options
        ]
        self._extra = dict(zip(Spending._fields, np.maximum(extras, 0).T, strict=True))
        cost = self._extra["latency_ms" if "latency_ms" in budgets else "bit_operations"]
        added_bits = np.array([sum(widths) - sum(floors[node]) for node, widths in self._options])
        self._cost = cost / (cost.max() or 1) + _TIE * added_bits
        spent = accountant.of_plan(drafts.rough(floors))._asdict()
        self._room = {name: budget - spent[name] for name, budget in budgets.items()}

    def noise(self, mix: Mix) -> float:
        return float(self._noise[[mix[node] == widths for node, widths in self._options]].sum())

    def quietest(self) -> Mix:
        """The widest mix if the budgets allow it: it also covers noise that no gradient shows."""
        if not self._overspent(self._choices.widest):
            return self._choices.widest
        quietest = self._solve(self._noise, []) or self._choices.narrowest
        return self.cheapest(self.noise(quietest) * (1 + _ROUNDING)) or quietest

    def cheapest(self, allowed_noise: float) -> Mix | None:
        return self._solve(self._cost, [(self._noise, allowed_noise)])

    def _solve(self, objective: np.ndarray, limits: list[Limit]) -> Mix | None:
        """The options' prices do not quite add up to a plan's, so the room shrinks until the plan fits."""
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
        spent = self._accountant.of_plan(self._drafts.rough(mix))._asdict()
        return {name: spent[name] - budget for name, budget in self._budgets.items() if spent[name] > budget}
