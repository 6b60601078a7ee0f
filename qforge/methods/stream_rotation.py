"""Rotates a transformer's residual stream, so that no norm's output has outlying channels (arXiv:2404.00456).

Each norm's gain and shift go into the layers that read it. What is left of it commutes with the rotation,
and is the same op as before.
"""

import math

import numpy as np
import onnx_ir as ir

from qforge.core.graph import constant_of, input_at, shape_of
from qforge.methods.bases import rotation_about_ones
from qforge.quant.auto.costs import macs
from qforge.quant.equalize.added_nodes import Additions
from qforge.quant.equalize.streams import Stream
from qforge.quant.graph_pass import GraphProblem

_FEWEST_CHANNELS = 16
_MOST_ADDED_MACS = 0.1


def is_worth_rotating(stream: Stream) -> bool:
    """False if it would need many new layers, as where each norm writes the next stream (BERT)."""
    layers = [*stream.writers, *stream.readers, *(node for each in stream.norms.values() for node in each)]
    rotated = {*(node.inputs[index] for node, index in stream.entries), *(n.outputs[0] for n in stream.exits)}
    added = sum(math.prod(shape_of(value)) for value in rotated) * stream.channels
    return stream.channels >= _FEWEST_CHANNELS and added <= _MOST_ADDED_MACS * sum(map(macs, layers))


def rotate_constants(stream: Stream, problem: GraphProblem) -> None:
    rotation = _rotation(stream)
    problem.changed_regions.add(stream)
    for node in stream.writers:
        problem.mix_output(node, rotation)
    for node in stream.readers:
        problem.mix_input(node, rotation.T)
    for node, index, axis in stream.constants:
        data = np.moveaxis(problem.constant(node, index), axis, -1)
        data[...] = data @ rotation.T
    for norm in (*stream.norms, *stream.exits):
        gain, shift = _gain_and_shift(norm)
        problem.constant(norm, 1)[...] = 1
        if shift.any():
            problem.bias(norm)[...] = 0
        for node in stream.norms.get(norm, ()):
            if shift.any():
                problem.add_to_input(node, shift)
            problem.mix_input(node, gain[:, None] * rotation.T)


def add_rotating_layers(stream: Stream, additions: Additions) -> None:
    """Adds layers to rotate what enters the stream, or leaves it, through anything but a layer."""
    if not (stream.entries or stream.exits):
        return
    rotation = _rotation(stream)
    for source in dict.fromkeys(node.inputs[index] for node, index in stream.entries):
        inputs = [(node, index) for node, index in stream.entries if node.inputs[index] is source]
        additions.feed(inputs, "rotated", "FullyConnected", rotation, np.zeros_like(rotation[0]))
    for original in stream.exits:
        (gain, shift), norm = _gain_and_shift(original), additions.own(original)
        weight = gain[:, None] * rotation.T
        restored = additions.after(norm, "rotated", "FullyConnected", norm.outputs[0], weight, shift)
        additions.take_over(norm.outputs[0], restored)


def _rotation(stream: Stream) -> np.ndarray:
    return rotation_about_ones(stream.channels).astype(np.float32)


def _gain_and_shift(norm: ir.Node) -> tuple[np.ndarray, np.ndarray]:
    gain, shift = (constant_of(input_at(norm, index)) for index in (1, 2))
    assert gain is not None
    return gain, np.zeros_like(gain) if shift is None else shift
