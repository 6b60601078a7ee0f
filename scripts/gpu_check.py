"""Checks and times the CUDA path. It downloads nothing, and exits with 3 if a check fails.

python scripts/gpu_check.py                                    # random weights, synthetic images
python scripts/gpu_check.py --model resnet18.onnx --images DIR
python scripts/gpu_check.py --device cpu --quick               # only tries this script
"""

import argparse
import io
import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import torch
from PIL import Image
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

import qforge
from qforge.cli.terminal import CHECK_FAILED, DONE, exit_status
from qforge.core import events
from qforge.core.build_files import CONTEXT_FILE
from qforge.core.plan import QuantPlan
from qforge.engine.device import open_device, tf32
from qforge.engine.fake_quant import Arithmetic
from qforge.engine.fast_path import Step, capture, fused_arithmetic
from qforge.pipeline import quantizing
from qforge.quant.block_method import BlockProblem
from qforge.quant.learning.loop import Learning
from qforge.quant.learning.training import Training
from qforge.quant.plan_file import load_plan
from qforge.quant.quantize import quantize

# The goals are set for an H100, so missing one is shown but is no failure.
SPEED_UP_GOAL, SOLVE_SECONDS_GOAL, BRECQ_SECONDS_GOAL, LAUNCHES_GOAL = 5, 3, 20, 10_000
SOLVE = ("quant=solve", "quant.weight_bits=4")
BRECQ = ("quant=brecq", "quant.weight_bits=4")


@dataclass(frozen=True)
class Workload:
    widths: tuple[int, ...] = (64, 64, 128, 128, 256, 256, 512, 512)
    """Of each residual unit."""
    side: int = 224
    few_images: int = 32
    counted_images: int = 128
    many_images: int = 1000
    timed_steps: int = 200
    brecq: tuple[str, ...] = BRECQ


QUICK = Workload((4, 8), 32, 8, 8, 16, 3, (*BRECQ, "quant.finetune_epochs=4"))


@dataclass(frozen=True)
class Finding:
    text: str
    passed: bool | None = None
    """None for a plain measurement."""


@dataclass(frozen=True)
class Built:
    plan: QuantPlan
    sqnr_db: float
    seconds: float
    warnings: list[str]
    stages: dict[str, float]
    """The seconds that each took."""


