"""ONNX Runtime's static quantizer: pre-processing, then min/max U8 Q/DQ with per-channel S8 weights."""

import os
from pathlib import Path
from unittest.mock import patch

import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.tools.onnx_model_utils import make_input_shape_fixed

from experiments.zoo.inputs import Arrays
from experiments.zoo.subject import Subject
from qforge.frontend.reference import ReferenceSession

_PER_CHANNEL_OPSET = 13


class _Feeds(quantization.CalibrationDataReader):
    def __init__(self, feeds: list[Arrays]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Arrays | None:
        return next(self._feeds, None)


class _Options(onnxruntime.SessionOptions):
    """The quantizer opens its own sessions, which would ignore OMP_NUM_THREADS."""

    def __init__(self) -> None:
        super().__init__()
        self.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS") or 0)


@patch("onnxruntime.SessionOptions", _Options)
def quantize_with_onnxruntime(subject: Subject, output: Path) -> None:
    feeds = [feed for feed, _ in subject.roll(ReferenceSession(subject.model).run, "calibration")]
    model = onnx.load(subject.model)
    for name, array in feeds[0].items():
        make_input_shape_fixed(model.graph, name, array.shape)
    if max(entry.version for entry in model.opset_import if not entry.domain) < _PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
    fixed, prepared = output.with_name("fixed.onnx"), output.with_name("prepared.onnx")
    output.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, fixed)
    del model
    quantization.quant_pre_process(fixed, prepared, skip_symbolic_shape=True)
    quantization.quantize_static(
        prepared,
        output,
        _Feeds(feeds),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )
    fixed.unlink()
    prepared.unlink()
