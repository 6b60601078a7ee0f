"""What a model answers, sample by sample, as it will when deployed."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import islice

import numpy as np
import onnx
import onnx_ir as ir
import torch

from qforge import reuse
from qforge.core.graph import Sample, constant_of, name_of, on_cpu, shape_of
from qforge.core.plan import QuantPlan
from qforge.data import SampleSet
from qforge.engine.identity import NetworkIdentity
from qforge.engine.network import Network
from qforge.engine.streaming import roll
from qforge.frontend.reference import start_session
from qforge.lowering.host import host_inputs, host_model
from qforge.quant.fake_quantized import FakeQuantized

_CACHED_ELEMENTS = 1 << 24


@torch.no_grad()
def predictions(
    network: Network,
    plan: QuantPlan,
    samples: SampleSet,
    state_pairs: Mapping[str, str],
    limit: int | None = None,
) -> Iterator[Sample]:
    """The model's outputs, and the tensors that its CPU tail reads. An empty plan gives the float model's."""
    run_tail = _cpu_tail(network.model)
    for feed, results in islice(_npu_results(network, plan, samples, state_pairs, limit), limit):
        rounded = {
            name: grid.dequantize(grid.quantize(array)) if (grid := plan.tensor_grid(name)) else array
            for name, array in (feed.items() if run_tail else ())
        }
        yield results | (run_tail(rounded | results) if run_tail else {})


def float_predictions(
    network: Network, samples: SampleSet, state_pairs: Mapping[str, str], count: int
) -> Iterator[Sample]:
    """The float model's, which no method changes: from the cache, unless they are large or a CPU tail's."""
    fresh = predictions(network, QuantPlan(), samples, state_pairs, count)
    size = sum(math.prod(shape_of(network.activations[name])) for name in network.outputs) * count
    if size > _CACHED_ELEMENTS or {*map(name_of, network.model.graph.outputs)} - {*network.outputs}:
        yield from fresh
        return
    cache = reuse.cache()
    key = cache.key("predictions", NetworkIdentity(network), samples, state_pairs, count)
    if entry := cache.load(key):
        yield from ({name: rows[row, ...] for name, rows in entry.arrays.items()} for row in range(count))
        return
    seen = []
    for outputs in fresh:
        seen.append(outputs)
        yield outputs
    cache.save(key, reuse.Entry(arrays={name: np.stack([each[name] for each in seen]) for name in seen[0]}))


def _npu_results(
    network: Network, plan: QuantPlan, samples: SampleSet, state_pairs: Mapping[str, str], limit: int | None
) -> Iterator[tuple[Sample, Sample]]:
    hooks = FakeQuantized(network, plan)
    if state_pairs:  # fed its own state, so that its errors build up as they will on the device
        for step, (state, results) in zip(samples, roll(network, samples, state_pairs, hooks), strict=True):
            yield step | state, results
        return
    for batch in network.batches(islice(samples, limit)):
        yield from zip(_rows(batch), _rows(network.forward(batch, hooks)), strict=True)


def _rows(batch: Mapping[str, torch.Tensor]) -> Iterator[Sample]:
    arrays = [tensor.cpu().numpy() for tensor in batch.values()]
    for row in range(len(arrays[0])):
        yield {name: array[row, ...] for name, array in zip(batch, arrays, strict=True)}


def _cpu_tail(model: ir.Model) -> Callable[[Sample], Sample] | None:
    """Gives the outputs that the NPU does not: the tail's, and any input or constant passed through."""
    outputs = [value for value in model.graph.outputs if (node := value.producer()) and on_cpu(node)]
    passed = {name_of(value): constant_of(value) for value in model.graph.outputs if not value.producer()}
    if not (outputs or passed):
        return None
    inputs = host_inputs(model.graph)
    session = start_session(onnx.load_from_string(host_model(model, inputs, outputs)), 1) if outputs else None

    def run(known: Sample) -> Sample:
        feed = {name: known[name].copy() for name in map(name_of, inputs)}  # ORT wants C order
        computed = dict(zip(map(name_of, outputs), session.run(None, feed) if session else (), strict=True))
        return computed | {name: known[name] if data is None else data for name, data in passed.items()}

    return run
