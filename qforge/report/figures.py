"""A build in a few numbers and a flat list of settings, as the pages and TensorBoard all name them."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

# No real figure is this large; it keeps out NaN, infinity, and what would overflow FP32 or a mean.
_HUGE = 1e30
_LEAVE_NO_TRACE = ("output_dir", "work_dir", "resume", "cache")
"""The settings that say where and how a build runs, but do not change its result."""


@dataclass(frozen=True)
class Figure:
    title: str
    form: str = ".4g"
    is_cost: bool = False
    """Less is better."""
    is_minor: bool = False
    """Tables leave it out unless they are asked."""


MAP_TITLES = {"": "mAP", "mask_": "Mask mAP", "pose_": "Pose mAP"}
"""The title of each kind of mAP, by the prefix of its keys."""

_OF_THE_TASK = {
    "top1": Figure("Top-1 (%)", ".1f"),
    "float_top1": Figure("Float top-1 (%)", ".1f", is_minor=True),
    **{
        name: figure
        for kind, title in MAP_TITLES.items()
        for name, figure in {
            f"{kind}map": Figure(f"{title}50-95", ".1f"),
            f"{kind}map_margin": Figure(f"{title} margin (±)", ".1f", is_cost=True, is_minor=bool(kind)),
            f"{kind}map50": Figure(f"{title}50", ".1f", is_minor=bool(kind)),
            f"float_{kind}map": Figure(f"{title}50-95 in float", ".1f", is_minor=True),
            f"float_{kind}map50": Figure(f"{title}50 in float", ".1f", is_minor=True),
        }.items()
    },
    "agreement": Figure("Agreement (%)", ".1f"),
    "headroom_db": Figure("Headroom (dB)", ".1f", is_minor=True),
}
_FIGURES = _OF_THE_TASK | {
    "sqnr_db": Figure("SQNR (dB)", ".1f"),
    "cosine": Figure("Cosine", ".5f", is_minor=True),
    "latency_ms": Figure("Estimated latency (ms)", is_cost=True),
    "wide_macs": Figure("Wide MACs", ".0%", is_cost=True, is_minor=True),
    "weight_bytes": Figure("Weights (bytes)", ",.0f", is_cost=True),
    "seconds": Figure("Build time (s)", ".1f", is_cost=True),
}


def describe(name: str) -> Figure:
    if name.startswith("search."):
        inner = describe(name.removeprefix("search."))
        return replace(inner, title=f"{inner.title}, search split")
    return _FIGURES.get(name) or Figure(name.removeprefix("metric."))


def model_outputs(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """The figures of each output. The tensors that the CPU reads stand in if none has a fixed shape."""
    outputs = metrics["outputs"]
    return {name: each for name, each in outputs.items() if not each.get("read_by_cpu")} or outputs


def figures_of(metrics: Mapping[str, Any]) -> dict[str, float]:
    """The main figures in `metrics.json`. Of several outputs, the worst one is taken."""
    found = {name: metrics.get(name) for name in (*_OF_THE_TASK, "wide_macs")}
    found |= {f"metric.{name}": both["quantized"] for name, both in metrics.get("metric", {}).items()}
    for name in ("sqnr_db", "cosine"):
        each = [output[name] for output in model_outputs(metrics).values()]
        found[name] = None if None in each else min(each, default=None)
    found["latency_ms"] = metrics.get("latency_ms")
    found["weight_bytes"] = metrics.get("sizes", {}).get("weight_bytes")
    if "search" in metrics:
        found |= {f"search.{name}": value for name, value in figures_of(metrics["search"]).items()}
    return {name: float(value) for name, value in found.items() if value is not None and abs(value) < _HUGE}


def settings_of(config: Mapping[str, Any]) -> dict[str, bool | float | str]:
    """By dotted key, from a config as plain data. `quant` stands for all the methods' switches."""
    kept = {key: value for key, value in config.items() if key not in _LEAVE_NO_TRACE}
    others = {key: value for key, value in _flattened(kept) if not key.startswith("quant.enable_")}
    return {"quant": _method(config["quant"]), **others}


def spelt(setting: bool | float | str) -> str:
    return setting if isinstance(setting, str) else json.dumps(setting)


def score(value: float | None) -> str:
    return "not a number" if value is None else f"{value:.4g}"


def size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def _method(quant: Mapping[str, Any]) -> str:
    """The methods that are switched on, joined by "+" and named as their presets are."""
    names = {"solver": "solve", "easy_quant": "easyquant", "smooth_quant": "smoothquant"}
    switches = [key.removeprefix("enable_") for key, on in quant.items() if key.startswith("enable_") and on]
    return "+".join(sorted(names.get(name, name) for name in switches)) or quant["calibration_method"].lower()


def _flattened(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, bool | float | str]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, bool | int | float | str):
            yield f"{prefix}{key}", value
        else:
            yield f"{prefix}{key}", json.dumps(value, ensure_ascii=False)
