"""The base class of tasks, and the data that they take and return."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np
import onnx_ir as ir

from qforge.core.graph import Sample, name_of, shape_of
from qforge.core.op_traits import REARRANGES
from qforge.tasks.views import View


class Limits(NamedTuple):
    """Thresholds on a task's loss, in the same unit as the loss."""

    aim: float
    """The search for wider types aims this low, so that its choice also holds on other samples."""
    tolerated: float
    """Up to here the model is good."""
    ruinous: float
    """Beyond this it is broken."""


@dataclass(frozen=True)
class Tally:
    """Sums over the things that a task counts, such as decisions or boxes."""

    count: float = 0
    agreed: float = 0
    lost: float = 0
    """What the verdict goes by: `count - agreed`, or an estimate of that which needs fewer samples."""

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.count + other.count, self.agreed + other.agreed, self.lost + other.lost)

    @property
    def agreement(self) -> float:
        return 100 * self.agreed / self.count

    @property
    def loss(self) -> float:
        return 100 * self.lost / self.count


@dataclass(frozen=True)
class Evidence:
    """What a task is recognised from: the graph, and the float model's results on a few samples."""

    graph: ir.Graph
    outputs: list[str]
    """The model's outputs without any state.

    A final ArgMax or TopK is replaced by the scores that it reads.
    """
    results: Sequence[Sample]
    """For each sample: the model's inputs, its outputs, the tensors in `outputs`, and what any NMS reads."""
    class_count: int = 0
    """How many classes the user or the model's metadata names."""
    anchors: Sequence[float] = ()
    """As `eval.anchors`."""

    def shape(self, name: str) -> tuple[int, ...]:
        return self.results[0][name].shape

    def is_real(self, name: str) -> bool:
        return self.results[0][name].dtype.kind == "f"

    def values(self, name: str) -> np.ndarray:
        """The tensor's values in all the samples, joined along the first axis."""
        joined = np.concatenate([np.atleast_1d(result[name]) for result in self.results])
        return joined.astype(np.float32, copy=False)

    def is_called(self, name: str, pattern: str) -> bool:
        return re.search(pattern, name, re.IGNORECASE) is not None

    def last_op(self, name: str) -> str:
        """The type of the op that computed the tensor's values; empty for an input."""
        node = self._tensors[name].producer()
        while node and node.op_type in REARRANGES | {"Cast", "Slice", "Gather"} and node.inputs[0]:
            node = node.inputs[0].producer()
        return node.op_type if node else ""

    @property
    def image_size(self) -> tuple[int, int] | None:
        """The height and width of the first input that is a picture."""
        shape = self._image_shape
        return None if not shape else (shape[2], shape[3]) if shape[1] <= 4 else (shape[1], shape[2])

    @property
    def images(self) -> int:
        """How many pictures one sample holds."""
        return self._image_shape[0] if self._image_shape else 1

    @cached_property
    def _image_shape(self) -> tuple[int, ...]:
        shapes = map(shape_of, self.graph.inputs)
        return next((shape for shape in shapes if len(shape) == 4 and min(shape[1], shape[3]) <= 4), ())

    @cached_property
    def _tensors(self) -> dict[str, ir.Value]:
        written = (value for node in self.graph for value in node.outputs if value.name)
        return {name_of(value): value for value in (*self.graph.inputs, *self.graph.outputs, *written)}


class Task(ABC):
    name: ClassVar[str]
    """As `eval.task` spells it."""
    needs: ClassVar[str] = "other outputs"
    """The outputs that it can read, for the message when there are none."""
    limits: Limits
    """The thresholds on `loss`."""
    fewest: ClassVar[int] = 1
    """The least `Tally.count` to judge by. With fewer, the outputs are judged as plain tensors."""
    mirrors: ClassVar[bool] = True
    """Whether a picture that is flipped from left to right is still a valid input."""
    reads: list[str]
    """The tensors that `compare` is given. The task judges the outputs among them."""
    weighs: Sequence[str] = ()
    """The outputs for which it has `weights`."""

    @classmethod
    @abstractmethod
    def recognise(cls, evidence: Evidence, told: bool = False) -> Self | None:
        """The task, if it fits the model. With `told` the user named it, so fitting shapes are enough."""

    @abstractmethod
    def compare(self, exact: Sample, found: Sample) -> Tally:
        """Compares one sample's results in the float model (`exact`) and in the quantized one (`found`)."""

    def weights(self, exact: Sample) -> Sample:
        """How much an error counts in each element of those outputs, given one sample's float values."""
        return {}

    def loss(self, tally: Tally) -> float:
        """The figure that is compared with `limits`."""
        return tally.loss

    @abstractmethod
    def describe(self, tally: Tally) -> str:
        """The result as a clause, such as "the regions have an IoU of 97.0%"."""

    def views(self, exact: Sample, found: Sample) -> Sequence[View]:
        """What the report may draw, for each picture of one sample's batch."""
        return ()
