"""The build's log file, for the details that would crowd the console."""

from pathlib import Path

from qforge.core.events import Sink


class LogSink(Sink):
    """It takes no times and no notes, such as that of resuming, so that equal builds write the same bytes."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("w", buffering=1, encoding="utf-8", errors="backslashreplace", newline="\n")
        self.detail("# What qforge did to the model, in order.")

    def detail(self, message: str) -> None:
        print(message, file=self._file)

    def close(self) -> None:
        self._file.close()
