"""Files that qforge 0.1 wrote, which every later release must open. Never write them again: add others."""

from pathlib import Path

import numpy as np
import onnxruntime

import qforge

STORED = Path(__file__).parent / "stored"
RUN = dict(np.load(STORED / "run.npz"))
OUTPUTS = ["scores", "features"]


def outputs_of(program):
    return qforge.InferenceSession(program).run(OUTPUTS, {"image": RUN["image"]})


def test_the_program_gives_the_same_bytes():
    for name, result in zip(OUTPUTS, outputs_of(STORED / "compiled.qfx"), strict=True):
        np.testing.assert_array_equal(result, RUN[name], strict=True)


def test_those_bytes_are_near_the_float_models():
    session = onnxruntime.InferenceSession(STORED / "frontend/optimized.onnx")
    images = (RUN["image"].transpose(0, 3, 1, 2).astype(np.float32) - 128) / 64
    for index, image in enumerate(images):
        for name, exact in zip(OUTPUTS, session.run(OUTPUTS, {"image": image[None]}), strict=True):
            assert np.linalg.norm(RUN[name][index] - exact[0]) < 0.02 * np.linalg.norm(exact)


def test_a_build_restarts_from_the_plan_and_gives_the_same_results(tmp_path):
    overrides = [f"input={STORED}", "model_type=QuantAxModel", f"output_dir={tmp_path}"]
    qforge.build(qforge.load_config(STORED / "config.json", overrides))
    for name, result in zip(OUTPUTS, outputs_of(tmp_path / "compiled.qfx"), strict=True):
        np.testing.assert_array_equal(result, RUN[name])
