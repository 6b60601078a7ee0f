"""The quantized model against the float one, at the outputs."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from qforge.analysis.predictions import float_predictions, predictions
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.graph import name_of, shape_of
from qforge.core.plan import QuantPlan
from qforge.data import SampleSet
from qforge.engine.network import Network
from qforge.quant.similarity import Similarity


def check_labels(original: Network, samples: SampleSet) -> None:
    """Top-1 reads the first output as a row of class scores for each labelled member."""
    if samples.labels is None:
        return
    name = original.outputs[0]
    shape = shape_of(original.activations[name])
    classes = int(np.prod(shape)) // samples.members_per_sample
    if classes not in shape or len(samples.labels) != len(samples) * samples.members_per_sample:
        events.warn(
            f"eval.dataset has labels, but the output {name!r} {list(shape)} is no classifier's: no top-1."
        )
        samples.labels = None
    elif max(samples.labels) >= classes:
        raise UserError(
            f"eval.dataset has the label {max(samples.labels)}, but {name!r} has {classes} classes."
        )


def evaluate(
    original: Network,
    network: Network,
    plan: QuantPlan,
    samples: SampleSet,
    state_pairs: Mapping[str, str],
    limit: int | None = None,
) -> dict[str, Any]:
    """`network` is the one that `plan` describes; it differs from `original` after an equaliser."""
    count = min(len(samples), limit or len(samples))
    # The rows of such an output, as of NMS, do not correspond between the two models.
    varying = [name_of(v) for v in original.model.graph.outputs if v.shape is None or v.shape.is_dynamic()]
    similarities: dict[str, Similarity] = defaultdict(Similarity)
    same_shape, identical = Counter[str](), Counter[str]()
    classes: list[list[np.ndarray]] = []
    pairs = zip(
        float_predictions(original, samples, state_pairs, count),
        predictions(network, plan, samples, state_pairs, count),
        strict=True,
    )
    with events.progress("Evaluating", count) as advance:
        for exact, quantized in pairs:
            for name in exact:
                if name in varying:
                    same_shape[name] += np.shape(exact[name]) == np.shape(quantized[name])
                    identical[name] += np.array_equal(exact[name], quantized[name])
                else:
                    similarities[name].add(exact[name], quantized[name])
            if samples.labels is not None:
                scores = (outputs[original.outputs[0]] for outputs in (exact, quantized))
                classes.append([rows.reshape(samples.members_per_sample, -1).argmax(1) for rows in scores])
            advance(1)
    for name, similarity in similarities.items():
        if similarity.skipped:
            events.warn(f"The float model's {name!r} has NaN or infinity; its scores leave those values out.")
    metrics: dict[str, Any] = {
        "samples": count,
        "outputs": {name: similarity.figures() for name, similarity in similarities.items()},
    }
    if varying:
        metrics["varying_outputs"] = {
            name: {"same_shape": 100 * same_shape[name] / count, "identical": 100 * identical[name] / count}
            for name in varying
        }
    return metrics if samples.labels is None else metrics | _top1(classes, samples.labels)


def _top1(classes: list[list[np.ndarray]], labels: list[int]) -> dict[str, float]:
    exact, quantized = np.concatenate(classes, axis=1)
    labels = labels[: len(exact)]
    return {
        "top1": 100 * float(np.mean(quantized == labels)),
        "float_top1": 100 * float(np.mean(exact == labels)),
        "agreement": 100 * float(np.mean(exact == quantized)),
    }
