"""The goals of `quant=auto`, and the constants of the search for wider types."""

from dataclasses import dataclass

from qforge.config.fields import setting


@dataclass
class AutoSettings:
    sqnr_db: float | None = setting(None, "Goal: the least SQNR of each output.")
    cosine: float | None = setting(None, "Goal: the least cosine of each output.", minimum=0, maximum=1)
    metric: float | None = setting(None, "Goal: the least score that `eval.metric` gives.")
    max_map_loss: float | None = setting(
        None, "Goal: the most points of mAP50-95 that a detector may lose on `eval.dataset`.", minimum=0
    )
    max_size_mb: float | None = setting(None, "Budget for the weights and constants, in MB.", minimum=0)
    max_latency_ms: float | None = setting(None, "Budget for the estimated latency.", minimum=0)
    max_wide_macs: float | None = setting(
        None, "Budget for the share of MACs whose inputs have more than 8 bits.", minimum=0, maximum=1
    )
    default_sqnr_db: float | None = setting(
        None, "With no goal and no budget: an SQNR to reach besides a good verdict."
    )
    default_wide_macs: float | None = setting(None, "The budget that goes with it.", minimum=0, maximum=1)
    slack_db: float = setting(
        1.0, "If the goal is out of reach: how much a cheaper mix may lose against the best.", minimum=0
    )
    margin: float = setting(
        0.02, "Share of the cheapest passing mix's cost that is added to buy less noise.", minimum=0
    )
    holdout: float = setting(
        0.25,
        "Share of the calibration samples that is set aside to judge by, if the dataset has no more.",
        minimum=0.01,
        maximum=0.9,
    )
    probes: int = setting(24, "The least number of random probes that measure sensitivity.", minimum=1)
    tries: int = setting(7, "Mixes tried while bisecting for the cheapest.", minimum=1)
