"""The judge compares any plan with the float model, by the measure that suits the model's task."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from qforge.analysis.box_labels import BoxLabels, BoxScores
from qforge.analysis.build_data import BuildData
from qforge.analysis.predictions import float_predictions, predictions
from qforge.analysis.scores import Scores
from qforge.analysis.user_metric import UserMetric
from qforge.analysis.verdict import Verdict
from qforge.config.inputs import DataSettings
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.graph import Sample, Samples, name_of, shape_of
from qforge.core.plan import QuantPlan
from qforge.data import SampleSet
from qforge.engine.network import Network
from qforge.quant.budget import MemoryBudget
from qforge.quant.probing import OutputWeights
from qforge.tasks import choose_task
from qforge.tasks.classification import Classification
from qforge.tasks.detection import Detection
from qforge.tasks.parts import Part, find_parts, judged_outputs, scores_behind
from qforge.tasks.task import Evidence, Task

_EVIDENCE_ELEMENTS = 1 << 25  # a task is recognised from fewer samples if their outputs are larger


@dataclass(frozen=True)
class Purpose:
    """What a float model is for, as far as its graph and its outputs show."""

    original: Network
    state_pairs: Mapping[str, str]
    task: Task | None
    parts: list[Part]

    @classmethod
    def of(
        cls,
        original: Network,
        few: list[Sample],
        state_pairs: Mapping[str, str],
        task_name: str,
        labelled: bool = False,
        class_count: int = 0,
        anchors: Sequence[float] = (),
    ) -> "Purpose":
        graph = original.model.graph
        outputs = list(dict.fromkeys(name_of(scores_behind(v)) for v in judged_outputs(graph, state_pairs)))
        suppressed = [v for node in graph if node.op_type == "NonMaxSuppression" for v in node.inputs[:2]]
        shown = [*graph.inputs, *graph.outputs, *(v for v in suppressed if v and v.producer())]
        tensors = dict.fromkeys([*outputs, *map(name_of, shown)])
        size = sum(math.prod(shape_of(original.activations[name])) for name in original.outputs)
        few = few[: max(1, _EVIDENCE_ELEMENTS // max(size, 1))]
        results = original.retrying(lambda: list(predictions(original, QuantPlan(), few, {}, tensors)))
        evidence = Evidence(graph, outputs, results, class_count, anchors)
        task = choose_task(task_name, evidence)
        if task is None and task_name == "auto" and labelled:
            task = Classification.recognise(evidence, told=True)
        return cls(original, state_pairs, task, find_parts(graph, state_pairs))

    @property
    def weights(self) -> OutputWeights:
        return OutputWeights(self.parts, self.task)


class Judge:
    def __init__(
        self,
        purpose: Purpose,
        samples: Samples,
        metric: UserMetric | None = None,
        *,
        held_out: bool = True,
        room: float = math.inf,
    ) -> None:
        """`room` is the bytes that `remember` may take."""
        self._room = room
        self.purpose, self.samples, self._metric, self._held_out = purpose, samples, metric, held_out
        original, task = purpose.original, purpose.task
        ends = original.model.graph.outputs
        # The rows of an output of varying shape, such as an NMS's, do not correspond between the two models.
        self._varying = [name_of(v) for v in ends if v.shape is None or v.shape.is_dynamic()]
        self._outputs = [
            n for n in dict.fromkeys([*map(name_of, ends), *original.outputs]) if n not in self._varying
        ]
        self._compared = list(dict.fromkeys([*self._outputs, *(part.tensor for part in purpose.parts)]))
        self._tensors = list(dict.fromkeys([*self._compared, *self._varying, *(task.reads if task else ())]))
        self._labels = _labels_for(task, samples)
        self._remembered: list[Sample] | None = None
        self._last: tuple[QuantPlan, Verdict] | None = None
        self.box_labels = original.retrying(self._find_box_labels)

    def remember(self) -> None:
        """Keeps the float model's results, for a judge that will see many plans, if there is room."""

        def kept() -> list[Sample]:
            first = next(results := iter(self._float_results()))
            fits = sum(array.nbytes for array in first.values()) * len(self.samples) <= self._room
            return [first, *results] if fits else []

        if self._remembered is None:
            self._remembered = self.purpose.original.retrying(kept)

    def verdict(self, network: Network, plan: QuantPlan, limit: int | None = None) -> Verdict:
        """`network` is the one that `plan` describes. With a `limit`, only that many samples are used."""
        if limit is None and self._last and self._last[0] is plan:
            return self._last[1]
        verdict = Verdict(network.retrying(lambda: self._scores(network, plan, limit)))
        self._last = (plan, verdict) if limit is None else self._last
        return verdict

    def _find_box_labels(self) -> BoxLabels | None:
        task, samples = self.purpose.task, self.samples
        if not isinstance(samples, SampleSet) or samples.truth is None:
            return None
        if isinstance(task, Detection):
            return BoxLabels.of(task, samples.truth, self._float_results())
        events.warn(
            "eval.dataset has labelled objects, but the model is not judged as a detector, so there is no "
            "mAP. Rotated boxes have none. A head that qforge does not know takes a small decoder: see "
            "docs/reference/extending.md."
        )
        return None

    def _float_results(self) -> Iterable[Sample]:
        purpose = self.purpose
        return self._remembered or float_predictions(
            purpose.original, self.samples, purpose.state_pairs, self._tensors
        )

    def _scores(self, network: Network, plan: QuantPlan, limit: int | None) -> Scores:
        original, task = self.purpose.original, self.purpose.task
        # After running out of memory, `retrying` halves only the batch of `network`.
        original.batch_size = min(original.batch_size, network.batch_size)
        scores = Scores(task, self.purpose.parts, self._held_out, outputs=self._outputs)
        scores.read_by_cpu = [
            name for name in original.outputs if not original.activations[name].is_graph_output()
        ]
        found = predictions(network, plan, self.samples, self.purpose.state_pairs, self._tensors, limit)
        labels = iter(self._labels)
        scores.boxes = BoxScores(self.box_labels) if self.box_labels and limit is None else None
        with events.progress("Evaluating", min(len(self.samples), limit or len(self.samples))) as advance:
            for exact, quantized in zip(islice(self._float_results(), limit), found, strict=True):
                scores.samples += 1
                for name in self._compared:
                    scores.similarities[name].add(exact[name], quantized[name])
                for name in self._varying:
                    scores.same_shape[name] += exact[name].shape == quantized[name].shape
                    scores.identical[name] += np.array_equal(exact[name], quantized[name])
                with np.errstate(all="ignore"):  # a ruined model may give any values
                    if task:
                        scores.tally += task.compare(exact, quantized)
                        scores.gallery.add(task.views(exact, quantized) if limit is None else ())
                    if isinstance(task, Detection):
                        scores.outlines += task.compare_outlines(exact, quantized)
                    if scores.boxes:
                        scores.boxes.add(exact, quantized)
                if isinstance(task, Classification):
                    answers = zip(task.decide(exact), task.decide(quantized), labels, strict=False)
                    scores.hits += [(bool(a == label), bool(b == label)) for a, b, label in answers]
                advance(1)
        if self._metric:
            exact_numbers, numbers = self._float_metric, self._measure(network, plan)
            scores.metric = {n: (exact_numbers.get(n), numbers.get(n)) for n in exact_numbers | numbers}
        return scores

    @property
    def metric_name(self) -> str:
        """The name of the first number that the user's metric gives."""
        return next(iter(self._float_metric))

    @cached_property
    def _float_metric(self) -> dict[str, float]:
        return self._measure(self.purpose.original, QuantPlan())

    def _measure(self, network: Network, plan: QuantPlan) -> dict[str, float]:
        assert self._metric and isinstance(self.samples, SampleSet)
        return self._metric.score(network, plan, self.samples, self.purpose.state_pairs)


