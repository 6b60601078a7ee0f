"""One method on one model: run in a process of its own, then scored by ONNX Runtime."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

import qforge
from qforge.core.graph import TensorSpec
from qforge.data import SampleSet, open_calibration, open_evaluation
from qforge.frontend.reference import ReferenceSession
from qforge.quant.similarity import Similarity

_INPUT = [TensorSpec("input", (1, 3, 224, 224), np.dtype("float32"))]
_CALIBRATION_SIZE = 128


@dataclass
class Bench:
    model: Path
    calibration: Path
    validation: Path
    count: int
    quark_python: str

    def run(self, method: str) -> dict[str, float]:
        """`seconds` is the whole process; `core_seconds` only calibration, fitting and export."""
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            words = method.split()
            output, figures = (self._peer if words[0].startswith("peer=") else self._qforge)(words, folder)
            return figures | self._score(output)

    def _qforge(self, words: list[str], folder: Path) -> tuple[Path, dict[str, float]]:
        typed = {
            word.partition("=")[0]: word for word in (*self._settings, f"output_dir={folder}/out", *words)
        }
        figures = _measure([sys.executable, "-m", "qforge", *typed.values()], folder)
        stages = json.loads((folder / "out/build_context.json").read_text())["seconds"]
        return folder / "out/quant/model.qdq.onnx", figures | {
            "core_seconds": stages["quantize"] + stages["export"]
        }

    def _peer(self, words: list[str], folder: Path) -> tuple[Path, dict[str, float]]:
        """A peer is handed decoded images, which is to its advantage."""
        options = dict(word.split("=") for word in words)
        images, output = folder / "images.npy", folder / "peer.onnx"
        samples = open_calibration(qforge.load_config(overrides=self._settings), _INPUT)
        np.save(images, np.stack([sample["input"] for sample in samples]))
        python = self.quark_python if options["peer"] == "quark" else sys.executable
        arguments = [options["peer"], options.get("quant.weight_bits", "8"), self.model, images, output]
        figures = _measure([python, str(Path(__file__).with_name("peers.py")), *map(str, arguments)], folder)
        return output, figures | {"core_seconds": float((folder / "stdout").read_text().split()[-1])}

    @property
    def _settings(self) -> list[str]:
        plain = self.model.stem.startswith("efficientnet_lite")
        mean, std = ([127.5] * 3,) * 2 if plain else ([123.675, 116.28, 103.53], [58.395, 57.12, 57.375])
        return [
            f"input={self.model}",
            f"calibration.dataset={self.calibration}",
            f"calibration.size={_CALIBRATION_SIZE}",
            "calibration.spread=false",  # the first files, which any other tool can be given too
            f"calibration.mean={mean}",
            f"calibration.std={std}",
            "calibration.fit=center_crop",
            "calibration.crop_ratio=1",
        ]

    @cached_property
    def _held_out(self) -> SampleSet:
        """The first images by name; of class folders, some from each."""
        by_class = self.validation.is_dir() and any(path.is_dir() for path in self.validation.iterdir())
        chosen = [f"eval.dataset={self.validation}", f"eval.size={self.count if by_class else -1}"]
        config = qforge.load_config(overrides=[*self._settings, *chosen])
        config.calibration.spread = by_class
        samples = open_evaluation(config, _INPUT)
        assert samples is not None
        return samples

    @cached_property
    def _float_logits(self) -> np.ndarray:
        return self._logits(self.model)

    def _logits(self, model: Path) -> np.ndarray:
        session = ReferenceSession(model)
        return np.concatenate(
            [session.run(sample)["logits"] for sample in islice(self._held_out, self.count)]
        )

    def _score(self, model: Path) -> dict[str, float]:
        exact, rounded = self._float_logits, self._logits(model)
        similarity = Similarity()
        similarity.add(exact, rounded)
        figures = {
            "sqnr_db": similarity.sqnr_db,
            "agreement": 100 * np.mean(exact.argmax(1) == rounded.argmax(1)),
        }
        if labels := self._held_out.labels:
            for key, logits in (("top1", rounded), ("float_top1", exact)):
                figures[key] = 100 * np.mean(logits.argmax(1) == labels[: len(logits)])
        return figures


def _measure(command: list[str], folder: Path) -> dict[str, float]:
    cold = os.environ | {"QFORGE_CACHE": str(folder / "cache")}
    with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr, cwd=folder, env=cold)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{' '.join(command)}\n{(folder / 'stderr').read_text()[-2000:]}")
    threads = int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count() or 1)
    return {
        "threads": threads,
        "seconds": seconds,
        "peak_gb": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9,
    }
