"""Runs another quantizer: peers.py NAME BITS FLOAT.onnx IMAGES.npy OUT.onnx

It imports nothing of qforge, as Quark and NNCF need environments of their own. All peers get per-channel
symmetric weights in every layer and U8 activations, as qforge's Axera targets have.
"""

import sys
import time

import numpy as np
from onnxruntime import quantization


class Images(quantization.CalibrationDataReader):
    def __init__(self, images: np.ndarray) -> None:
        self._images = iter(images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        image = next(self._images, None)
        return None if image is None else {"input": image}


def with_onnxruntime(bits: str, model: str, images: np.ndarray, output: str) -> None:
    quantization.quantize_static(
        model,
        output,
        Images(images),
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType[f"QInt{bits}"],
        per_channel=True,
        extra_options={"WeightSymmetric": True},
    )


def with_quark(bits: str, model: str, images: np.ndarray, output: str) -> None:
    """Its AdaRound, at its own defaults."""
    from quark import onnx as quark

    if bits != "8":
        sys.exit("Quark 0.13 writes 8-bit weights whatever it is asked for.")
    adaround = {"OptimAlgorithm": "adaround", "NumIterations": 1000, "LearningRate": 0.1, "BatchSize": 1}
    settings = quark.QuantizationConfig(
        quant_format=quark.QuantFormat.QDQ,
        calibrate_method=quark.CalibrationMethod.MinMax,
        activation_type=quark.QuantType.QUInt8,
        weight_type=quark.QuantType.QInt8,
        per_channel=True,
        include_cle=False,
        include_fast_ft=True,
        extra_options={"WeightSymmetric": True, "FastFinetune": {**adaround, "DataSize": len(images)}},
    )
    quantizer = quark.ModelQuantizer(quark.Config(global_quant_config=settings))
    quantizer.quantize_model(model, output, Images(images))


def with_nncf(bits: str, model: str, images: np.ndarray, output: str) -> None:
    """With its bias correction. Uninstall openvino-telemetry first, or it reports its use."""
    import nncf
    import onnx

    if bits != "8":
        sys.exit("NNCF's quantize() has only 8-bit weights.")
    loaded = onnx.version_converter.convert_version(onnx.load(model), 17)  # per-channel scales need opset 13
    data = nncf.Dataset([{loaded.graph.input[0].name: image} for image in images])
    preset = nncf.QuantizationPreset.MIXED
    onnx.save(nncf.quantize(loaded, data, preset=preset, subset_size=len(images)), output)


if __name__ == "__main__":
    name, bits, model, images, output = sys.argv[1:]
    peer = {"onnxruntime": with_onnxruntime, "quark": with_quark, "nncf": with_nncf}[name]
    loaded = np.load(images)
    started = time.perf_counter()
    peer(bits, model, loaded, output)
    print(f"\n{time.perf_counter() - started}")