class Judges(NamedTuple):
    final: Judge
    """Gives the build's verdict."""
    steering: Judge
    """Guides the choice of wider types. It never sees the part of `eval.dataset` that is reported."""


def appoint_judges(
    original: Network, data: BuildData, config: DataSettings, metric: UserMetric | None
) -> Judges | None:
    """None if there is no data."""
    if data.scored is None:
        return None
    labelled, told = data.scored.labels is not None, config.eval
    purpose = Purpose.of(
        original, data.few, config.quant.state_pairs, told.task, labelled, len(told.class_names), told.anchors
    )
    room = MemoryBudget(original, config.quant).for_outputs
    final = Judge(purpose, data.scored, metric, held_out=data.held_out is not None, room=room)
    if data.steering is None or data.steering is data.scored:
        return Judges(final, final)
    return Judges(final, Judge(purpose, data.steering, metric if data.search else None, room=room))


def _labels_for(task: Task | None, samples: Samples) -> list[int]:
    if not isinstance(samples, SampleSet) or samples.labels is None:
        return []
    if (
        not isinstance(task, Classification)
        or len(samples.labels) != len(samples) * samples.members_per_sample
    ):
        events.note(
            "eval.dataset has class labels, but the model gives no class for each file, so they are not used."
        )
        return []
    if 0 < samples.class_folders < task.classes:
        events.warn(
            f"No accuracy is measured: eval.dataset has folders for {samples.class_folders} of the model's "
            f"{task.classes} classes, so their order does not tell which. Set eval.class_names, or name each "
            "folder by its class's number."
        )
        return []
    if max(samples.labels) >= task.classes:
        raise UserError(
            f"eval.dataset has the label {max(samples.labels)}, but {task.reads[0]!r} has "
            f"{task.classes} classes. Labels count from 0."
        )
    return samples.labels
