"""What a model's outputs mean, and so what it is for two models to agree. A module holds one task."""

from qforge.core.errors import UserError
from qforge.tasks.classification import Classification
from qforge.tasks.dense import Dense
from qforge.tasks.detection import Detection
from qforge.tasks.embedding import Embedding
from qforge.tasks.sequence import Sequence
from qforge.tasks.task import Evidence, Task

_TASKS: list[type[Task]] = [Detection, Classification, Sequence, Embedding, Dense]
"""The one that is hardest to mistake comes first."""


def choose_task(name: str, evidence: Evidence) -> Task | None:
    """The task that `eval.task` names, or that the model shows. None stands for plain tensors."""
    if name == "auto":
        return next((task for kind in _TASKS if (task := kind.recognise(evidence))), None)
    for kind in _TASKS:
        if kind.name == name:
            if task := kind.recognise(evidence, told=True):
                return task
            found = ", ".join(f"{output!r} {list(evidence.shape(output))}" for output in evidence.outputs)
            raise UserError(
                f"eval.task: {name} needs {kind.needs}, but the model gives {found}. "
                "eval.task=tensors judges any outputs, and eval.metric takes your own score."
            )
    return None
