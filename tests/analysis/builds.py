"""Whole builds of small models, and the ways to run what they wrote."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from qforge.config.schema import BuildConfig
from qforge.config.tree import to_data
from qforge.config.validation import checked
from qforge.frontend.reference import ReferenceSession
from qforge.pipeline import stages
from qforge.runtime import simulator
from tests.export.models import as_written
from tests.programs import load_program


@dataclass
class Project:
    """A model file and its calibration arrays in a folder."""

    folder: Path
    samples: list

    @property
    def model(self):
        return self.folder / "model.onnx"

    def config(self, out="out", **settings):
        """`quant__check=1` stands for `quant.check=1`."""
        data = to_data(BuildConfig(input=str(self.model), output_dir=str(self.folder / out)))
        data["calibration"] |= {"dataset": str(self.folder / "data"), "format": "Numpy"}
        for key, value in settings.items():
            *sections, name = key.split("__")
            branch = data
            for section in sections:
                branch = branch[section]
            branch[name] = str(value) if isinstance(value, Path) else value
        return checked(data)

    def build(self, out="out", **settings):
        return stages.build(self.config(out, **settings))

    def run(self, path=None):
        """Each output, stacked over the samples: of the user's model, or of an ONNX or .qfx file."""
        path = path or self.model
        if path.suffix == ".qfx":
            program = load_program(path)
            results = [simulator.run(program, sample) for sample in self.samples]
        else:
            results = list(map(ReferenceSession(path).run, self.samples))
        return {name: np.concatenate([result[name] for result in results]) for name in results[0]}


def project(folder, model, samples):
    (folder / "data").mkdir(parents=True)
    onnx.save(ir.to_proto(model), folder / "model.onnx")
    for number, sample in enumerate(samples):
        np.savez(folder / f"data/{number:02}.npz", **sample)
    return Project(folder, samples)


def normal(count=8, seed=1, **shapes):
    rng = np.random.default_rng(seed)
    return [
        {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
        for _ in range(count)
    ]


def weights(*shape, seed=0, gain=1.0):
    return gain * np.random.default_rng(seed).normal(size=shape) / np.sqrt(np.prod(shape[1:]))


def small_cnn(folder, outlier=1.0, first="first"):
    """With `outlier`, the same function, but one channel after the first layer is that much larger."""
    gains = np.array([outlier, *np.ones(7)])
    model = as_written(
        """g (float[1,3,8,8] x) => (float[1,4,8,8] y) {
            c1 = Conv <pads = [1, 1, 1, 1]> (x, w1)  r1 = Relu(c1)
            [second] c2 = Conv <group = 8, pads = [1, 1, 1, 1]> (r1, w2)  [squash] t = Tanh(c2)
            [third] y = Conv(t, w3)
        }""",
        w1=weights(8, 3, 3, 3) * gains.reshape(8, 1, 1, 1),
        w2=weights(8, 1, 3, 3, seed=1) / gains.reshape(8, 1, 1, 1),
        w3=weights(4, 8, 1, 1, seed=2),
    )
    model.graph[0].name = first
    return project(folder, model, normal(x=(1, 3, 8, 8)))


def sqnr(exact, found):
    return 10 * np.log10(np.square(exact).sum() / np.square(found - exact).sum())


def strict_json(path):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads(path.read_text(encoding="utf-8"), parse_constant=refuse)


def table_rows(path):
    """By the first column, each row as a dict."""
    lines = [line for line in path.read_text(encoding="utf-8").splitlines() if line.startswith("│")]
    header, *rows = ([cell.strip() for cell in line.split("│")[1:-1]] for line in lines)
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}
