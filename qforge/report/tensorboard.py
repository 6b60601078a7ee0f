"""Curves for TensorBoard, on disk as soon as each point is known."""

import time
from pathlib import Path
from typing import Any

from qforge.events import Sink


class TensorBoardSink(Sink):
    """Each build has a run of its own under `folder`, made only once there is something to show."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / time.strftime("%Y-%m-%d_%H-%M-%S")
        self._writer: Any = None

    def scalar(self, tag: str, value: float, step: int) -> None:
        if self._writer is None:
            from tensorboard.summary import Writer

            self._writer = Writer(str(self._folder))
        self._writer.add_scalar(tag, value, step)
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
