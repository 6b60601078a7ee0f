"""Runs each method of runs.yaml, stores its figures in results.csv, and prints the table."""

import argparse
import re
import sys
from pathlib import Path

import yaml

from experiments.comparison import results
from experiments.comparison.trial import Bench
from experiments.zoo.models import fetch

HERE = Path(__file__).parent


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m experiments.comparison", description=__doc__)
    add = parser.add_argument
    add("--calibration", type=Path, required=True, help="ImageNet training images: a folder or archive.")
    add("--validation", type=Path, required=True, help="Other images, in class folders or with labels.txt.")
    add("--count", type=int, default=500, help="How many of them to score.")
    add("--models", type=Path, default=Path("outputs/models"), help="ONNX files; missing ones are exported.")
    add("--quark-python", help="A Python that has amd-quark. Without it, Quark is left out.")
    add("--only", default="", metavar="REGEX", help="Run just the lines 'MODEL METHOD' that match.")
    add("--untimed", action="store_true", help="The machine is busy: keep no times.")
    add("--results", type=Path, default=Path("outputs/comparison"), help="Where the table and plot go.")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    runs = yaml.safe_load((HERE / "runs.yaml").read_text())
    order = [(model, method) for model, methods in runs.items() for method in methods]
    options.results.mkdir(parents=True, exist_ok=True)
    stored = options.results / "results.csv"
    benches: dict[str, Bench] = {}
    for model, method in order:
        if not re.search(options.only, f"{model} {method}") or (
            "quark" in method and not options.quark_python
        ):
            continue
        if model not in benches:
            paths = fetch(model, options.models), options.calibration, options.validation
            benches[model] = Bench(*(path.resolve() for path in paths), options.count, options.quark_python)
        figures = benches[model].run(method)
        if options.untimed:
            figures = {
                key: value for key, value in figures.items() if "seconds" not in key and key != "threads"
            }
        print(model, method, {key: round(float(value), 2) for key, value in figures.items()}, file=sys.stderr)
        known = results.read(stored) | {(model, method): figures}
        results.write({run: known[run] for run in order if run in known}, stored)
    print(results.table(results.read(stored)))
    results.plot(results.read(stored), options.results / "accuracy_against_time.png")


if __name__ == "__main__":
    main()