@dataclass(frozen=True)
class Bench:
    device: torch.device
    workload: Workload
    model: Path
    images: Path
    folder: Path

    def build(self, images: int, *overrides: str, device: torch.device | None = None) -> Built:
        config = qforge.load_config(None, ["target=generic", "cache.enabled=false", *overrides])
        config.input, config.output_dir = str(self.model), str(self.folder / "build")
        config.model.source, config.quant.device = "", str(device or self.device)
        config.calibration.dataset, config.calibration.size = str(self.images), images
        config.calibration.mean, config.calibration.std = [123.7, 116.3, 103.5], [58.4, 57.1, 57.4]
        heard, started = events.Recorder(), self.clock()
        with events.listening(heard), redirect_stdout(io.StringIO()):
            result = qforge.build(config)
        seconds = self.clock() - started
        sqnr_db = min(output["sqnr_db"] for output in result.metrics["outputs"].values())
        plan = load_plan(result.output_dir / "quant/plan.safetensors")
        stages = json.loads((result.output_dir / CONTEXT_FILE).read_text())["seconds"]
        return Built(plan, sqnr_db, seconds, heard.warnings, stages)

    def clock(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def agreement(bench: Bench) -> Iterator[Finding]:
    for method, overrides in (
        ("minmax", ["quant=minmax"]),
        ("4-bit solve", SOLVE),
        ("search", ["quant=auto", "quant.auto.sqnr_db=45", "quant.auto.tries=2"]),
    ):
        here, there = (
            bench.build(bench.workload.few_images, *overrides, device=device)
            for device in (torch.device("cpu"), bench.device)
        )
        yield Finding(
            f"{method}: {here.sqnr_db:.2f} dB in {here.seconds:.1f} s on the CPU,"
            f" {there.sqnr_db:.2f} dB in {there.seconds:.1f} s on {bench.device}",
            abs(here.sqnr_db - there.sqnr_db) < 1,
        )
        yield from (Finding(warning, False) for warning in there.warnings if "Triton" in warning)
        if method == "minmax":  # a search may tip to a neighbouring candidate; extremes may not move
            worst = max(
                abs(there.plan.groups[name].scale / g.scale - 1) for name, g in here.plan.groups.items()
            )
            yield Finding(f"{method}: activation scales differ by at most {worst:.1e}", worst < 1e-3)


class CompiledArithmetic(Arithmetic):
    """The alternative to our Triton kernels."""

    def __init__(self) -> None:
        for name in ("quantize", "quantize_backward", "soft_round", "soft_round_backward"):
            setattr(self, name, torch.compile(getattr(self, name), dynamic=True))


def step_rates(bench: Bench) -> Iterator[Finding]:
    trainings: list[Training] = []

    def only_prepare(learning: Learning, problem: BlockProblem) -> None:
        trainings.append(learning.prepare(problem, batch_size))

    batch_size = min(
        qforge.load_config(None, BRECQ).quant.finetune_batch_size, bench.workload.few_images // 2
    )
    with mock.patch.object(Learning, "fit", only_prepare):
        bench.build(bench.workload.few_images, *bench.workload.brecq, "quant.init=nearest")

    on_gpu = bench.device.type == "cuda"
    record = capture if on_gpu else _as_it_is
    variants: dict[str, tuple[Callable[[], Arithmetic], Callable[[Step], Step]]] = {
        "eager": (Arithmetic, _as_it_is),
        "graph": (Arithmetic, record),
        "graph + Triton": (fused_arithmetic if on_gpu else Arithmetic, record),
        "graph + torch.compile": (CompiledArithmetic if on_gpu else Arithmetic, record),
    }
    eager_rate = None
    for name, (arithmetic, recorder) in variants.items():
        try:
            set_up, rate = _time_steps(bench, trainings, arithmetic(), recorder)
        except Exception as error:  # a compiler that is missing here must not hide the other rows
            yield Finding(f"{name}: {type(error).__name__}: {error}", None if "compile" in name else False)
            continue
        eager_rate = eager_rate or rate
        goal = f" (goal {SPEED_UP_GOAL}x)" * name.endswith("Triton")
        yield Finding(
            f"{name}: {rate:.0f} steps/s, {rate / eager_rate:.1f}x{goal}, after {set_up:.1f} s of set-up"
        )


def _as_it_is(step: Step) -> Step:
    step()  # as `capture` does, so that first-call costs count as set-up
    return step


def _time_steps(
    bench: Bench, trainings: list[Training], arithmetic: Arithmetic, record: Callable[[Step], Step]
) -> tuple[float, float]:
    """Seconds of compiling and recording, and steps a second, over all blocks."""
    set_up = running = 0.0
    for training in trainings:
        training.use(arithmetic)
        training.rewind(0)
        with tf32(True):
            started = bench.clock()
            step = record(training.step)
            ready = bench.clock()
            for number in range(bench.workload.timed_steps):
                training.load(number % len(training.losses))
                step()
            set_up, running = set_up + ready - started, running + bench.clock() - ready
    return set_up, len(trainings) * bench.workload.timed_steps / running


def accuracy_of_shortcuts(bench: Bench) -> Iterator[Finding]:
    def built(fast: bool, rough: bool) -> Built:
        switches = f"quant.finetune.fast_path={fast}", f"quant.finetune.tf32={rough}"
        return bench.build(bench.workload.few_images, *bench.workload.brecq, *switches)

    eager = built(fast=False, rough=False)
    yield Finding(f"eager, FP32: {eager.sqnr_db:.2f} dB in {eager.seconds:.1f} s")
    for name, rough in (("FP32", False), ("TF32", True)):
        fast = built(fast=True, rough=rough)
        fall_backs = [warning for warning in fast.warnings if "fast path" in warning]
        yield Finding(
            " ".join([f"fast, {name}: {fast.sqnr_db:.2f} dB in {fast.seconds:.1f} s", *fall_backs[:1]]),
            fast.sqnr_db > eager.sqnr_db - 1 and not fall_backs,
        )


def launches(bench: Bench) -> Iterator[Finding]:
    """What the device runs. One of torch's operators, such as a factorisation, may be many kernels."""
    on_gpu = bench.device.type == "cuda"
    profile = torch.profiler.profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU])

    def profiled(*arguments: Any) -> QuantPlan:
        with profile:
            plan = quantize(*arguments)
            bench.clock()
        return plan

    with mock.patch.object(quantizing, "quantize", profiled):
        bench.build(bench.workload.counted_images, *SOLVE, "quant.protect=false")
    kind = DeviceType.CUDA if on_gpu else DeviceType.CPU
    count = sum(event.device_type == kind for event in profile.events() or ())
    yield Finding(f"{count:,} {'kernels and copies' if on_gpu else 'operators'} (goal {LAUNCHES_GOAL:,})")


