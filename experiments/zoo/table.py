"""The results as Markdown."""

from typing import Any

from experiments.zoo.tasks import TASKS

Results = dict[str, dict[str, dict[str, Any]]]
"""By model, then by `method-target`."""


def tables(results: Results) -> str:
    scores = [["Model", "Measure", "Needed", "`quant=auto`", "16-bit MACs", "`quant=minmax`", "ONNX Runtime"]]
    builds = [
        ["Model", "Build", "Peak memory, GB", "Simulator against Q/DQ, dB", "Output SQNR, dB", "Goal met"]
    ]
    for name, task in TASKS.items():
        trials = results.get(name, {})
        if trials and task.measure:
            auto, minmax, peer = (trials.get(f"{m}-ax650", {}) for m in ("auto", "minmax", "onnxruntime"))
            scores.append(
                [
                    *(name, task.measure.title, str(task.measure.required)),
                    *(_cell(auto, "score", ".4f"), _cell(auto, "wide_macs", ".0%")),
                    *(_cell(minmax, "score", ".4f"), _cell(peer, "score", ".4f")),
                ]
            )
        for build, trial in sorted(trials.items()):
            figures = (_cell(trial, key, ".1f") for key in ("peak_gb", "simulator_db", "sqnr_db"))
            builds.append([name, build, *figures, {True: "yes", False: "no"}.get(trial.get("met", ""), "")])
    return "\n".join(map(_markdown, (scores, builds)))


def _cell(trial: dict[str, Any], key: str, form: str) -> str:
    return "failed" if "error" in trial else format(trial[key], form) if key in trial else ""


def _markdown(rows: list[list[str]]) -> str:
    heading, *body = rows
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, ["---"] * len(heading), *body))
