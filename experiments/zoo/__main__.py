"""Builds the zoo and scores it: python -m experiments.zoo --help"""

import argparse
import json
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from experiments.zoo.models import fetch
from experiments.zoo.subject import Subject
from experiments.zoo.table import Results, tables
from experiments.zoo.tasks import TASKS
from experiments.zoo.trial import OVERRIDES, PEER, run_trial

_METHODS = (*OVERRIDES, PEER)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m experiments.zoo")
    add = parser.add_argument
    add("--only", nargs="+", choices=list(TASKS), default=list(TASKS), help="the models to run")
    add("--methods", nargs="+", choices=_METHODS, default=_METHODS)
    add("--models", type=Path, help="a folder of NAME.onnx files; those that it lacks are fetched into it")
    add("--imagenet-calibration", type=Path, help="an archive or folder of images")
    add("--imagenet-test", type=Path, help="other images; no labels are needed")
    add("--output", type=Path, default=Path("outputs/zoo"))
    add("--split", choices=("test", "tuning"), default="test", help="choose settings on `tuning` only")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for every qforge build")
    arguments = parser.parse_args()
    classifiers = [name for name in arguments.only if TASKS[name].make is None]
    for path in (arguments.imagenet_calibration, arguments.imagenet_test):
        if classifiers and not (path and path.exists()):
            parser.error(f"{classifiers[0]} needs existing --imagenet-calibration and --imagenet-test")
    return arguments


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> int:
    """Adds to the results of earlier runs. Exits with 3 if a build failed or the default fell short."""
    arguments = parse_arguments()
    output, split = arguments.output.resolve(), arguments.split
    output.mkdir(parents=True, exist_ok=True)
    saved = output / f"{split}.json"
    results: Results = json.loads(saved.read_text()) if saved.exists() else {}
    images = {"calibration": arguments.imagenet_calibration, split: arguments.imagenet_test}
    faults = []
    for name in arguments.only:
        task = TASKS[name]
        methods = [method for method in arguments.methods if task.measure or method == "default"]
        for method, target in [
            (m, t) for m in methods for t in task.targets if m == "default" or t == "ax650"
        ]:
            try:
                model = in_new_process(fetch, name, arguments.models or output / "models")
                subject = Subject(model, task, output / name, images)
                trial = in_new_process(run_trial, subject, method, target, split, arguments.set)
            except Exception as error:  # one failure must not cost the other models' results
                trial = {"error": f"{type(error).__name__}: {error}"}
                faults.append(f"{name}, {method}: {trial['error']}")
            if method == "default" and task.measure and trial.get("score", 1) < task.measure.required:
                faults.append(f"{name}, {target}: {task.measure.title} is only {trial['score']:.4f}")
            results.setdefault(name, {})[f"{method}-{target}"] = trial
            saved.write_text(json.dumps(results, indent=1) + "\n")
    saved.with_suffix(".md").write_text(tables(results))
    print(tables(results), *faults, sep="\n")
    return 3 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
