"""What a user has on disk before a build: a model and some data."""

from pathlib import Path

import numpy as np
import onnx

SHAPE = (1, 3, 8, 8)
TINY = ["input=model.onnx", "calibration.dataset=samples", "calibration.format=Numpy"]
FEW_STEPS = "quant.finetune_epochs=4"

_CLASSIFIER = """
classifier (float[1, 3, 8, 8] image) => (float[1, 5] scores) {
    [stem] a = Conv <pads = [1, 1, 1, 1]> (image, w1, b1)
    b = Relu (a)
    [branch] c = Conv <pads = [1, 1, 1, 1]> (b, w2, b2)
    d = Add (b, c)
    e = GlobalAveragePool (d)
    f = Flatten (e)
    [head] scores = Gemm <transB = 1> (f, w3, b3)
}"""


def model_from(text, **constant_shapes):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21, "acme" : 1]>\n{text}')
    rng = np.random.default_rng(0)
    for name, shape in constant_shapes.items():
        array = rng.normal(scale=0.2, size=shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def classifier():
    model = model_from(_CLASSIFIER, w1=(4, 3, 3, 3), b1=(4,), w2=(4, 4, 3, 3), b2=(4,), w3=(5, 4), b3=(5,))
    del model.opset_import[1]
    return model


def write_samples(folder, shape=SHAPE, count=16):
    Path(folder).mkdir()
    rng = np.random.default_rng(1)
    for number in range(count):
        np.save(f"{folder}/{number}.npy", rng.normal(rng.normal(), size=shape).astype(np.float32))


def contents(folder):
    """Every file's bytes. Curves are left out: they are written while a build runs, even one that fails."""
    files = {path.relative_to(folder).as_posix(): path for path in Path(folder).rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in files.items() if not name.startswith("tensorboard/")}
