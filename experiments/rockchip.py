"""qforge against Rockchip's own quantizer, both in Rockchip's simulator: `python -m experiments.rockchip`.

Both sides calibrate on the same images and are scored on the same others, by the judge of qforge's builds.
Each result is kept in the work folder, so `--methods qforge` measures our rows again and leaves the others.
"""

import argparse
import json
import resource
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch

import qforge
from experiments.zoo.models import fetch
from qforge.analysis.box_labels import BoxLabels, BoxScores
from qforge.analysis.judge import Purpose
from qforge.config import BuildConfig
from qforge.core.graph import Sample, input_specs, name_of, npu_outputs
from qforge.core.plan import QuantPlan
from qforge.data import SampleSet, open_calibration, open_evaluation
from qforge.engine.custom_ops import load_model
from qforge.engine.network import Network
from qforge.export.npu_part import npu_part
from qforge.export.qdq import to_qdq
from qforge.frontend import ModelSettings
from qforge.frontend.reference import ReferenceSession
from qforge.pipeline.loading import load_input
from qforge.quant.similarity import Similarity
from qforge.targets import select_target
from qforge.targets.handoff import CPU_PART_FILE, write_cpu_part
from qforge.targets.older_opset import downgrade, expand_newer_ops
from qforge.targets.rockchip.handoff import MODEL_FILE, write_job
from qforge.targets.rockchip.inputs import BoardInput
from qforge.targets.rockchip.toolkit import compile_and_simulate, find_toolkit

SETTINGS = {
    "resnet18": ("calibration.mean=[123.675,116.28,103.53]", "calibration.std=[58.395,57.12,57.375]"),
    "efficientnet_lite0": ("calibration.mean=[127.5]", "calibration.std=[127.5]"),
    "yolov5n": ("calibration.fit=letterbox", "calibration.mean=[0]", "calibration.std=[255]"),
    "yolox_nano": (
        "calibration.fit=letterbox",
        "calibration.mean=[0]",
        "calibration.std=[1]",
        "calibration.color=BGR",
    ),
}
CALIBRATION_IMAGES = {"resnet18": 20, "efficientnet_lite0": 8, "yolov5n": 8, "yolox_nano": 20}
"""They are few, as `mmse` takes up to half a minute for each."""
DETECTORS = ("yolov5n", "yolox_nano")
METHODS = ("normal-whole", "normal", "mmse", "qforge")
"""The toolkit gets a detector cut where qforge cuts it, except with `normal-whole`."""


@dataclass
class Trial:
    config: BuildConfig
    method: str

    @property
    def folder(self) -> Path:
        return Path(self.config.output_dir) / "rockchip"

    def run(self) -> dict[str, float]:
        original = load_model(Path(self.config.input), ModelSettings.of(self.config))
        [spec] = input_specs(original)
        fed, test = BoardInput.of(self.config, spec), open_evaluation(self.config, [spec])
        self.config.eval.dataset, started = "", _cpu_seconds()  # no build may see the images that score it
        if self.method == "qforge":
            self.config.rockchip.python = "none"  # it is compiled below, like the others
            qforge.build(self.config)
        else:
            self._write_float_job(original, fed)
        toolkit = find_toolkit(type(self.config.rockchip)(time_limit=24 * 3600))
        if toolkit is None:
            raise qforge.UserError("Rockchip's toolkit is missing: qforge install-rknn")
        names = [value.name for value in onnx.load(self.folder / MODEL_FILE).graph.output]
        simulated = compile_and_simulate(
            toolkit, self.folder, ([fed.as_fed(each[spec.name])] for each in test)
        )
        found = (dict(zip(names, outputs, strict=True)) for outputs in simulated)
        if (self.folder / CPU_PART_FILE).exists():
            found = map(ReferenceSession(self.folder / CPU_PART_FILE).run, found)
        return _scores(original, test, found) | {"test": len(test), "cpu_seconds": _cpu_seconds() - started}

    def _write_float_job(self, original, fed: BoardInput) -> None:
        is_cut = self.method != "normal-whole" and Path(self.config.input).stem in DETECTORS
        model = load_input(self.config, select_target(self.config)).model if is_cut else original
        part = npu_part(to_qdq(model, QuantPlan()), [name_of(value) for value in npu_outputs(model.graph)])
        expand_newer_ops(part)
        downgrade(part)
        settings = {
            "config": {"quantized_algorithm": self.method.removesuffix("-whole")},
            "build": {"do_quantization": True, "dataset": str(self.folder / "dataset.txt")},
        }
        write_job(part, [fed], self.config.target_hardware, self.folder, **settings)
        write_cpu_part(model, self.folder)
        files = []
        for number, sample in enumerate(open_calibration(self.config, [fed.spec])):
            files.append(self.folder / f"{number}.npy")
            np.save(files[-1], fed.as_fed(sample[fed.spec.name]).transpose(0, 3, 1, 2))
        (self.folder / "dataset.txt").write_text("".join(f"{file}\n" for file in files))


