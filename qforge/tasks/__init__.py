"""Tasks: what a model's outputs mean, and so how to measure whether two models agree. One in each module."""

from collections.abc import Callable
from typing import TypeVar

from qforge.core.errors import UserError, did_you_mean
from qforge.tasks.classification import Classification
from qforge.tasks.dense import Dense
from qforge.tasks.detection import Detection
from qforge.tasks.embedding import Embedding
from qforge.tasks.layouts.plugged_in import Decoder, PluggedIn
from qforge.tasks.sequence import Sequence
from qforge.tasks.task import Evidence, Task

_BUILT_IN: list[type[Task]] = [Detection, Classification, Sequence, Embedding, Dense]
"""Tried in this order, with the least likely to be a false match first."""
_TASKS: dict[str, type[Task]] = {}
_DECODERS: dict[str, Decoder] = {}

_Kind = TypeVar("_Kind", bound=type[Task])


def register_task(name: str) -> Callable[[_Kind], _Kind]:
    """Decorates a subclass of `Task`, which `eval.task` then takes by this name."""

    def add(kind: _Kind) -> _Kind:
        kind.name, _TASKS[name] = name, kind
        return kind

    return add


def register_decoder(name: str) -> Callable[[Decoder], Decoder]:
    """Decorates a function that reads a detector's outputs. `eval.task` then takes it by this name."""

    def add(decoder: Decoder) -> Decoder:
        _DECODERS[name] = decoder
        return decoder

    return add


def check_task_name(name: str) -> None:
    known = ["auto", *(kind.name for kind in _BUILT_IN), "tensors", *_TASKS, *_DECODERS]
    if name not in known:
        raise UserError(
            f"eval.task: there is no {name!r}; is its module in `plugins`?{did_you_mean(name, known)}"
        )


def choose_task(name: str, evidence: Evidence) -> Task | None:
    """The task that `eval.task` names, or that the outputs suggest. None stands for plain tensors."""
    if name in _DECODERS:
        return Detection(PluggedIn.tried_on(evidence, name, _DECODERS[name]), evidence.images)
    if name == "auto":
        return next((task for kind in _BUILT_IN if (task := kind.recognise(evidence))), None)
    if (named := ({kind.name: kind for kind in _BUILT_IN} | _TASKS).get(name)) is None:
        return None
    if task := named.recognise(evidence, told=True):
        return task
    found = ", ".join(f"{output!r} {list(evidence.shape(output))}" for output in evidence.outputs)
    hook = " A detector's unknown head takes a small decoder: see docs/reference/extending.md." * (
        named is Detection
    )
    raise UserError(
        f"eval.task: {name} needs {named.needs}, but the model gives {found}. "
        f"eval.task=tensors judges any outputs, and eval.metric takes your own score.{hook}"
    )
