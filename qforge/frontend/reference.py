"""ONNX Runtime as the reference for what a model computes."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as _errors

from qforge.core.graph import Sample
from qforge.core.inference import IR_VERSION
from qforge.frontend.loading import read_model
from qforge.frontend.storage import split_off_weights

RUNTIME_ERRORS = (
    _errors.Fail,
    _errors.InvalidArgument,
    _errors.InvalidGraph,
    _errors.NotImplemented,
    _errors.RuntimeException,
    RuntimeError,
)
"""What ONNX Runtime raises for a model or a feed that it cannot run; they share no base class."""


class ReferenceSession:
    """Runs a model of any size as written, with no graph optimisation and no copy of its weights.

    `tensors` names what `run` returns, inner tensors included; by default, the model's outputs.
    """

    def __init__(self, model: ir.Model | Path | str, tensors: Sequence[str] | None = None) -> None:
        proto, self._weights = split_off_weights(
            model if isinstance(model, ir.Model) else read_model(Path(model))
        )
        self._tensors = list(
            dict.fromkeys([v.name for v in proto.graph.output] if tensors is None else tensors)
        )
        # Declared shapes add nothing, and stale ones would be refused.
        del proto.graph.value_info[:], proto.graph.output[:]
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self._tensors)
        threads = os.environ.get("OMP_NUM_THREADS", "")
        self._session = start_session(proto, int(threads) if threads.isdigit() else 0)

    def run(self, sample: Sample) -> dict[str, np.ndarray]:
        results = self._session.run(self._tensors, {**self._weights, **sample})
        return dict(zip(self._tensors, results, strict=True))


def start_session(proto: onnx.ModelProto, threads: int) -> onnxruntime.InferenceSession:
    """With `threads` 0, the runtime chooses."""
    proto.ir_version = IR_VERSION  # the onnx package writes versions that the runtime does not know yet
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4  # its errors reach us as exceptions
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_cpu_mem_arena = False  # one result would keep all of its memory
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
