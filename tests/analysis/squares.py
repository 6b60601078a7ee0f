"""A real, tiny detector of red, green and blue squares, with photos and YOLO labels for it."""

import numpy as np
import onnx
import onnx_ir as ir
from PIL import Image

import qforge
from tests.export.models import as_written

NAMES = ["red", "green", "<b>blue</b>"]


def write_photos(folder, count, seed):
    """128 by 64, so that a letterbox of 64 halves them and pads 16 rows. A square fills one cell."""
    rng = np.random.default_rng(seed)
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    for number in range(count):
        pixels, rows = rng.integers(90, 130, (64, 128, 3), np.uint8), []
        for cell in rng.choice(32, 3, replace=False):
            (row, column), label = divmod(cell, 8), rng.integers(3)
            pixels[16 * row : 16 * row + 16, 16 * column : 16 * column + 16, label] = rng.integers(200, 256)
            rows.append(f"{label} {(column + 0.5) / 8} {(row + 0.5) / 4} 0.125 0.25\n")
        Image.fromarray(pixels).save(folder / f"images/{number}.png")
        (folder / f"labels/{number}.txt").write_text("".join(rows))
    return folder


def write_model(path, batch=1):
    """With YOLOv8's output, and the metadata of its exports."""
    contrast = np.ones((3, 3, 8, 8)) * (1.5 * np.eye(3) - 0.5)[..., None, None] / 64
    centres = 8 * np.indices((8, 8))[::-1] + 4
    model = as_written(
        f"""g (float[{batch},3,64,64] x) => (float[{batch},7,64] y) {{
            contrasts = Conv <strides = [8, 8]> (x, w1)  logits = Conv(contrasts, w2, b2)
            offsets = Conv(contrasts, w3)  boxes = Add(offsets, cells)  scores = Sigmoid(logits)
            joined = Concat <axis = 1> (boxes, scores)  y = Reshape(joined, shape)
        }}""",
        w1=contrast,
        w2=25 * np.eye(3)[..., None, None],
        b2=np.full(3, -7.0),
        w3=np.random.default_rng(0).normal(0, 0.1, (4, 3, 1, 1)),
        cells=np.r_[centres, np.full((2, 8, 8), 8.0)][None],
        shape=np.array([batch, 7, 64]),
    )
    model.metadata_props.update(names=str(dict(enumerate(NAMES))), stride="8", task="detect")
    onnx.save(ir.to_proto(model), path)
    return path


def builder(folder, batch=1):
    """Gives a function that builds it with any further settings."""
    common = [
        f"input={write_model(folder / 'squares.onnx', batch)}",
        f"calibration.dataset={write_photos(folder / 'calibration', 12, seed=0)}",
        f"eval.dataset={write_photos(folder / 'held_out', 10, seed=1)}",
        f"output_dir={folder / 'out'}",
        "target=ax650",
    ]
    return lambda *settings: qforge.build(qforge.load_config([*common, *settings]))
