"""TensorBoard's event files, each point on disk as soon as it is known.

The records are framed here: TensorBoard's own writer is slow to import, and computes checksums in Python.
"""

import itertools
import struct
import textwrap
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from qforge.core.events import Settings, Sink


class TensorBoardSink(Sink):
    """Each build has a run of its own under `folder`, made only once there is something to show."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._run: _Run | None = None

    def scalar(self, tag: str, value: float, step: int) -> None:
        self._opened().add(_scalar(tag, value), step)

    def histogram(self, tag: str, edges: Sequence[float], counts: Sequence[int], step: int) -> None:
        rows = itertools.chain.from_iterable(zip(edges, edges[1:], counts, strict=False))
        shape = {"dim": [{"size": len(counts)}, {"size": 3}]}
        tensor = TensorProto(dtype="DT_DOUBLE", tensor_shape=shape, double_val=rows)
        self._opened().add(_value("histograms", tag, tensor), step)

    def text(self, tag: str, text: str) -> None:
        block = textwrap.indent(text, "    ")  # Markdown leaves an indented block alone
        tensor = TensorProto(dtype="DT_STRING", string_val=[block.encode(errors="replace")])
        self._opened().add(_value("text", tag, tensor))

    def result(self, settings: Settings, figures: Mapping[str, float]) -> None:
        """In a run of its own, as the HParams table makes a column of every curve that shares it."""
        session = HParamsPluginData()
        for key, setting in settings.items():
            held = session.session_start_info.hparams[key]
            if isinstance(setting, bool):
                held.bool_value = setting
            elif isinstance(setting, str):
                held.string_value = setting.encode(errors="replace").decode()
            else:
                held.number_value = setting
        nothing = TensorProto(dtype="DT_FLOAT", float_val=[0])
        run = _Run(self._opened().folder / "result")
        try:
            run.add(_value("hparams", "_hparams_/session_start_info", nothing, session.SerializeToString()))
            for name, figure in figures.items():
                run.add(_scalar(name, figure))
        finally:
            run.close()

    def close(self) -> None:
        if self._run:
            self._run.close()

    def _opened(self) -> "_Run":
        self._run = self._run or _Run(_unused(self._folder / time.strftime("%Y-%m-%d_%H-%M-%S")))
        return self._run


class _Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True)
        self._file = (folder / f"events.out.tfevents.{int(time.time())}.qforge").open("wb")
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def add(self, value: Summary.Value, step: int = 0) -> None:
        self._write(Event(wall_time=time.time(), step=step, summary=Summary(value=[value])))

    def close(self) -> None:
        with suppress(OSError):  # all was flushed, or the failure has been raised already
            self._file.close()

    def _write(self, event: Event) -> None:
        data = event.SerializeToString()
        length = struct.pack("<Q", len(data))
        self._file.write(length + _checksum(length) + data + _checksum(data))
        self._file.flush()


def _unused(folder: Path) -> Path:
    """Two builds may start within one second."""
    later = (folder.with_name(f"{folder.name}_{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([folder], later) if not each.exists())


def _scalar(tag: str, value: float) -> Summary.Value:
    return _value("scalars", tag, TensorProto(dtype="DT_FLOAT", float_val=[value]))


def _value(plugin: str, tag: str, tensor: TensorProto, content: bytes = b"") -> Summary.Value:
    metadata = {"plugin_data": {"plugin_name": plugin, "content": content}}
    return Summary.Value(tag=tag, tensor=tensor, metadata=metadata)


def _checksum(data: bytes) -> bytes:
    """TFRecord's masked CRC-32C."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