def full_builds(bench: Bench) -> Iterator[Finding]:
    on_gpu, images = bench.device.type == "cuda", bench.workload.many_images
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    for name, overrides, goal in (
        ("solve", SOLVE, SOLVE_SECONDS_GOAL),
        ("brecq", bench.workload.brecq, BRECQ_SECONDS_GOAL),
    ):
        built = bench.build(images, *overrides)
        stages = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in built.stages.items())
        yield Finding(
            f"{name} on up to {images} images: {built.sqnr_db:.2f} dB, {built.seconds:.1f} s (goal {goal} s)"
        )
        yield Finding(f"  seconds by stage: {stages}")
    if on_gpu:
        yield Finding(f"peak device memory: {torch.cuda.max_memory_allocated() / 1e9:.2f} GB")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    yield Finding(f"peak host memory of this whole check: {peak / 1e9:.2f} GB")


def write_resnet(path: Path, workload: Workload) -> Path:
    """ResNet-18's layers with random weights, as they are once batch norm has been folded."""
    rng, nodes, constants = np.random.default_rng(0), [], []

    def add(op_type: str, *inputs: str, **attributes: object) -> str:
        name = f"{op_type}_{len(nodes)}"
        nodes.append(onnx.helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def parameters(*shape: int) -> list[str]:
        for array in (rng.normal(0, np.prod(shape[1:]) ** -0.5, shape), rng.normal(0, 0.1, shape[0])):
            constants.append(onnx.numpy_helper.from_array(array.astype(np.float32), f"w{len(constants)}"))
        return [constant.name for constant in constants[-2:]]

    def conv(x: str, reads: int, writes: int, size: int, stride: int) -> str:
        weights = parameters(writes, reads, size, size)
        return add("Conv", x, *weights, pads=[size // 2] * 4, strides=[stride] * 2)

    before = workload.widths[0]
    x = add("Relu", conv("image", 3, before, 7, 2))
    x = add("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
    for width in workload.widths:
        stride = width // before
        branch = conv(add("Relu", conv(x, before, width, 3, stride)), width, width, 3, 1)
        x = add("Relu", add("Add", branch, x if width == before else conv(x, before, width, 1, stride)))
        before = width
    logits = add("Gemm", add("Flatten", add("GlobalAveragePool", x)), *parameters(1000, before), transB=1)
    ends = [
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)]
        for name, shape in (("image", [1, 3, workload.side, workload.side]), (logits, [1, 1000]))
    ]
    graph = onnx.helper.make_graph(nodes, "resnet", *ends, constants)
    onnx.save(
        onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 21)]), path
    )
    return path


def write_images(folder: Path, count: int) -> Path:
    """Smooth JPEGs of ImageNet's usual size, so that decoding is counted too."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(count):
        coarse = rng.normal(rng.uniform(60, 190, 3), rng.uniform(20, 70), (30, 40, 3)).clip(0, 255)
        Image.fromarray(coarse.astype(np.uint8)).resize((500, 375)).save(
            folder / f"{number:04}.jpg", quality=90
        )
    return folder


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--quick", action="store_true", help="A toy model and a few steps.")
    parser.add_argument("--model", type=Path, help="An ONNX classifier that takes ImageNet's mean and std.")
    parser.add_argument("--images", type=Path, help="A folder or archive of images.")
    options = parser.parse_args(arguments)
    device, workload = open_device(options.device), QUICK if options.quick else Workload()
    print(f"{torch.cuda.get_device_name() if device.type == 'cuda' else 'CPU'}, torch {torch.__version__}")
    failures = 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = options.model or write_resnet(folder / "model.onnx", workload)
        images = options.images or write_images(folder / "images", workload.many_images)
        bench = Bench(device, workload, model, images, folder)
        cold_caches = {cache: f"{name}/{cache}" for cache in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
        with mock.patch.dict(os.environ, cold_caches):
            for title, check in (
                ("Against the CPU", agreement),
                ("BRECQ steps over all blocks, compiling from cold caches", step_rates),
                ("4-bit BRECQ with and without the fast path and TF32", accuracy_of_shortcuts),
                ("Launches of calibration and the 4-bit solver", launches),
                ("Whole builds with 4-bit weights", full_builds),
            ):
                print(f"\n{title}", flush=True)
                for finding in check(bench):
                    mark = {True: "ok", False: "FAILED", None: ""}[finding.passed]
                    print(f"  {mark:<8}{finding.text}", flush=True)
                    failures += finding.passed is False
    return CHECK_FAILED if failures else DONE


if __name__ == "__main__":
    sys.exit(exit_status(lambda: main(sys.argv[1:])))
