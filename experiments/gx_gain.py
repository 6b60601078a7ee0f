"""What our ranges and rounding gain over gxnpuc's plain min/max: `python -m experiments.gx_gain`.

Every figure comes from our model of a core's arithmetic. Neither gxnpuc nor a chip computes any.
`minmax` stands for gxnpuc alone: one range per tensor from its extremes, and rounding to nearest.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch

from qforge import load_config
from qforge.config import BuildConfig
from qforge.core.graph import Sample, input_specs
from qforge.data import open_calibration, open_evaluation
from qforge.engine.custom_ops import load_model
from qforge.engine.network import FLOAT, Hooks, Network
from qforge.frontend import ModelSettings
from qforge.models import resolve_model
from qforge.quant.fake_quantized import FakeQuantized
from qforge.quant.graph_pass import equalize
from qforge.quant.quantize import quantize
from qforge.quant.similarity import Similarity
from qforge.targets import select_target

CORES = {
    "GRUS": ["target=grus"],
    "LEO, 4 bits": ["target=leo", "gx.compress_quant_bits=4"],
    "APUS": ["target=apus"],
}
FRAMES, BANDS, WIDTH, WORDS = 49, 10, 32, 12


def write_spotter(path: Path) -> None:
    """A depthwise-separable keyword spotter's shape. It is untrained: its weights are seeded noise."""
    body = "a0 = Conv <strides=[2,2], pads=[4,1,5,1]> (x, w0) r0 = Relu (a0)"
    shapes: dict[str, tuple[int, ...]] = {"w0": (WIDTH, 1, 10, 4), "dense": (WORDS, WIDTH)}
    for n in (1, 2):
        body += f" d{n} = Conv <group={WIDTH}, pads=[1,1,1,1]> (r{n - 1}, k{n}) e{n} = Relu (d{n})"
        body += f" a{n} = Conv (e{n}, w{n}) r{n} = Relu (a{n})"
        shapes |= {f"k{n}": (WIDTH, 1, 3, 3), f"w{n}": (WIDTH, WIDTH, 1, 1)}
    body += " m = GlobalAveragePool (r2) f = Flatten (m) y = Gemm <transB=1> (f, dense)"
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21]> '
        f"g (float[1,1,{FRAMES},{BANDS}] x) => (float[1,{WORDS}] y) {{ {body} }}"
    )
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        weight = random.normal(size=shape) * np.sqrt(2 / np.prod(shape[1:]))
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype(np.float32), name))
    onnx.save(model, path)


def drifting_features(count: int, seed: int) -> list[Sample]:
    """Each band is a random walk, since a spectrum changes little from frame to frame."""
    walks = np.random.default_rng(seed).normal(size=(count, 1, 1, FRAMES, BANDS)).cumsum(3) / np.sqrt(FRAMES)
    return [{"x": walk.astype(np.float32)} for walk in walks]


@torch.no_grad()
def outputs(network: Network, samples: list[Sample], hooks: Hooks = FLOAT) -> np.ndarray:
    results = (network.forward(batch, hooks) for batch in network.batches(samples))
    return np.concatenate([np.asarray(next(iter(result.values())), float) for result in results])


def sqnr_db(config: BuildConfig, count: int) -> float:
    target = select_target(config)
    original = Network(
        target.adapt(load_model(Path(config.input), ModelSettings.of(config))), torch.device("cpu")
    )
    if config.eval.dataset:
        specs = input_specs(original.model)
        calibration, held_out = (
            list(open_calibration(config, specs)),
            list(open_evaluation(config, specs) or []),
        )
    else:
        calibration, held_out = drifting_features(count, seed=1), drifting_features(count, seed=2)
    network = equalize(original, calibration, config.quant)
    plan = quantize(network, calibration, config.quant, target.scheme)
    exact, rounded = outputs(original, held_out), outputs(network, held_out, FakeQuantized(network, plan))
    similarity = Similarity()
    similarity.add(exact, rounded)
    return similarity.sqnr_db


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=64, help="To calibrate on, and as many to score on.")
    count = parser.parse_args().samples
    print("| Model | Core | `quant=minmax` | `quant=solve` |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        write_spotter(spotter := Path(folder, "spotter.onnx"))
        demo = [f"calibration.size={count}", f"eval.size={count}", "calibration.spread=false"]
        for title, model in (("Demo", demo), ("Keyword spotter", [f"input={spotter}"])):
            for core, settings in CORES.items():
                configs = (load_config([*model, *settings, f"quant={name}"]) for name in ("minmax", "solve"))
                scores = [f"{sqnr_db(resolve_model(config), count):.1f} dB" for config in configs]
                print(f"| {title} | {core} | {' | '.join(scores)} |", flush=True)


if __name__ == "__main__":
    main()
