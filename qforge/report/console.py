"""Progress bars, notes and the closing summary. Users' names are shown as text, never read as markup."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from qforge.events import Advance, Sink

_SECONDS_BETWEEN_LOG_LINES = 10.0


class ConsoleSink(Sink):
    def __init__(self) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._errors = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._warned: set[str] = set()
        self._last_log_line = time.monotonic()
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
        )

    def note(self, message: str) -> None:
        self._console.print(message)

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._errors.print(Text.assemble(("Warning: ", "bold yellow"), message))

    @contextmanager
    def progress(self, title: str, total: int) -> Iterator[Advance]:
        if not self._console.is_terminal:
            yield self._log_lines(title, total)
            return
        task = self._bars.add_task(title, total=total)
        self._bars.start()
        try:
            yield lambda done: self._bars.advance(task, done)
        finally:
            self._bars.remove_task(task)
            if not self._bars.tasks:
                self._bars.stop()

    def _log_lines(self, title: str, total: int) -> Advance:
        """A log file gets a line now and then in place of a bar."""
        started, finished = time.monotonic(), 0

        def advance(done: int) -> None:
            nonlocal finished
            finished += done
            now = time.monotonic()
            if 0 < finished < total and now - self._last_log_line > _SECONDS_BETWEEN_LOG_LINES:
                self._last_log_line = now
                self.note(
                    f"{title}: {finished}/{total}, {(now - started) * (total / finished - 1):.0f} s left"
                )

        return advance

    def summary(self, metrics: dict[str, Any], folder: Path, files: list[str], seconds: float) -> None:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="bold", no_wrap=True)
        table.add_column(overflow="fold")
        for label, value in _summary_rows(metrics):
            table.add_row(Text(label), Text(value))
        self._console.print(f"\nBuilt in {seconds:.1f} s.", style="bold green")
        self._console.print(table, soft_wrap=False)
        self._console.print(f"Files in {folder}:", style="bold")
        for name, purpose in _LANDMARKS.items():
            for file in (file for file in files if file.endswith(name)):
                self._console.print(f"  {file:<28}{purpose}")
        self._console.print(f"  {'tensorboard/':<28}curves: tensorboard --logdir this folder")


_LANDMARKS = {
    "quant/model.qdq.onnx": "the quantized model; runs in ONNX Runtime",
    "axera/pulsar2.json": "for Pulsar2; the command is beside it",
    ".qfx": "the integer program, for `qforge run`",
    "metrics.json": "these figures",
}


def _summary_rows(metrics: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if "samples" in metrics:
        yield "Measured on", f"{metrics['samples']} {metrics['measured_on']} samples"
    if "top1" in metrics:
        yield "Top-1", f"float {metrics['float_top1']:.1f}%, quantized {metrics['top1']:.1f}%"
    for name, values in metrics.get("metric", {}).items():
        yield name, f"float {values['float']:.4g}, quantized {values['quantized']:.4g}"
    for name, output in metrics["outputs"].items():
        yield f"Output {name}", f"SQNR {output['sqnr_db']:.1f} dB, cosine {output['cosine']:.5f}"
    sizes = metrics["sizes"]
    yield (
        "Weights",
        f"{_size(sizes['float_weight_bytes'])} in float, {_size(sizes['weight_bytes'])} quantized",
    )


def _size(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"
