"""Everything that is measured of a quantized model on one set of samples."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from qforge.analysis.box_labels import BoxScores
from qforge.analysis.gallery import Gallery
from qforge.quant.similarity import Similarity
from qforge.tasks.parts import Part
from qforge.tasks.task import Tally, Task


@dataclass
class Scores:
    task: Task | None
    """None if the outputs are judged as plain tensors."""
    parts: list[Part]
    held_out: bool
    samples: int = 0
    tally: Tally = field(default_factory=Tally)
    outlines: Tally = field(default_factory=Tally)
    """The tally of a detector's masks or keypoints."""
    boxes: BoxScores | None = None
    """A detector's scores against labelled objects."""
    gallery: Gallery = field(default_factory=Gallery)
    similarities: dict[str, Similarity] = field(default_factory=lambda: defaultdict(Similarity))
    """One for each output of fixed shape, each tensor that the CPU reads, and each part of an output."""
    outputs: list[str] = field(default_factory=list)
    """The keys of `similarities` that are not just parts."""
    read_by_cpu: list[str] = field(default_factory=list)
    """Those of `outputs` that end the NPU's part, and not the model."""
    same_shape: Counter[str] = field(default_factory=Counter)
    identical: Counter[str] = field(default_factory=Counter)
    """For each output whose shape depends on the data, how many samples match the float model's."""
    hits: list[tuple[bool, bool]] = field(default_factory=list)
    """For each label, whether the float model got it, and whether the quantized one did."""
    metric: dict[str, tuple[float | None, float | None]] = field(default_factory=dict)
    """The user's numbers for the float model and the quantized one."""

    @property
    def task_speaks(self) -> bool:
        """Whether the task has enough to judge by. A detector that finds no boxes does not."""
        return self.task is not None and self.tally.count >= self.task.fewest

    @property
    def top1(self) -> tuple[float, float]:
        exact, quantized = (100 * sum(side) / len(self.hits) for side in zip(*self.hits, strict=True))
        return exact, quantized

    @property
    def agreement(self) -> float:
        """The task's agreement, or else the share of the worst part's variance that is not noise."""
        if self.task_speaks:
            return self.tally.agreement
        return max(0.0, 100 - max((self.similarities[p.tensor].noise_percent for p in self.parts), default=0))

    def as_metrics(self) -> dict[str, Any]:
        """The keys of `metrics.json`."""
        outputs: dict[str, Any] = {name: self.similarities[name].figures() for name in self.outputs}
        for part in self.parts:
            if part.output in outputs and part.tensor != part.output:
                slices = outputs[part.output].setdefault("slices", {})
                slices[part.tensor] = self.similarities[part.tensor].figures()
        for name in self.read_by_cpu:
            outputs[name]["read_by_cpu"] = True
        metrics = {
            "task": self.task.name if self.task and self.task_speaks else "tensors",
            "agreement": self.agreement,
            "samples": self.samples,
            "measured_on": "held-out" if self.held_out else "calibration",
            "outputs": outputs,
        }
        if self.same_shape:
            metrics["varying_outputs"] = {
                name: {
                    "same_shape": 100 * count / self.samples,
                    "identical": 100 * self.identical[name] / self.samples,
                }
                for name, count in self.same_shape.items()
            }
        if self.hits:
            metrics["float_top1"], metrics["top1"] = self.top1
        if self.outlines.count:
            metrics["outline_agreement"] = self.outlines.agreement
        if self.boxes:
            metrics |= self.boxes.as_metrics()
        if self.metric:
            metrics["metric"] = {name: {"float": a, "quantized": b} for name, (a, b) in self.metric.items()}
        return metrics
