"""What a model answers, sample by sample, as it will when deployed."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from itertools import islice

import numpy as np
import onnx
import onnx_ir as ir
import torch

from qforge import reuse
from qforge.core.graph import Sample, Samples, constant_of, name_of, on_cpu, shape_of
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
    samples: Samples,
    state_pairs: Mapping[str, str],
    tensors: Collection[str],
    limit: int | None = None,
) -> Iterator[Sample]:
    """Yields the `tensors` of each sample, from the NPU or the CPU tail. An empty plan means float."""
    hooks, run_tail = FakeQuantized(network, plan), _cpu_tail(network, tensors)
    to_host = map(name_of, host_inputs(network.model.graph) if run_tail else ())
    keep = [name for name in dict.fromkeys([*tensors, *to_host]) if name in network.activations]
    if state_pairs:  # fed its own state, so that its errors build up as they will on the device
        assert isinstance(samples, SampleSet)
        rows = (results for _, results in roll(network, samples, state_pairs, hooks, keep))
    else:
        batches = network.batches(islice(samples, limit))
        rows = (row for batch in batches for row in _rows(network.forward(batch, hooks, keep)))
    for results in islice(rows, limit):
        results |= run_tail(results) if run_tail else {}
        yield {name: results[name] for name in tensors}


def float_predictions(
    network: Network, samples: Samples, state_pairs: Mapping[str, str], tensors: Collection[str]
) -> Iterator[Sample]:
    """The float model's results. They are cached between builds, unless large or from a CPU tail."""
    fresh = partial(predictions, network, QuantPlan(), samples, state_pairs, tensors)
    values = [network.activations.get(name) for name in tensors]
    if not all(values) or sum(math.prod(shape_of(v)) for v in values) * len(samples) > _CACHED_ELEMENTS:
        yield from fresh()
        return
    cache = reuse.cache()
    key = cache.key("predictions", NetworkIdentity(network), samples, state_pairs, list(tensors))
    if (entry := cache.load(key)) is None:
        seen = list(fresh())
        entry = reuse.Entry(arrays={name: np.stack([each[name] for each in seen]) for name in tensors})
        cache.save(key, entry)
    yield from ({name: entry.arrays[name][row, ...] for name in tensors} for row in range(len(samples)))


def _rows(batch: Mapping[str, torch.Tensor]) -> Iterator[Sample]:
    arrays = [tensor.cpu().numpy() for tensor in batch.values()]
    for row in range(len(arrays[0])):
        yield {name: array[row, ...] for name, array in zip(batch, arrays, strict=True)}


def _cpu_tail(network: Network, tensors: Collection[str]) -> Callable[[Sample], Sample] | None:
    """A function for the `tensors` that the NPU does not compute: the CPU tail's, and constants."""
    model = network.model
    wanted: list[ir.Value] = [v for n in model.graph if on_cpu(n) for v in n.outputs if v.name in tensors]
    constants = {name_of(v): data for v in model.graph.outputs if (data := constant_of(v)) is not None}
    if not (wanted or constants):
        return None
    inputs = host_inputs(model.graph)
    session = start_session(onnx.load_from_string(host_model(model, wanted)), 1) if wanted else None

    def run(known: Sample) -> Sample:
        feed = {name: np.array(known[name], order="C") for name in map(name_of, inputs)}
        computed = session.run(None, feed) if session else ()
        return dict(zip(map(name_of, wanted), computed, strict=True)) | constants

    return run
