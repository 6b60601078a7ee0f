"""What a build asks of the machine, and what it lets others see."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from qforge.core import memory
from qforge.pipeline import stages
from tests.end_to_end.project import TINY

_WATCH_THE_IMPORT = """
import os, sys
def watch(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)
sys.addaudithook(watch)
import qforge.frontend.reference
"""


def test_telemetry_is_off_before_onnx_runtime_is_imported():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ORT_")}
    assert subprocess.check_output([sys.executable, "-c", _WATCH_THE_IMPORT], env=environment) == b"1\n"


def test_other_users_cannot_read_the_cache_and_what_they_could_is_closed(qforge, private_cache):
    qforge(*TINY, "quant=minmax", "output_dir=out")
    entries = list((private_cache / "results").iterdir())
    assert {path.stat().st_mode & 0o077 for path in (private_cache / "results", *entries)} == {0}
    entries[0].chmod(0o644)
    qforge(*TINY, "quant=minmax", "output_dir=out")
    assert entries[0].stat().st_mode & 0o077 == 0


def gpu_is_full():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize(
    ("allocate", "message"),
    [
        (lambda: np.empty(10**17, np.uint8), "This machine ran out of memory"),
        (lambda: torch.empty(10**16), "This machine ran out of memory"),
        (gpu_is_full, "The GPU ran out of memory"),
    ],
)
def test_running_out_of_memory_is_no_bug(qforge, monkeypatch, allocate, message):
    monkeypatch.setattr(stages, "prepare", lambda *_: allocate())
    assert message in qforge(*TINY, "output_dir=out", status=2).err


def test_a_shape_that_cannot_fit_is_refused_unallocated(qforge, monkeypatch):
    error = qforge(*TINY, "input_shapes=image:1x3x9999999x9999999", status=2).err
    assert "'image' of shape [1, 3, 9999999, 9999999]" in error
    monkeypatch.setattr(memory, "host_memory", lambda: 4 * 4 * 3 * 8 * 8)  # just enough for the input
    assert "of shape [1, 4, 8, 8]" in qforge(*TINY, status=2).err


def test_paths_need_not_be_utf8(qforge):
    odd = os.fsdecode("模型".encode("gbk") + b"\xff")
    Path(odd).mkdir()
    model, samples, out = f"{odd}/{odd}.onnx", f"{odd}/samples", f"{odd}/out"
    Path("model.onnx").rename(model)
    Path("samples").rename(samples)
    data = [f"calibration.dataset={samples}", "calibration.format=Numpy", "quant=minmax"]
    qforge(f"input={model}", *data, f"output_dir={out}", "target=generic")
    qforge(f"input={model}", *data, "--cfg", "job")
    qforge("build", "--input", out, "--model_type", "QuantAxModel", "--output_dir", out)
    qforge("inspect", f"{out}/compiled.qfx")
    for runnable in (model, f"{out}/compiled.qfx"):
        qforge("run", "--model", runnable, "--random_input", "--output_dir", f"{odd}/run")
    qforge("compare", odd)
    qforge("init", model)
    qforge("check", "--config", f"{odd}.json", "--input", model)
    qforge("inspect", f"{odd}/missing", status=2)
