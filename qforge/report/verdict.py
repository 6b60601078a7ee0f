"""The verdict and its figures in words, for the console and the top of the report."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from qforge.core.messages import counted
from qforge.report.figures import MAP_TITLES, figures_of, model_outputs, score, size

HEADLINES = {
    "good": "Good: the model still does its job",
    "degraded": "Degraded: the model has lost accuracy",
    "broken": "Broken: the model does not work",
    None: "No verdict: there was no data to judge by",
}


class Tile(NamedTuple):
    title: str
    value: str
    remark: str


def verdict_line(metrics: Mapping[str, Any]) -> str:
    if "verdict" not in metrics:
        return "Verdict: none, as there was no data to judge by. To get one, set eval.dataset."
    return f"Verdict: {metrics['verdict']} ({metrics['task']}). {metrics['reason']}"


def protection_lines(metrics: Mapping[str, Any]) -> list[str]:
    """What was widened or moved to the CPU, why, and what that costs."""
    account = metrics.get("protection", {})
    changes = account.get("changes", [])
    lines = [
        f"{each['form']} for {each['reason']} ({counted(len(each['nodes']), 'node')})" for each in changes
    ]
    cost = f"{metrics['wide_macs']:.0%} of the multiplications have inputs of more than 8 bits"
    if before := account.get("unprotected_latency_ms"):
        cost += f"; latency is {metrics['latency_ms'] / before:.2f} times the unprotected model's"
        cost += ", not counting the CPU" * any(each["form"] == "the CPU" for each in changes)
    return [*lines, cost] if lines else []


def vendor_rows(metrics: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Where the vendor's compiler put the layers, and how its simulator compares with our plan."""
    if layers := metrics.get("compiled_layers"):
        on_cpu = Counter(layer["op"] for layer in layers if layer["unit"] == "CPU")
        kinds = ", ".join(f"{count} {op}" for op, count in on_cpu.most_common()) or "none"
        yield "Compiled layers", f"{len(layers) - on_cpu.total()} on the NPU; on the CPU, {kinds}"
    if check := metrics.get("simulator"):
        equal = min(output["equal"] for output in check["outputs"].values())
        finding = "agrees with" if check["passed"] else "STRAYS from"
        gap = "infinite" if check["gap"] is None else f"{check['gap']:.2f}"
        yield (
            "Simulator",
            f"{check['tool']} {finding} our plan on {counted(check['samples'], 'sample')}: "
            f"{equal:.1f}% of the values are equal, and the gap is {gap} (at most {check['tolerance']:g})",
        )


def map_change(metrics: Mapping[str, Any], key: str) -> str:
    return f"{metrics[key] - metrics[f'float_{key}']:+.1f} ± {metrics[f'{key}_margin']:.1f}"


def tiles(metrics: Mapping[str, Any]) -> Iterator[Tile]:
    figures = figures_of(metrics)
    for name, both in metrics.get("metric", {}).items():
        yield Tile(name, score(both["quantized"]), f"float {score(both['float'])}")
    if "top1" in figures:
        yield Tile("Top-1", f"{figures['top1']:.1f}%", f"float {figures['float_top1']:.1f}%")
    for kind, title in MAP_TITLES.items():
        if (key := f"{kind}map") in figures:
            change = map_change(figures, key).replace(" ", "\N{NO-BREAK SPACE}")
            remark = f"float {figures[f'float_{key}']:.1f}, so {change}"
            yield Tile(f"{title}50-95", f"{figures[key]:.1f}", remark)
    if "map50" in figures:
        yield Tile("mAP50", f"{figures['map50']:.1f}", f"float {figures['float_map50']:.1f}")
    if "agreement" in figures:
        yield Tile("Agreement", f"{figures['agreement']:.1f}%", f"with float, as {metrics['task']}")
    if "sqnr_db" in figures and "cosine" in figures:
        title = "Worst output's SQNR" if len(model_outputs(metrics)) > 1 else "Output SQNR"
        yield Tile(title, f"{figures['sqnr_db']:.1f} dB", f"cosine {figures['cosine']:.5f}")
    after, before = metrics["sizes"]["weight_bytes"], metrics["sizes"]["float_weight_bytes"]
    yield Tile("Weights", size(after), f"{after / before:.0%} of {size(before)} in float" if before else "")
    if "program" in metrics:
        first = metrics["program"]["variants"][0]
        batch = f", for a batch of {first['batch']}" * (first["batch"] > 1)
        yield Tile(
            "Estimated latency",
            f"{metrics['latency_ms']:.3g} ms",
            f"on {metrics['program']['hardware']}{batch}",
        )
