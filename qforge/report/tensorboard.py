"""TensorBoard's event files, each point on disk as soon as it is known."""

import itertools
import textwrap
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.histogram.metadata import create_summary_metadata
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from qforge.core.events import Settings, Sink


class TensorBoardSink(Sink):
    """Each build has a run of its own under `folder`, made only once there is something to show."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._run: _Run | None = None

    def scalar(self, tag: str, value: float, step: int) -> None:
        self._opened().add(scalar_pb(tag, value), step)

    def histogram(self, tag: str, edges: Sequence[float], counts: Sequence[int], step: int) -> None:
        rows = make_tensor_proto(np.column_stack([edges[:-1], edges[1:], counts]).astype(float))
        value = Summary.Value(tag=tag, tensor=rows, metadata=create_summary_metadata(None, None))
        self._opened().add(Summary(value=[value]), step)

    def text(self, tag: str, text: str) -> None:
        block = textwrap.indent(text, "    ")  # Markdown leaves an indented block alone
        self._opened().add(text_pb(tag, _valid(block)))

    def result(self, settings: Settings, figures: Mapping[str, float]) -> None:
        """Written as a separate run, or the HParams table would make a column of every curve."""
        shown = {key: _valid(value) if isinstance(value, str) else value for key, value in settings.items()}
        with closing(_Run(self._opened().folder / "result")) as run:
            run.add(hparams_pb(shown, trial_id=uuid.uuid4().hex))
            for name, figure in figures.items():
                run.add(scalar_pb(name, figure))

    def close(self) -> None:
        if self._run:
            self._run.close()

    def _opened(self) -> "_Run":
        self._run = self._run or _Run(_unused(self._folder / time.strftime("%Y-%m-%d_%H-%M-%S")))
        return self._run


class _Run:
    """Not an `EventFileWriter`, whose thread holds points back and hides a full disk."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True)
        self._records = RecordWriter((folder / f"events.out.tfevents.{int(time.time())}.qforge").open("wb"))
        self._records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())

    def add(self, summary: Summary, step: int = 0) -> None:
        self._records.write(Event(wall_time=time.time(), step=step, summary=summary).SerializeToString())
        self._records.flush()

    def close(self) -> None:
        with suppress(OSError):  # all was flushed, or the failure has been raised already
            self._records.close()


def _unused(folder: Path) -> Path:
    """Two builds may start within one second."""
    later = (folder.with_name(f"{folder.name}_{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([folder], later) if not each.exists())


def _valid(text: str) -> str:
    """A path may hold undecodable bytes, which protobuf refuses."""
    return text.encode(errors="replace").decode()
