"""Notes, progress and the closing summary. Users' names are shown as text, never read as markup."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from qforge.core.build_files import LOG_FILE
from qforge.core.events import Advance, Sink
from qforge.core.next_step import NextStep
from qforge.report.figures import MAP_TITLES, model_outputs, score, size
from qforge.report.progress import ProgressLine
from qforge.report.verdict import map_change, protection_lines, vendor_rows, verdict_line

_WIDEST_LABEL = 32
_STAGE_TITLES = {
    "frontend": "Reading the model",
    "data": "Reading the data",
    "verify": "Checking the float model",
    "quantize": "Quantizing",
    "export": "Writing the quantized model",
    "hand-off": "Preparing the files for the chip",
    "lower": "Compiling the integer program",
    "evaluate": "Evaluating",
    "report": "Writing the report",
}


class ConsoleSink(Sink):
    def __init__(self, earlier_warnings: Sequence[str] = ()) -> None:
        """`earlier_warnings` have been shown already, and are only kept for the report."""
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._errors = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self.warnings = list(earlier_warnings)
        self._progress = ProgressLine(self._console)

    def note(self, message: str) -> None:
        self._console.print(message)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            with self._progress.hidden():
                self._errors.print(Text.assemble(("Warning: ", "bold yellow"), message))

    def stage(self, name: str) -> None:
        self._progress.set_stage(_STAGE_TITLES.get(name, name))

    @contextmanager
    def progress(self, title: str, total: int) -> Iterator[Advance]:
        with self._progress.job(title, total) as advance:
            yield advance

    def close(self) -> None:
        self._progress.set_stage("")

    def summary(self, metrics: dict[str, Any], folder: Path, files: list[str], seconds: float) -> None:
        self._console.print(f"\nBuilt in {seconds:.1f} s.", style="bold")
        rows = list(_summary_rows(metrics))
        width = max(len(label) for label, _ in rows if len(label) <= _WIDEST_LABEL)
        for label, value in rows:  # no table, which would cut or fold a long name
            self._console.print(Text.assemble((f"{label:<{width}}  ", "bold"), value))
        self._console.print(f"Files in {folder}:", style="bold")
        shown = {file: what for name, what in _LANDMARKS.items() for file in files if name in file}
        if (folder / "tensorboard").is_dir():
            shown["tensorboard/"] = "curves and histograms, for `tensorboard --logdir`"
        for file, what in shown.items():
            self._console.print(f"  {file:<{max(map(len, shown))}}  {what}")
        for diagnosis in metrics["diagnoses"]:
            self._advise(diagnosis)
        style = {"good": "green", "broken": "red"}.get(metrics.get("verdict", ""), "yellow")
        self._console.print(f"\n{verdict_line(metrics)}", style=f"bold {style}")

    def point_onwards(self, metrics: dict[str, Any], folder: Path, steps: Sequence[NextStep]) -> None:
        """Ends the output with the one thing to do next: improve the model, or else deploy it."""
        remedies = [each["overrides"] for each in metrics["diagnoses"] if each["overrides"]]
        falls_short = metrics.get("verdict", "good") != "good"
        if falls_short and remedies:
            text, commands = "Build again, with these settings added:", [shlex.join(remedies[0])]
        elif falls_short or not steps:
            text, commands = f"Open {folder / 'report.html'}, which shows the error of each layer.", []
        else:
            text, command = steps[0]
            commands = [f"cd {shlex.quote(str(folder))}", command] if command else []
        self._console.print(Text.assemble(("Next: ", "bold"), text))
        for command in commands:
            self._console.print(f"  {command}")

    def _advise(self, diagnosis: dict[str, Any]) -> None:
        self._console.print(Text.assemble(("\nDiagnosis: ", "bold yellow"), diagnosis["message"]))
        if diagnosis["overrides"]:
            self._console.print(f"  On the command line:  {shlex.join(diagnosis['overrides'])}")
            self._console.print(f"  Or in a config file:  {', '.join(diagnosis['config'])}")


_LANDMARKS = {
    "report.html": "the report; open it in a browser",
    "report_photos/1.jpg": "a copy of one of your photos, for the report",
    "quant/model.qdq.onnx": "the quantized model; runs in ONNX Runtime",
    "axera/pulsar2.json": "the config for Pulsar2, Axera's compiler",
    "ascend/model.deploy.onnx": "the model for ATC, Huawei's compiler",
    "gx/model.h": "for the GX board, from gxnpuc",
    "gx/model.pb": "the model for gxnpuc, NationalChip's compiler",
    "rockchip/model.rknn": "for the Rockchip board, from rknn-toolkit2",
    "rockchip/layers.txt": "the toolkit's table of what runs on the NPU and on the CPU",
    "rockchip/convert.py": "compiles rockchip/model.onnx with rknn-toolkit2",
    "qualcomm/model_ctx.onnx": "for the Qualcomm device, from onnxruntime-qnn",
    "qualcomm/compile.py": "compiles the model with onnxruntime-qnn",
    "cpu_part.onnx": "what the CPU runs after the chip",
    "gx/samples.txt": "samples for gxnpuc; empty unless you set gx.compiler=none",
    "axera/check_inputs/": "your own data, from compiler.input_sample_dir",
    ".qfx": "the integer program, for `qforge run`",
    "c/main.c": "the model in C99: cc -O2 c/*.c -lm -o model",
    "quant/layer_configs.json": "the layers that were given more bits",
    "precision_analysis_table.txt": "each layer against the float model",
    "metrics.json": "the figures above, and more",
    LOG_FILE: "the log: what each method did to each layer",
}


def _summary_rows(metrics: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if "samples" in metrics:
        yield "Measured on", f"{metrics['samples']} {metrics['measured_on']} samples"
        yield "Agreement", f"{metrics['agreement']:.1f}% with the float model, judged as {metrics['task']}"
    if "top1" in metrics:
        yield "Top-1", f"float {metrics['float_top1']:.1f}%, quantized {metrics['top1']:.1f}%"
    for kind, title in MAP_TITLES.items():
        if (key := f"{kind}map") in metrics:
            both = [
                f"float {metrics[f'float_{k}']:.1f}, quantized {metrics[k]:.1f}" for k in (key, f"{key}50")
            ]
            yield f"{title}50-95", f"{both[0]}: a change of {map_change(metrics, key)}"
            yield f"{title}50", both[1]
    classes = metrics.get("classes", ())
    if len(classes) > 1 and (harmed := [each for each in classes if each["map"] < each["float_map"] - 0.1]):
        worst = sorted(harmed, key=lambda each: (each["map"] - each["float_map"]) * each["objects"])[:3]
        changes = (f"{each['name']} {each['float_map']:.1f} to {each['map']:.1f}" for each in worst)
        yield "Worst classes", ", ".join(changes)
    for name, values in metrics.get("metric", {}).items():
        yield name, f"float {score(values['float'])}, quantized {score(values['quantized'])}"
    for name, output in model_outputs(metrics).items():
        yield f"Output {name}", _similarity(output)
        if parts := output.get("slices"):
            worst_part = min(parts, key=lambda part: parts[part]["sqnr_db"])
            yield f"  worst of {len(parts)} parts", f"{_similarity(parts[worst_part])} ({worst_part})"
    for name, shares in metrics.get("varying_outputs", {}).items():
        yield (
            f"Output {name}",
            f"same shape on {shares['same_shape']:.0f}%, identical on {shares['identical']:.0f}%",
        )
    for number, line in enumerate(protection_lines(metrics)):
        yield "" if number else "Protection", line
    yield from vendor_rows(metrics)
    if "latency_ms" in metrics:
        yield "Latency", f"an estimated {metrics['latency_ms']:.3g} ms on {metrics['program']['hardware']}"
    sizes = metrics["sizes"]
    yield (
        "Weights",
        f"{size(sizes['float_weight_bytes'])} in float, {size(sizes['weight_bytes'])} quantized",
    )


def _similarity(figures: dict[str, float]) -> str:
    return f"SQNR {figures['sqnr_db']:.1f} dB, cosine {figures['cosine']:.5f}"
