"""The arithmetic of charts. Positions are percentages, so a chart fits any width without scaling text."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    upright: bool = False
    """It runs from the bottom up, against SVG's y."""
    most_ticks: int = 6
    least_step: float = 0.0

    @classmethod
    def around(cls, values: Iterable[float], *, upright: bool = False) -> "Axis":
        """An axis that covers the values with a margin, so that no mark sits on the frame."""
        ordered = sorted(values)
        low, high = ordered[0], ordered[-1]
        margin = 0.08 * (high - low) if not math.isclose(low, high) else 0.05 * abs(low) or 1
        return cls(low - margin, high + margin, upright)

    def at(self, value: float) -> float:
        """The value's position in %. A value beyond an end is drawn at that end."""
        share = min(max((value - self.low) / (self.high - self.low), 0), 1)
        return round(100 * (1 - share if self.upright else share), 2)

    def length(self, start: float, end: float) -> float:
        return round(abs(self.at(end) - self.at(start)), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """The position and the label of each round number."""
        rough = max((self.high - self.low) / self.most_ticks, self.least_step)
        power = 10.0 ** math.floor(math.log10(rough))
        step = power * next(factor for factor in (1, 2, 5, 10) if factor * power >= rough)
        multiples = range(math.ceil(self.low / step), math.floor(self.high / step + 1e-9) + 1)
        unit, letter = next(
            (each for each in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if step >= each[0] / 2), (1, "")
        )
        return [(self.at(n * step), f"{n * step / unit:.8g}{letter}" if n else "0") for n in multiples]


def line(points: Iterable[tuple[float, float]], x: Axis, y: Axis) -> str:
    """An SVG path in a box of 100 by 100, as are those below."""
    return "M" + "L".join(f"{x.at(across):g} {y.at(up):g}" for across, up in points)


def bands(spans: Iterable[tuple[float, float]], x: Axis) -> str:
    return "".join(f"M{x.at(start):g} 0V100H{x.at(end):g}V0z" for start, end in spans)


def bars(counts: Sequence[int]) -> str:
    """Heights are logarithmic, or the rare values that set a range would not show."""
    top, width = math.log1p(max(counts)) or 1, 100 / len(counts)
    steps = (f"V{100 - 96 * math.log1p(n) / top:.0f}H{(i + 1) * width:.1f}" for i, n in enumerate(counts))
    return f"M0 100{''.join(steps)}V100z"
