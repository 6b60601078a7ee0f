"""What the user asked for: scores to reach, and budgets to keep."""

from collections.abc import Mapping
from dataclasses import dataclass

from qforge.config.auto import AutoSettings
from qforge.core.errors import UserError
from qforge.core.scheme import Scheme
from qforge.quant.auto.costs import Spending

Scores = Mapping[str, float]
"""By the name of the goal's key. Higher is better."""


@dataclass(frozen=True)
class Goal:
    least: Scores
    budgets: Mapping[str, float]
    """By key of `Spending`."""
    is_default: bool = False

    def met_by(self, scores: Scores) -> bool:
        return all(scores[name] >= least for name, least in self.least.items())


def read_goal(settings: AutoSettings, scheme: Scheme, has_judge: bool) -> Goal:
    least = {"sqnr_db": settings.sqnr_db, "cosine": settings.cosine, "metric": settings.metric}
    budgets = {
        "size_mb": settings.max_size_mb,
        "latency_ms": settings.max_latency_ms,
        "wide_macs": settings.max_wide_macs,
    }
    if settings.metric is not None and not has_judge:
        raise UserError("quant.auto.metric needs your function in eval.metric, and its data in eval.dataset.")
    if settings.max_latency_ms is not None and scheme.latency_ms is None:
        raise UserError(
            f"quant.auto.max_latency_ms: there is no latency model for {scheme.name}."
            " quant.auto.max_wide_macs limits the share of slow MACs instead."
        )
    goal = Goal(*({k: v for k, v in given.items() if v is not None} for given in (least, budgets)))  # type: ignore[arg-type]
    if goal.least or goal.budgets:
        return goal
    return Goal({"sqnr_db": settings.default_sqnr_db}, {"wide_macs": settings.default_wide_macs}, True)


def affordable_budgets(goal: Goal, spent: Spending) -> dict[str, float]:
    """If the narrowest mix has `spent` more, the default budget gives way, and the user's is an error."""
    for name, budget in goal.budgets.items():
        if spent[name] > budget and not goal.is_default:
            raise UserError(
                f"quant.auto.max_{name} is {budget:g}, but the narrowest mix already takes {spent[name]:.4g}."
                " quant=auto only widens: start lower, with quant.weight_bits, quant.activation_bits"
                " or fewer quant.layer_configs."
            )
    return {name: max(budget, spent[name]) for name, budget in goal.budgets.items()}


def describe(scores: Scores) -> str:
    forms = {"sqnr_db": "SQNR {:.1f} dB", "cosine": "cosine {:.6g}", "metric": "metric {:.6g}"}
    return " and ".join(forms[name].format(score) for name, score in scores.items())
