"""Compiles the model that rknn.json describes, with Rockchip's rknn-toolkit2.

Run it with a Python that has the toolkit: python convert.py [FOLDER]. With a folder, each N.in.npz in it
is then run in the toolkit's simulator, and gives N.out.npz. Both hold their arrays in the model's order.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from rknn.api import RKNN


def require(status: int, action: str) -> None:
    if status != 0:
        sys.exit(f"E RKNN: could not {action}.")


def convert(folder: Path, feeds: list) -> None:
    job = json.loads((folder / "rknn.json").read_text(encoding="utf-8"))
    toolkit = RKNN(verbose=True)  # only then does it print which layers run on the NPU
    require(toolkit.config(**job["config"]), "take its settings")
    require(toolkit.load_onnx(str(folder / job["model"])), "load the model")
    require(toolkit.build(**job["build"]), "compile the model")
    require(toolkit.export_rknn(str(folder / job["output"])), "save the compiled model")
    if feeds:  # the simulator cannot load a saved model, so it has to run in this process
        require(toolkit.init_runtime(), "start its simulator")
    for path in feeds:
        inputs = list(np.load(path).values())
        outputs = toolkit.inference(inputs, data_format=["nhwc" if x.ndim == 4 else "nchw" for x in inputs])
        np.savez(path.with_name(path.name.replace(".in.", ".out.")), *outputs)
    toolkit.release()


if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    samples = Path(sys.argv[1]).resolve() if sys.argv[1:] else None
    with tempfile.TemporaryDirectory(dir=samples) as scratch:
        # The toolkit leaves copies of the model in the working folder and in the temporary one.
        os.chdir(scratch)
        tempfile.tempdir = scratch
        convert(here, sorted(samples.glob("*.in.npz")) if samples else [])
