"""The goals of `quant=auto`, and the constants of the search for wider types."""

from dataclasses import dataclass

from qforge.config.fields import setting


@dataclass
class AutoSettings:
    sqnr_db: float | None = setting(None, "Goal: the least SQNR of each output.")
    cosine: float | None = setting(None, "Goal: the least cosine of each output.", minimum=0, maximum=1)
    metric: float | None = setting(None, "Goal: the worst figure that `eval.metric` may give.")
    max_map_loss: float | None = setting(
        None, "Goal: the most points of mAP50-95 that a detector may lose.", minimum=0
    )
    max_size_mb: float | None = setting(
        None, "Budget: the size of the weights and constants, in MB.", minimum=0
    )
    max_latency_ms: float | None = setting(
        None, "Budget: the estimated latency. Only Axera's chips have one.", minimum=0
    )
    max_wide_macs: float | None = setting(
        None, "Budget: the share of MACs whose inputs have more than 8 bits.", minimum=0, maximum=1
    )
    default_sqnr_db: float | None = setting(
        None, "If no goal or budget is set: an SQNR to reach besides a good verdict."
    )
    default_wide_macs: float | None = setting(
        None, "If no goal or budget is set: a budget for the share of wide MACs.", minimum=0, maximum=1
    )
    slack_db: float = setting(
        1.0, "If the goal is out of reach, a cheaper mix may be this much worse than the best.", minimum=0
    )
    margin: float = setting(
        0.02, "The extra share of cost that is spent once a mix passes, to make it safer.", minimum=0
    )
    holdout: float = setting(
        0.25,
        "The share of the calibration samples held out for the verdict, if there are no others.",
        minimum=0.01,
        maximum=0.9,
    )
    probes: int = setting(
        24, "The fewest backward passes used to estimate each layer's effect on the outputs.", minimum=1
    )
    tries: int = setting(7, "The most mixes that are tried in looking for the cheapest.", minimum=1)
