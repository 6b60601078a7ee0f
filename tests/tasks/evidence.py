"""Made-up outputs for the tasks to recognise, with no model behind them."""

import numpy as np
import onnx_ir as ir

from qforge.tasks import choose_task
from qforge.tasks.task import Evidence


def evidence(outputs, last_op="FullyConnected", inputs=None):
    """`outputs` has one sample's arrays by name. Each comes from a node of the type `last_op`."""
    inputs = {"image": np.zeros((1, 3, 64, 64), np.float32)} if inputs is None else inputs
    outputs = {name: a.astype(np.float32) if a.dtype.kind == "f" else a for name, a in outputs.items()}
    fed = [ir.val(name, shape=array.shape) for name, array in inputs.items()]
    nodes = [ir.node(last_op, fed[:1], outputs=[ir.val(name)]) for name in outputs]
    graph = ir.Graph(fed, [node.outputs[0] for node in nodes], nodes=nodes)
    return Evidence(graph, list(outputs), [inputs | outputs])


def task_for(outputs, last_op="FullyConnected", inputs=None, name="auto"):
    return choose_task(name, evidence(outputs, last_op, inputs))
