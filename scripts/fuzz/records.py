"""The JSON records of earlier builds, as `qforge compare` reads them."""

import contextlib
import io
import json
from pathlib import Path
from random import Random

from qforge.cli.compare import compare
from qforge.config.schema import BuildConfig
from qforge.config.tree import to_data
from scripts.fuzz.mutations import change_data
from scripts.fuzz.trial import Read, Subject


def _records(number: int) -> dict[str, dict]:
    figures = {"outputs": {"y": {"sqnr_db": 30.0 + number, "cosine": 0.99}}, "top1": 70.0 + number}
    return {
        "trial.json": {"number": number, "overrides": [f"quant.weight_bits={4 + number}"], "status": 0},
        "metrics.json": figures
        | {"latency_ms": 1.0 + number, "sizes": {"weight_bytes": 9}, "metric": {"map": {"quantized": 0.5}}},
        "build_context.json": {
            "config": to_data(BuildConfig()),
            "versions": {"qforge": "0.1.0"},
            "input_hashes": {"model.onnx": "00"},
            "seconds": {"frontend": 1.0},
        },
    }


def _sweep(random: Random, folder: Path) -> Read:
    def read() -> None:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            compare([str(folder)])

    for number in range(2):
        (folder / str(number)).mkdir()
        records = _records(number)
        for name, record in (change_data(records, random) if number else records).items():
            if name.endswith(".json"):
                (folder / str(number) / name).write_text(json.dumps(record))
    return read


SUBJECTS: dict[str, Subject] = {"compare": _sweep}
