"""Small models and plans for tests."""

from dataclasses import is_dataclass, replace

import numpy as np
import onnx
import onnx_ir as ir
import torch

from qforge.config.schema import DataType, LayerConfig, QuantConfig
from qforge.core.graph import input_specs
from qforge.core.scheme import Scheme
from qforge.engine.network import FLOAT, Network
from qforge.frontend import canonicalize
from qforge.frontend.reference import ReferenceSession
from qforge.quant.fake_quantized import FakeQuantized
from qforge.quant.quantize import quantize

CPU = torch.device("cpu")
GENERIC = Scheme("generic")


def parse(text, seed=0, **constants):
    """A canonical model from ONNX text. A constant given as a tuple is random, of that shape."""
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]>\n{text}')
    rng = np.random.default_rng(seed)
    for name, value in constants.items():
        if isinstance(value, tuple):
            value = rng.normal(size=value) / np.sqrt(np.prod(value[1:]) if len(value) > 1 else 10)
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return canonicalize(ir.from_proto(proto))


def random_samples(model, count=32, seed=1):
    """Neighbouring values are correlated, as in real signals; white noise leaves a solver nothing to use."""
    rng = np.random.default_rng(seed)

    def signal(shape):
        noise = rng.normal(size=shape)
        for axis in range(1, len(shape)):
            noise = (noise + np.roll(noise, 1, axis) + np.roll(noise, 2, axis)) / np.sqrt(3)
        return noise

    specs = input_specs(model)
    return [{spec.name: signal(spec.shape).astype(spec.dtype) for spec in specs} for _ in range(count)]


def quant_config(**settings):
    """A section may be a dict of the constants that differ from their defaults."""
    config = QuantConfig(protect=False)
    for key, value in settings.items():
        if isinstance(value, dict) and is_dataclass(section := getattr(config, key)):
            settings[key] = replace(section, **value)
    return replace(config, **settings)


def layer_config(**fields):
    return LayerConfig(**{key: DataType(v) if key.endswith("data_type") else v for key, v in fields.items()})


def calibrated(model, samples, scheme=GENERIC, **quant_settings):
    return quantize(Network(model, CPU), samples, quant_config(**quant_settings), scheme)


@torch.no_grad()
def run_torch(model, samples, plan=None, tensors=None):
    """The outputs, or `tensors`, for all samples stacked; fake-quantized if there is a plan."""
    network = Network(model, CPU)
    hooks = FLOAT if plan is None else FakeQuantized(network, plan)
    return _stacked(
        [network.forward(batch, hooks, tensors) for batch in network.batches(samples)], np.concatenate
    )


def run_onnx_runtime(model, samples, tensors=None):
    session = ReferenceSession(model, tensors)
    return _stacked([session.run(sample) for sample in samples], np.stack)


def _stacked(results, join):
    return {name: join([np.asarray(result[name]) for result in results]) for name in results[0]}


def sqnr_db(model, plan, samples):
    """Over all outputs together."""
    exact, rounded = (run_torch(model, samples, which).values() for which in (None, plan))
    exact, rounded = (np.concatenate([x.ravel() for x in side], dtype=float) for side in (exact, rounded))
    return 10 * np.log10(np.sum(exact**2) / np.sum((exact - rounded) ** 2))


def contents(plan):
    """All of a plan, in a form that `==` compares."""
    weights = {
        node: [
            (v.dtype, v.shape, v.tobytes()) if isinstance(v, np.ndarray) else v for v in vars(layer).values()
        ]
        for node, layer in plan.weights.items()
    }
    return plan.groups, plan.tensors, plan.edges, weights
