"""Small models and plans for tests."""

import numpy as np
import onnx
import onnx_ir as ir
import torch

from qforge.config.schema import QuantConfig
from qforge.engine.network import Network
from qforge.frontend import canonicalize
from qforge.graph import input_specs
from qforge.quant.quantize import quantize
from qforge.quant.scheme import Scheme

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


def calibrated(model, samples, scheme=GENERIC, **quant_settings):
    return quantize(Network(model, CPU), samples, QuantConfig(**quant_settings), scheme)
