"""The results as Markdown."""

from typing import Any

from experiments.zoo.tasks import TASKS

Results = dict[str, dict[str, dict[str, Any]]]
"""By model, then by `method-target`."""


def tables(results: Results) -> str:
    scores = [["Model", "Measure", "Needed", "Default build", "Uniform min/max", "ONNX Runtime"]]
    builds = [
        [
            *("Model", "Build", "Task", "Verdict", "Wide MACs", "Latency against uniform"),
            *("Output SQNR, dB", "Simulator against Q/DQ, dB", "Peak memory, GB"),
        ]
    ]
    forms = {"task": "", "verdict": "", "wide_macs": ".0%", "relative_latency": ".2f"}
    forms |= dict.fromkeys(("sqnr_db", "simulator_db", "peak_gb"), ".1f")
    for name, task in TASKS.items():
        trials = results.get(name, {})
        if trials and task.measure:
            each = (trials.get(f"{method}-ax650", {}) for method in ("default", "uniform", "onnxruntime"))
            needed = str(task.measure.required)
            scores.append(
                [name, task.measure.title, needed, *(_cell(trial, "score", ".4f") for trial in each)]
            )
        for build, trial in sorted(trials.items()):
            builds.append([name, build, *(_cell(trial, key, form) for key, form in forms.items())])
    return "\n".join(map(_markdown, (scores, builds)))


def _cell(trial: dict[str, Any], key: str, form: str) -> str:
    return "failed" if "error" in trial else format(trial[key], form) if key in trial else ""


def _markdown(rows: list[list[str]]) -> str:
    heading, *body = rows
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, ["---"] * len(heading), *body))
