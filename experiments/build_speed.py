"""Whole builds against an earlier qforge and ONNX Runtime's quantizer, as ratios from one run.

    git worktree add ../released e0ae22e
    python experiments/build_speed.py ../released --classifier resnet18.onnx photos/ other-photos/ \\
        --detector yolox_nano.onnx coco-photos/ --threads 2

Each build is a process of its own with an empty cache. The classifier calibrates on the first 128 photos, and
its SQNR is taken in ONNX Runtime on the other photos. On a busy machine only the CPU times mean anything.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from qforge.frontend.reference import ReferenceSession

HERE = Path(__file__).resolve().parent
MEAN, STD, IMAGES = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375], 128
ROWS = {
    "solve-8": ["quant=solve"],
    "solve-4": ["quant=solve", "quant.weight_bits=4"],
    "adaround-4": ["quant=adaround", "quant.weight_bits=4"],
    "brecq-4": ["quant=brecq", "quant.weight_bits=4"],
    "minmax": ["quant=minmax", "quant.protect=false"],
    "detector": [],
}


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_gb: float


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("released", type=Path, help="a checkout of the qforge to compare with")
    parser.add_argument("--classifier", nargs=3, type=Path, metavar=("MODEL", "PHOTOS", "OTHER_PHOTOS"))
    parser.add_argument("--detector", nargs=2, type=Path, metavar=("YOLOX", "PHOTOS"))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    for row in options.rows:
        if not getattr(options, needed := "detector" if row == "detector" else "classifier"):
            parser.error(f"the row {row} needs --{needed}")
    print("| Row | Wall, s | CPU, s | Peak, GB | Quality |\n|---|---|---|---|---|")
    for row in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            (ours, our_quality), (theirs, their_quality) = compare(row, options, Path(folder))
        cells = [f"{a:.3g} / {b:.3g} = {a / b:.2f}" for a, b in zip(ours, theirs, strict=True)]
        print("|", " | ".join([row, *cells, f"{our_quality} / {their_quality}"]), "|", flush=True)


def compare(row: str, options: argparse.Namespace, folder: Path) -> Iterator[tuple[Cost, str]]:
    """This checkout's cost and quality, then the baseline's."""
    model, photos, *other = options.detector if row == "detector" else options.classifier
    common = [f"input={model}", f"calibration.dataset={photos}", "target=ax650", *ROWS[row]]
    if row == "detector":
        common += ["calibration.mean=[0,0,0]", "calibration.std=[1,1,1]", "calibration.color=BGR"]
        common += ["calibration.fit=letterbox"]
        ours, theirs = [], ["quant=auto"]
    else:
        common += [f"calibration.size={IMAGES}", f"calibration.mean={MEAN}", f"calibration.std={STD}"]
        ours, theirs = ["calibration.spread=false"], []
    for side, checkout, own in (("ours", HERE.parent, ours), ("theirs", options.released, theirs)):
        output = folder / side
        quantized = output / "quant/model.qdq.onnx"
        command = ["-m", "qforge", *common, *own, f"output_dir={output}"]
        if row == "minmax" and side == "theirs":  # it is handed arrays, where qforge decodes JPEGs
            np.save(arrays := folder / "photos.npy", read_photos(photos))
            quantized = folder / "peer.onnx"
            command = [HERE / "comparison/peers.py", "onnxruntime", "8", model, arrays, quantized]
        cost = measure(command, checkout, folder / f"{side}-cache", options.threads)
        if other:
            yield cost, "{:.2f} dB ({:.2f} centred)".format(*sqnr_db(model, quantized, read_photos(other[0])))
        else:
            metrics = json.loads((output / "metrics.json").read_text())
            yield cost, metrics.get("verdict", "no verdict")


def measure(command: list[str | Path], checkout: Path, cache: Path, threads: int) -> Cost:
    variables = {"PYTHONPATH": checkout.resolve(), "QFORGE_CACHE": cache, "OMP_NUM_THREADS": threads}
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    cores = sorted(os.sched_getaffinity(0))[-threads:]  # ONNX Runtime's quantizer has no setting for threads
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-P", *command], env=environment, stdout=log, stderr=log)
        os.sched_setaffinity(process.pid, cores)
        _, status, usage = os.wait4(process.pid, 0)
        wall, process.returncode = time.perf_counter() - started, os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    return Cost(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9)


def read_photos(folder: Path) -> np.ndarray:
    """The first ones, each as a batch of one. They must have the model's size already."""
    pixels = np.stack([Image.open(path).convert("RGB") for path in sorted(folder.glob("*.jpg"))[:IMAGES]])
    return ((pixels - np.float32(MEAN)) / np.float32(STD)).transpose(0, 3, 1, 2)[:, None].copy()


_float_logits: dict[Path, np.ndarray] = {}


def sqnr_db(model: Path, quantized: Path, photos: np.ndarray) -> list[float]:
    """Also without the error that all of a photo's logits share, which changes no class."""

    def logits(path: Path) -> np.ndarray:
        session = ReferenceSession(path)
        return np.stack([result for photo in photos for result in session.run({"input": photo}).values()])

    if model not in _float_logits:
        _float_logits[model] = logits(model)
    exact = _float_logits[model]
    error = logits(quantized) - exact
    errors = error, error - error.mean(-1, keepdims=True)
    return [10 * np.log10(np.square(exact).sum() / np.square(each).sum()) for each in errors]


if __name__ == "__main__":
    main()
