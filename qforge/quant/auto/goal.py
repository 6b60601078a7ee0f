"""What a mix must achieve: a good verdict, or the scores and budgets that the user asked for."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from qforge.config.schema import QuantConfig
from qforge.core.errors import UserError
from qforge.core.metric_names import is_error, merit
from qforge.core.scheme import Scheme
from qforge.quant.auto.costs import Spending

Scores = Mapping[str, float]
"""Higher is better. Besides the keys of a goal: `headroom_db`, `safety_db` and `intact`, from the verdict."""


@dataclass(frozen=True)
class Goal:
    least: Scores
    budgets: Mapping[str, float] = field(default_factory=dict)
    """By key of `Spending`."""
    is_default: bool = False

    def met_by(self, scores: Scores) -> bool:
        """The goal is never met while any part of an output is ruined."""
        return all(scores[name] >= least for name, least in self.least.items()) and bool(scores["intact"])

    @property
    def aim(self) -> "Goal":
        """The stricter goal for drafts: a mix that only just passes may fail on other samples."""
        return Goal({**self.least, "safety_db": 0} if "headroom_db" in self.least else self.least)

    def for_metric(self, name: str) -> "Goal":
        """If the user's metric is an error, `quant.auto.metric` is the most that it may be."""
        others = dict(self.least)
        return replace(self, least=metric_score(name, others.pop("metric")) | others)


def metric_score(name: str, value: float) -> dict[str, float]:
    return {"minus_metric" if is_error(name) else "metric": merit(name, value)}


def read_goal(settings: QuantConfig, scheme: Scheme, has_metric: bool) -> Goal:
    auto = settings.auto
    if not settings.enable_auto:
        return Goal({"headroom_db": 0}, is_default=True)
    if auto.metric is not None and not has_metric:
        raise UserError("quant.auto.metric needs your function in eval.metric, and its data in eval.dataset.")
    if auto.max_latency_ms is not None and scheme.latency_ms is None:
        raise UserError(
            f"quant.auto.max_latency_ms: there is no latency model for {scheme.name}."
            " quant.auto.max_wide_macs limits the share of slow MACs instead."
        )
    least = _given(sqnr_db=auto.sqnr_db, cosine=auto.cosine, metric=auto.metric)
    if auto.max_map_loss is not None:
        least["map_change"] = -auto.max_map_loss
    budgets = _given(size_mb=auto.max_size_mb, latency_ms=auto.max_latency_ms, wide_macs=auto.max_wide_macs)
    if least or budgets:
        return Goal(least, budgets)
    return Goal(
        _given(headroom_db=0, sqnr_db=auto.default_sqnr_db), _given(wide_macs=auto.default_wide_macs), True
    )


def affordable_budgets(goal: Goal, spent: Spending) -> dict[str, float]:
    """If even the narrowest mix is over a budget, a default one is raised and the user's is an error."""
    for name, budget in goal.budgets.items():
        if spent[name] > budget and not goal.is_default:
            raise UserError(
                f"quant.auto.max_{name} is {budget:g}, but the narrowest mix already takes {spent[name]:.4g}."
                " quant=auto only widens: start lower, with quant.weight_bits, quant.activation_bits,"
                " quant.protect=false or fewer quant.layer_configs."
            )
    return {name: max(budget, spent[name]) for name, budget in goal.budgets.items()}


def describe(scores: Scores) -> str:
    forms = {"sqnr_db": "SQNR {:.1f} dB", "cosine": "cosine {:.6g}", "metric": "metric {:.6g}"}
    forms |= {"map_change": "a change in mAP of {:+.2f}", "minus_metric": "a negated metric of {:.6g}"}
    verdict = "a good verdict" if scores.get("headroom_db", 0) >= 0 else "a verdict that is not good"
    return " and ".join(forms.get(name, verdict).format(score) for name, score in scores.items())


def _given(**values: float | None) -> dict[str, float]:
    return {name: value for name, value in values.items() if value is not None}
