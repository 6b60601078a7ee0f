"""Every way to widen one node, ordered by how much noise it removes for its cost."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate

import onnx_ir as ir

from qforge.core.graph import attribute
from qforge.quant.auto.choices import Choices, Mix, Widths
from qforge.quant.auto.costs import Accountant, Spending, macs
from qforge.quant.auto.sensitivity import Noise, noise_of

_LEAST_COST = 1e-6


@dataclass(frozen=True)
class Rung:
    """One widening of one node."""

    node: ir.Node
    widths: Widths
    gain: float
    spends: Spending
    cost: float
    """As a share of what the narrowest mix costs."""


class Prices:
    """What a widening adds to the estimated latency, or to the bit-operations where there is no estimate."""

    def __init__(
        self,
        choices: Choices,
        accountant: Accountant,
        narrowest: Spending,
        latency_ms: Callable[[Mix], float] | None,
    ) -> None:
        self._accountant, self._narrowest = accountant, narrowest
        self._ms_per_operation: dict[str, float] = {}
        self._base_ms = latency_ms(choices.narrowest) if latency_ms else None
        # Each engine has its own rate, found by scheduling the model with all of that engine's nodes widened.
        for engine in dict.fromkeys(map(_engine, choices.options)) if latency_ms else ():
            wide = {node: widths for node, widths in choices.widest.items() if _engine(node) == engine}
            added = sum(self._added(n, choices.options[n][0], w)["bit_operations"] for n, w in wide.items())
            assert latency_ms and self._base_ms
            slower = max(latency_ms(choices.narrowest | wide) - self._base_ms, 0)
            self._ms_per_operation[engine] = slower / (added or 1)

    def of(self, node: ir.Node, before: Widths, after: Widths) -> tuple[Spending, float]:
        spends = self._added(node, before, after)
        if self._base_ms is None:
            return spends, spends["bit_operations"] / (self._narrowest["bit_operations"] or 1)
        spends["latency_ms"] = spends["bit_operations"] * self._ms_per_operation[_engine(node)]
        return spends, spends["latency_ms"] / self._base_ms

    def _added(self, node: ir.Node, before: Widths, after: Widths) -> Spending:
        low, high = (self._accountant.of_option(node, widths) for widths in (before, after))
        return {name: high[name] - low[name] for name in low}


def _engine(node: ir.Node) -> str:
    return "vector" if not macs(node) else "depthwise" if attribute(node, "group", 1) > 1 else "matrix"


class Ladder:
    """The mix at height k has the first k widenings applied, so each is wider than the one below it."""

    def __init__(self, choices: Choices, prices: Prices, noise: Noise, room: Mapping[str, float]) -> None:
        """`room` is what each budget has left above the narrowest mix. Rungs beyond it are left out."""
        self._floor = choices.narrowest
        rungs = [
            Rung(
                node,
                after,
                noise_of(node, before, noise) - noise_of(node, after, noise),
                *prices.of(node, before, after),
            )
            for node, before, after in choices.widenings()
        ]

        def worth(rung: Rung) -> tuple[float, float]:
            scarce = sum(rung.spends[name] / left for name, left in room.items() if left > 0)
            return -rung.gain / (scarce + rung.cost * (0.01 if room else 1) + _LEAST_COST), rung.cost

        self.rungs = list(_within(sorted(rungs, key=worth), dict(room), choices))
        self.is_cut_short = len(self.rungs) < len(rungs)
        """Whether a budget rules anything out."""

    @property
    def costs(self) -> list[float]:
        """The added cost of the mix at each height."""
        return [0.0, *accumulate(rung.cost for rung in self.rungs)]

    def mix(self, height: int, spare_cost: float = 0) -> Mix:
        """`spare_cost` is spent on whichever higher rungs fit into it."""
        mix = dict(self._floor)
        for place, rung in enumerate(self.rungs):
            if place >= height:
                if not (rung.gain > 0 and rung.cost < spare_cost):
                    continue
                spare_cost -= rung.cost
            mix[rung.node] = Widths(*map(max, mix[rung.node], rung.widths))
        return mix


def _within(rungs: list[Rung], room: dict[str, float], choices: Choices) -> Iterable[Rung]:
    """The rungs that fit the budgets. One that skips a width waits for the rung that pays for it."""
    reached, waiting = choices.narrowest, []
    for rung in rungs:
        waiting.append(rung)
        while ready := next((r for r in waiting if choices.is_next(r.node, reached[r.node], r.widths)), None):
            waiting.remove(ready)
            if all(ready.spends[name] <= left + 1e-12 for name, left in room.items()):
                room = {name: left - ready.spends[name] for name, left in room.items()}
                reached[ready.node] = Widths(*map(max, reached[ready.node], ready.widths))
                yield ready
