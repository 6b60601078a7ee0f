"""How the stages report what they are doing.

A stage calls the functions here and knows nothing of consoles or TensorBoard. To receive the events, subclass
`Sink` and run the stages inside `listening`.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

Advance = Callable[[int], None]
Settings = Mapping[str, bool | float | str]


class Sink:
    """Ignores everything; override what you need."""

    def note(self, message: str) -> None: ...

    def detail(self, message: str) -> None: ...

    def stage(self, name: str) -> None: ...

    def warn(self, message: str) -> None: ...

    def scalar(self, tag: str, value: float, step: int) -> None: ...

    def histogram(self, tag: str, edges: Sequence[float], counts: Sequence[int], step: int) -> None: ...

    def text(self, tag: str, text: str) -> None: ...

    def result(self, settings: Settings, figures: Mapping[str, float]) -> None: ...

    @contextmanager
    def progress(self, title: str, total: int) -> Iterator[Advance]:
        yield lambda done: None


class Recorder(Sink):
    """Stores the events, with the details among the notes."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.scalars: dict[str, list[float]] = {}

    def note(self, message: str) -> None:
        self.notes.append(message)

    def detail(self, message: str) -> None:
        self.notes.append(message)

    def warn(self, message: str) -> None:
        self.warnings.append(message)

    def scalar(self, tag: str, value: float, step: int) -> None:
        self.scalars.setdefault(tag, []).append(value)


_sinks: ContextVar[tuple[Sink, ...]] = ContextVar("sinks", default=())


@contextmanager
def listening(*sinks: Sink) -> Iterator[None]:
    """Sends events to `sinks` as well as to whoever listens already."""
    token = _sinks.set((*_sinks.get(), *sinks))
    try:
        yield
    finally:
        _sinks.reset(token)


@contextmanager
def muted() -> Iterator[None]:
    """Drops all events, for exploratory work whose notes and warnings would not be about the build."""
    token = _sinks.set((Sink(),))
    try:
        yield
    finally:
        _sinks.reset(token)


def note(message: str) -> None:
    """Something that the user should read, such as how the data was understood."""
    for sink in _sinks.get():
        sink.note(message)


def detail(message: str) -> None:
    """Something for the log file only, such as what a method did to one layer."""
    for sink in _sinks.get():
        sink.detail(message)


def stage(name: str) -> None:
    """A stage of the build begins."""
    for sink in _sinks.get():
        sink.stage(name)


def warn(message: str) -> None:
    if not _sinks.get():  # a warning is never lost
        logging.getLogger("qforge").warning(message)
    for sink in _sinks.get():
        sink.warn(message)


def scalar(tag: str, value: float, step: int = 0) -> None:
    for sink in _sinks.get():
        sink.scalar(tag, value, step)


def histogram(tag: str, edges: Sequence[float], counts: Sequence[int], step: int = 0) -> None:
    """There is one more edge than there are counts."""
    for sink in _sinks.get():
        sink.histogram(tag, edges, counts, step)


def text(tag: str, text: str) -> None:
    """Plain text, to be shown as it is laid out."""
    for sink in _sinks.get():
        sink.text(tag, text)


def result(settings: Settings, figures: Mapping[str, float]) -> None:
    """What a finished build was asked for and what it achieved: its row in a table of builds."""
    for sink in _sinks.get():
        sink.result(settings, figures)


@contextmanager
def progress(title: str, total: int) -> Iterator[Advance]:
    """Yields a function to call with the number of units just finished."""
    with ExitStack() as stack:
        bars = [stack.enter_context(sink.progress(title, total)) for sink in _sinks.get()]

        def advance(done: int) -> None:
            for bar in bars:
                bar(done)

        yield advance
