"""A residual unit, and the training that the reconstruction loop sets up for it."""

from unittest import mock

from qforge.config.methods import FinetuneSettings
from qforge.config.schema import QuantConfig
from qforge.engine.network import Network
from qforge.quant.learning.loop import Learning
from qforge.quant.quantize import quantize
from tests.graphs import CPU, GENERIC, parse, random_samples

STEPS = 12
METHODS = ["adaround", "brecq", "qdrop", "lsq"]


def residual_unit():
    text = """
    unit (float[1, 3, 6, 6] x) => (float[1, 4] y) <int64[2] flat = {1, 36}> {
        a = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)
        b = Relu (a)
        c = Conv <pads = [1, 1, 1, 1], group = 4> (b, w2)
        d = Add (b, c)
        e = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (d)
        f = Add (e, offset)
        g = Reshape (f, flat)
        y = Gemm <transB = 1> (g, w3)
    }"""
    return parse(text, w1=(4, 3, 3, 3), b1=(4,), w2=(4, 1, 3, 3), offset=(1, 4, 3, 3), w3=(4, 36))


def settings_for(method, **finetune):
    return QuantConfig(
        **{f"enable_{method}": True},
        weight_bits=4,
        finetune_epochs=STEPS,
        finetune_batch_size=4,
        finetune_block_size=4,
        finetune=FinetuneSettings(**finetune),
    )


def plan_for(settings, device=CPU):
    model = residual_unit()
    return quantize(Network(model, device), random_samples(model), settings, GENERIC)


def training_for(method, device=CPU, **finetune):
    return training_with(settings_for(method, **finetune), device)


def training_with(settings, device=CPU):
    trainings = []
    with mock.patch.object(Learning, "fit", lambda self, block: trainings.append(self.prepare(block, 4))):
        plan_for(settings, device)
    return trainings[0]
