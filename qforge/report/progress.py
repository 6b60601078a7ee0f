"""A build's progress: one bar in a terminal, and an occasional line when the output is piped."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from qforge.core.events import Advance

_SECONDS_BETWEEN_LINES = 10.0
_LONGEST_NAME = 32


def short_name(node: str) -> str:
    """An exporter's "/layer1/layer1.0/conv1/Conv" as "layer1.0/conv1"."""
    if node.startswith("/") and node.count("/") > 1:
        *modules, op = node[1:].split("/")
        node = "/".join(name for name, inner in pairwise([*modules, op]) if not inner.startswith(f"{name}."))
    return node if len(node) <= _LONGEST_NAME else f"...{node[3 - _LONGEST_NAME :]}"


@dataclass
class _Job:
    title: str
    total: int
    started: float
    done: int = 0

    def __str__(self) -> str:
        return f"{self.title}: {self.done}/{self.total}"


class ProgressLine:
    """The bar follows the outermost job, or pulses while there is none. An inner job is shown as text."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._stage = ""
        self._jobs: list[_Job] = []
        self._last_line = time.monotonic()
        cropped = Column(no_wrap=True, overflow="crop", ratio=1)
        self._bar = Progress(
            BarColumn(bar_width=16),
            TextColumn("{task.description}", markup=False, table_column=cropped),
            console=console,
            transient=True,
            expand=True,
            refresh_per_second=4,
            disable=not console.is_interactive,
        )
        self._task = self._bar.add_task("", total=None)

    def set_stage(self, title: str) -> None:
        """An empty title takes the bar away."""
        self._stage = title
        self._redraw()

    @contextmanager
    def job(self, title: str, total: int) -> Iterator[Advance]:
        job = _Job(" ".join(map(short_name, title.split(" "))), total, time.monotonic())

        def advance(done: int) -> None:
            job.done += done
            now = time.monotonic()
            if not self._bar.disable:
                self._update(now)
            elif (
                job.done < total
                and now - max(self._jobs[0].started, self._last_line) > _SECONDS_BETWEEN_LINES
            ):
                self._last_line = now
                self._console.print(self._text(now))

        self._jobs.append(job)
        self._redraw()
        try:
            yield advance
        finally:
            self._jobs.remove(job)
            self._redraw()

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """For writing to stderr, which would otherwise land in the middle of the bar's line."""
        self._stop()
        yield
        self._redraw()

    def _redraw(self) -> None:
        if self._bar.disable:
            return
        if self._jobs or self._stage:
            self._update(time.monotonic())
            self._bar.start()
        else:
            self._stop()

    def _stop(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def _update(self, now: float) -> None:
        [task] = self._bar.tasks
        task.total, task.completed = (self._jobs[0].total, self._jobs[0].done) if self._jobs else (None, 0)
        task.description = self._text(now) if self._jobs else self._stage

    def _text(self, now: float) -> str:
        outer, *inner = self._jobs
        text = str(outer)
        if 0 < outer.done < outer.total:
            text += f", {(now - outer.started) * (outer.total / outer.done - 1):.0f} s left"
        return f"{text} ({inner[-1]})" if inner else text
