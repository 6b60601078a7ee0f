"""The quantized model against the float one, at the outputs and layer by layer."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qforge import events
from qforge.analysis.similarity import Similarity
from qforge.data import SampleSet
from qforge.engine.network import FLOAT, Hooks, Network
from qforge.engine.streaming import roll
from qforge.errors import UserError
from qforge.graph import Sample, has_weights, name_of, shape_of
from qforge.quant.fake_quantized import FakeQuantized
from qforge.quant.op_rules import sole_reader
from qforge.quant.plan import QuantPlan


@torch.no_grad()
def predictions(
    network: Network,
    hooks: Hooks,
    samples: SampleSet,
    state_pairs: Mapping[str, str],
    limit: int | None = None,
) -> Iterator[Sample]:
    """Each sample's outputs. A streaming model is fed its own state, as it will be when deployed."""
    if state_pairs:
        yield from islice((outputs for _, outputs in roll(network, samples, state_pairs, hooks)), limit)
        return
    for batch in network.batches(islice(samples, limit)):
        outputs = {name: tensor.cpu().numpy() for name, tensor in network.forward(batch, hooks).items()}
        yield from (dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True))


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
    similarities: dict[str, Similarity] = defaultdict(Similarity)
    classes: list[list[np.ndarray]] = []
    pairs = zip(
        predictions(original, FLOAT, samples, state_pairs, count),
        predictions(network, FakeQuantized(network, plan), samples, state_pairs, count),
        strict=True,
    )
    with events.progress("Evaluating", count) as advance:
        for exact, quantized in pairs:
            for name in exact:
                similarities[name].add(exact[name], quantized[name])
            if samples.labels is not None:
                scores = (outputs[original.outputs[0]] for outputs in (exact, quantized))
                classes.append([rows.reshape(samples.members_per_sample, -1).argmax(1) for rows in scores])
            advance(1)
    metrics: dict[str, Any] = {
        "samples": count,
        "outputs": {name: {"sqnr_db": s.sqnr_db, "cosine": s.cosine} for name, s in similarities.items()},
    }
    if samples.labels is not None:
        exact_class, quantized_class = np.concatenate(classes, axis=1)
        labels = samples.labels[: len(exact_class)]
        metrics["top1"] = 100 * float(np.mean(quantized_class == labels))
        metrics["float_top1"] = 100 * float(np.mean(exact_class == labels))
        metrics["agreement"] = 100 * float(np.mean(exact_class == quantized_class))
    return metrics


@torch.no_grad()
def accumulated_errors(network: Network, plan: QuantPlan, samples: Iterable[Sample]) -> dict[str, Similarity]:
    """By layer, in order: its output, after any fused activation, with all earlier errors in it."""
    written = {}
    for node in filter(has_weights, network.nodes):
        output, reader = node.outputs[0], sole_reader(node.outputs[0])
        fused = reader in network.nodes and name_of(output) not in plan.tensors
        written[name_of(node)] = name_of(reader.outputs[0] if reader and fused else output)
    similarities: dict[str, Similarity] = defaultdict(Similarity)
    quantized = FakeQuantized(network, plan)
    for sample in samples:
        [batch] = network.batches([sample])
        both: list[dict[str, Tensor]] = [
            network.forward(batch, h, set(written.values())) for h in (FLOAT, quantized)
        ]
        for layer, tensor in written.items():
            similarities[layer].add(*(tensors[tensor].cpu().numpy() for tensors in both))
    return similarities
