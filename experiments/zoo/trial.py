"""One model through one quantizer. Each runs in a process of its own, so that its peak memory is its own."""

import resource
from itertools import islice
from typing import Any

import numpy as np

import qforge
from experiments.zoo.peer import quantize_with_onnxruntime
from experiments.zoo.subject import Subject, sqnr_db
from qforge.config import BuildConfig
from qforge.frontend.reference import ReferenceSession

PEER = "onnxruntime"
OVERRIDES = {"default": (), "uniform": ("quant=minmax", "quant.protect=false")}
_SIMULATED_SAMPLES = 2


def run_trial(subject: Subject, method: str, target: str, split: str, overrides: list[str]) -> dict[str, Any]:
    folder = subject.folder / f"{method}-{target}"
    quantized = folder / "quant/model.qdq.onnx"
    if method == PEER:
        quantize_with_onnxruntime(subject, quantized)
        result = {"peak_gb": _peak_gb()}
    else:
        config = subject.config(
            *OVERRIDES[method], f"target={target}", f"output_dir={folder}", "cache.enabled=false", *overrides
        )
        metrics = qforge.build(config).metrics
        result = {"peak_gb": _peak_gb(), "simulator_db": _simulator_against_qdq(subject, config, split)}
        result |= {key: metrics[key] for key in ("verdict", "task", "wide_macs")}
        uniform_ms = metrics["protection"].get("unprotected_latency_ms", metrics["latency_ms"])
        result["relative_latency"] = metrics["latency_ms"] / uniform_ms
    return result | (subject.score(quantized, split) if subject.task.measure else {})


def _peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def _simulator_against_qdq(subject: Subject, config: BuildConfig, split: str) -> float:
    """The SQNR of the first output. The program normalises images itself, so it gets their pixels."""
    session = qforge.InferenceSession(f"{config.output_dir}/compiled.qfx")
    reference = ReferenceSession(f"{config.output_dir}/quant/model.qdq.onnx")
    expected, simulated = [], []
    for feed, outputs in islice(subject.roll(reference.run, split), _SIMULATED_SAMPLES):
        if config.calibration.mean:
            mean, std = (
                np.float32(x)[:, None, None] for x in (config.calibration.mean, config.calibration.std)
            )
            feed = {name: np.rint(image * std + mean) for name, image in feed.items()}
        first = next(iter(outputs))
        expected.append(outputs[first])
        simulated += session.run([first], feed)
    return sqnr_db(np.array(expected), np.array(simulated))