def _scores(original, test: SampleSet, found) -> dict[str, float]:
    [name] = map(name_of, original.graph.outputs)
    exact = map(ReferenceSession(original).run, test)
    if test.truth:
        first: list[Sample] = [next(iter(test))]
        task = Purpose.of(Network(original, torch.device("cpu")), first, {}, "detection").task
        boxes, tally = BoxScores(BoxLabels.of(task, test.truth, ())), qforge.Tally()
        for pair in zip(exact, found, strict=True):
            pair = [{name: each[name].astype(np.float32)} for each in pair]
            boxes.add(*pair)
            tally += task.compare(*pair)
        figures = boxes.as_metrics()
        return {"float": figures["float_map"], "score": figures["map"], "agreement": tally.agreement}
    ours, theirs = (np.concatenate([each[name] for each in side]) for side in (exact, found))
    similarity = Similarity()
    similarity.add(ours, theirs)
    return {
        "float": 100 * np.mean(ours.argmax(1) == test.labels),
        "score": 100 * np.mean(theirs.argmax(1) == test.labels),
        "agreement": 100 * np.mean(ours.argmax(1) == theirs.argmax(1)),
        "sqnr_db": similarity.sqnr_db,
    }


def _cpu_seconds() -> float:
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def print_table(work: Path) -> None:
    print("| Model | Quantizer | Images | Top-1 or mAP50-95 | Float | Agreement, % | Logit SQNR, dB |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in SETTINGS:
        for path in filter(Path.exists, (work / f"{name}-{method}.json" for method in METHODS)):
            row = json.loads(path.read_text())
            figures = [
                f"{row[key]:.1f}" if key in row else "" for key in ("score", "float", "agreement", "sqnr_db")
            ]
            print(
                f"| {name} | {row['method']} | {row['calibration']}, {row['test']} | {' | '.join(figures)} |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="Has {imagenet,coco}-{calib,val}.tar.")
    add("--detectors", type=Path, required=True, help="Has yolov5n.onnx and yolox_nano.onnx.")
    add("--classifiers", type=Path, default=Path("outputs/zoo/models"), help="They are made here if need be.")
    add("--work", type=Path, default=Path("outputs/rockchip"))
    add("--models", nargs="*", choices=SETTINGS, default=list(SETTINGS))
    add("--methods", nargs="*", choices=METHODS, default=METHODS)
    add("--calibration", type=int, help="The number of calibration images, if not each model's own.")
    add("--test", type=int, default=500, help="The most images that are scored.")
    add("--set", nargs="*", default=[], metavar="KEY=VALUE", help="More settings for qforge.")
    options = parser.parse_args()
    for name in options.models:
        is_detector = name in DETECTORS
        model = options.detectors / f"{name}.onnx" if is_detector else fetch(name, options.classifiers)
        data = options.data / ("coco" if is_detector else "imagenet")
        count = options.calibration or CALIBRATION_IMAGES[name]
        for method in options.methods:
            if method == "normal-whole" and not is_detector:
                continue
            settings = [
                *(f"input={model}", "target=rk3588", f"output_dir={options.work.resolve()}/{name}-{method}"),
                *(f"calibration.dataset={data}-calib.tar", f"calibration.size={count}"),
                *(f"eval.dataset={data}-val.tar", f"eval.size={options.test}", "calibration.spread=false"),
            ]
            config = qforge.load_config(overrides=[*settings, *SETTINGS[name], *options.set])
            row = {"method": method, "calibration": count}
            (options.work / f"{name}-{method}.json").write_text(json.dumps(row | Trial(config, method).run()))
    print_table(options.work)


if __name__ == "__main__":
    main()
