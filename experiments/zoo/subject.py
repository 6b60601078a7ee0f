"""One model with its data, and running any version of it in ONNX Runtime."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

import qforge
from experiments.zoo.inputs import Arrays
from experiments.zoo.tasks import Task
from qforge.config.schema import BuildConfig, DataFormat
from qforge.core.graph import TensorSpec, input_specs
from qforge.data import open_calibration
from qforge.engine.custom_ops import load_model
from qforge.frontend import ModelSettings
from qforge.frontend.reference import ReferenceSession
from qforge.quant.similarity import Similarity


@dataclass
class Subject:
    model: Path
    task: Task
    folder: Path
    imagenet: dict[str, Path]
    """By split."""

    def config(self, *overrides: str, split: str = "calibration") -> BuildConfig:
        config = qforge.load_config(overrides=[f"input={self.model}", *self.task.settings, *overrides])
        config.quant.state_pairs = self.task.state_pairs
        config.calibration.dataset = str(self._dataset(split))
        config.calibration.size = self._size(split)
        config.calibration.spread = False  # the first files, which any other tool can be given too
        config.calibration.format = DataFormat.Numpy if self.task.make else DataFormat.Image
        return config

    @cached_property
    def specs(self) -> list[TensorSpec]:
        config = self.config("onnx_opt.disable_transformation_check=true")
        return input_specs(load_model(Path(config.input), ModelSettings.of(config)))

    def roll(self, run: Callable[[Arrays], Arrays], split: str) -> Iterator[tuple[Arrays, Arrays]]:
        """Each feed with its outputs. A streaming model gets its own state back, and starts from zeros."""
        pairs = self.task.state_pairs
        for sequence in open_calibration(self.config(split=split), self.specs).sequences():
            state = {s.name: np.zeros(s.shape, s.dtype) for s in self.specs if s.name in pairs.values()}
            for step in sequence:
                outputs = run(step | state)
                yield step | state, outputs
                state = {fed: outputs[output] for output, fed in pairs.items()}

    def score(self, quantized: Path, split: str) -> dict[str, float]:
        """Against the original file, not against anything that qforge has rewritten."""
        assert self.task.measure
        saved = self.folder / f"float-{split}-{self._size(split)}.npy"
        if not saved.exists():
            np.save(saved, self._answers(self.model, split)[1])
        exact, (feeds, rounded) = np.load(saved), self._answers(quantized, split)
        return {
            "score": self.task.measure.score(exact, rounded, feeds),
            "sqnr_db": sqnr_db(exact, np.array(rounded)),
            "scored": len(exact),
        }

    def _answers(self, model: Path, split: str) -> tuple[list[Arrays], list[np.ndarray]]:
        steps = list(self.roll(ReferenceSession(model).run, split))
        return [feed for feed, _ in steps], [next(iter(outputs.values())) for _, outputs in steps]

    def _size(self, split: str) -> int:
        return self.task.calibration_size if split == "calibration" else self.task.test_size

    def _dataset(self, split: str) -> Path:
        self.folder.mkdir(parents=True, exist_ok=True)
        if self.task.make is None:
            return self.imagenet[split]
        folder = self.folder / f"{split}-{self._size(split)}"
        if not folder.exists():
            unfinished = folder.with_suffix(".partial")
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
            for number, arrays in enumerate(islice(self.task.make(split), self._size(split))):
                np.savez(unfinished / f"{number:04}.npz", **arrays)
            unfinished.rename(folder)
        return folder


def sqnr_db(exact: np.ndarray, rounded: np.ndarray) -> float:
    similarity = Similarity()
    similarity.add(exact, rounded)
    return similarity.sqnr_db
