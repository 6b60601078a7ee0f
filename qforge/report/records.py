"""`build_context.json`: what a later reader needs to trust or repeat a build."""

import hashlib
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import onnx_ir as ir

from qforge.config.inputs import input_config
from qforge.config.schema import BuildConfig
from qforge.config.tree import to_data
from qforge.core import events
from qforge.core.files import sha256_of
from qforge.core.graph import name_of

_PACKAGES = ("qforge", "torch", "numpy", "onnx", "onnx-ir", "onnxruntime", "hydra-core")


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        events.stage(stage)
        started = time.perf_counter()
        yield
        self.seconds[stage] = round(self.seconds.get(stage, 0) + time.perf_counter() - started, 3)


def build_context(
    config: BuildConfig, model: ir.Model, seconds: dict[str, float], files: list[str]
) -> dict[str, Any]:
    entries = (input_config(config, name_of(value)) for value in model.graph.inputs)
    sources = [config.input, *(entry.calibration_dataset for entry in entries if entry), config.eval.dataset]
    return {
        "config": to_data(config),
        "versions": {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}},
        "seed": config.seed,
        "input_hashes": {path: _fingerprint(Path(path)) for path in sources if path and Path(path).exists()},
        "seconds": seconds,
        "files": files,
    }


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:  # run from a checkout that was never installed
        return "unknown"


def _fingerprint(path: Path) -> str:
    """A folder may be all of ImageNet, so only its files' names and sizes are hashed."""
    if path.is_dir():
        listing = sorted(
            (str(file.relative_to(path)), file.stat().st_size) for file in path.rglob("*") if file.is_file()
        )
        return "listing-sha256:" + hashlib.sha256(repr(listing).encode()).hexdigest()
    return f"sha256:{sha256_of(path)}"
